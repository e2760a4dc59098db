"""The step under a shared gradient, where the nodes meet inside it: at each BatchNorm, and at each backward pass."""
