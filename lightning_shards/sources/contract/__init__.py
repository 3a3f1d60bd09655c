"""What a source is, and what it gives. Built-in formats and users' formats build on this alone."""
