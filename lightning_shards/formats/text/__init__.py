"""Plain text, and what JSON and CSV share with it."""
