"""What commit 2facf74 gave and stored, and the programs that it ran. Nothing in this folder is ever regenerated."""
