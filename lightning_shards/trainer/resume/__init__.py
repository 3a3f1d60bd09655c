"""Which batches have been trained on, and the way back there."""
