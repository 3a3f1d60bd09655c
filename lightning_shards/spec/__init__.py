"""All that decides one rank's batches: the options, the data with its plan, and the estimates."""
