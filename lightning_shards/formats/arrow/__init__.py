"""Arrow: its files, and its tables in memory. `source.py` and what it imports at its top need no pyarrow."""
