"""The sources that are not file formats: those that combine or wrap others, and those of Python objects."""
