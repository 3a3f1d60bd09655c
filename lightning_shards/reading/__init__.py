"""From the plan's ids to samples: readers, and the stages that run the hooks."""
