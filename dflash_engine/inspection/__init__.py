"""What a checkpoint is, and whether it is being read rightly."""
