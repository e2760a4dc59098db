"""The parts of `litflock train`."""
