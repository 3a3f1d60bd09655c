"""From paths, globs, folders, zips and URLs to files: the walk, and what a folder gives."""
