"""Real jobs, each beside the fastest short loop that does only that job. Run it with `make bench-jobs`."""
