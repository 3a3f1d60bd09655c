"""`Cached`: a function of each record, computed once and kept in the cache."""
