"""A zip as a folder: its directory, the search in it, and its members as files. Nothing is extracted."""
