"""One rank's batches, epoch after epoch: the chain, the loader, and its state."""
