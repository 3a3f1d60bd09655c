"""What commit c628526 gave and stored, and the programs that it ran. Nothing in this folder is ever regenerated."""
