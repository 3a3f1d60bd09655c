"""All that touches Lightning's private names, or depends on how its loops and strategies work."""
