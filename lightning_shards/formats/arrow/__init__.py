"""Arrow's memory format. Importing a module here needs pyarrow."""
