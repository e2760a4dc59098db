"""PyTorch Lightning plug-ins for training on many unequal machines."""

__version__ = "0.2.0"
