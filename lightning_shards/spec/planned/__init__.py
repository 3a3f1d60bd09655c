"""Data together with its plan: one file for each kind of data."""
