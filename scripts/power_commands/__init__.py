"""The parts of `litflock power`."""
