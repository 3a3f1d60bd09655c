"""What users can ask about the data: `plan`, `stats`, `locate`, and the doubts that are warned of."""
