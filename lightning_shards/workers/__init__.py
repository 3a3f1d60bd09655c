"""What does a rank's reading: inline, in threads or in processes, ahead of training."""
