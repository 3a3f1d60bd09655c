"""What is wrapped around a Trainer, so that an error or a signal ends all ranks with a checkpoint that is right."""
