"""The parts of `litflock report`. The figures of one run also go to wandb."""
