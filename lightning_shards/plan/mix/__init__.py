"""The plan of a mixture."""
