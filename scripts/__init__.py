"""The `litflock` command: the only place that composes the four library folders."""
