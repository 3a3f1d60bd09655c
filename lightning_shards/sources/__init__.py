"""The contract that every source follows, and the sources that are not file formats."""
