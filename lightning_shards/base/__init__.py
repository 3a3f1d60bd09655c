"""Errors, checks of options, sizes, the random generators, and torch's private names."""
