"""Where each step's time goes, and how long requests wait."""
