"""Gives a plain LightningModule the results that it would have in one process, with a plain DataLoader."""
