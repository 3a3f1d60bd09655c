"""One rank's stream of batches: what to read, the stages, the workers, the loader and its state."""
