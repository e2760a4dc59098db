"""The parts of `litflock pool`."""
