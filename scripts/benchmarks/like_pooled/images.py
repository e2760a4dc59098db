"""Fashion-MNIST with LeNet-5, or with a perceptron."""

from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from litflock.datamodules import FashionMNISTDataModule, PartitionedDataModule
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.like_pooled.cases import OPTIMIZERS, Case

NODE_BATCH = 32


def perceptron() -> nn.Module:
    """With no biases, since Muon takes only matrices."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128, bias=False), nn.ReLU(), nn.Linear(128, 10, bias=False))


def image_task(case: Case, seed: int, pooled: bool) -> tuple[LightningModule, LightningDataModule]:
    """The held-back tenth, on which the rule was designed, is neither trained on nor scored."""
    is_lenet = case.network == "LeNet-5"
    module = ImageClassifier(
        "lenet5" if is_lenet else perceptron(),
        optimizer=OPTIMIZERS[case.optimizer],
        schedule="cosine",
        warmup=0.05,
    )
    data = FashionMNISTDataModule(batch_size=NODE_BATCH * (case.nodes if pooled else 1), val_split=0.1, drop_last=True)
    if pooled:
        return module, data
    partition, options = ("iid", {}) if case.alpha is None else ("dirichlet", {"alpha": case.alpha})
    return module, PartitionedDataModule(data, case.nodes, partition, options, seed=seed)
