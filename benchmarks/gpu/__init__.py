"""How much of a GPU's own speed each loader delivers, under a real Trainer."""
