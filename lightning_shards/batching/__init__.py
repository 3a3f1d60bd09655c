"""From chunks to batches: planned or agreed between the ranks, grouped by a policy, and collated."""
