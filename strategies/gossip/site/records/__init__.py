"""Each node's record in a checkpoint."""
