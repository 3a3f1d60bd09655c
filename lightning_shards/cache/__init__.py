"""What is kept in `cache_dir`: one store for all that outlives a run, and the node store for the items of `Shared`."""
