"""`litflock sweep`: a grid of training runs, and their comparison."""
