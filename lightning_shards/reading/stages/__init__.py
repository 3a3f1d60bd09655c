"""From raw records to samples. A stage takes a chunk and gives a chunk. Only `transform` needs torch."""
