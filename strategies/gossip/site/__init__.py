"""What a site is and does: its layout, its round, and its record in a checkpoint."""
