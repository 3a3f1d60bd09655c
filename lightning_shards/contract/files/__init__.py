"""The part of the contract that is about files: their sources, their indexes and their layout."""
