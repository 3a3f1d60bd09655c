"""The DataModule and the dataset: options, hooks and wiring, and no algorithm."""
