"""The user's own step for many nodes at once."""
