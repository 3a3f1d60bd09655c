"""File formats, a folder each: from bytes to rows."""
