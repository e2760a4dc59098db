"""Short scripts that use litflock as a library."""
