"""The `litflock` command, with its recipes, examples and benchmarks."""
