"""LightningModules for image classification. The plain networks are in `litflock.lit_models.networks`."""

from litflock.lit_models.classifier import ImageClassifier
from litflock.lit_models.families import LitLeNet, LitMobileNet, LitResNet, LitVGG

__all__ = ["ImageClassifier", "LitLeNet", "LitMobileNet", "LitResNet", "LitVGG"]
