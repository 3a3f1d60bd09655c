"""What a source is, what it gives, and what can be asked of it. Built-in sources and users' build on this alone."""
