"""Checks that each family, norm and image size trains under a strategy and reloads from its checkpoint."""

import itertools
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from litflock.config.parser import command_parser
from litflock.datamodules import SyntheticDataModule
from litflock.lit_models import ImageClassifier, LitMobileNet, LitResNet, LitVGG
from litflock.lit_models.networks import NORMS
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process
from litflock.strategies import GossipStrategy

MODULES: dict[str, Callable[..., ImageClassifier]] = {
    "resnet20-32": partial(LitResNet, 20, image_size=32),
    "resnet18-32": partial(LitResNet, 18, image_size=32),
    "resnet18-224": partial(LitResNet, 18, image_size=224),
    "resnet50-224": partial(LitResNet, 50, image_size=224),
    "vgg11-slim-32": partial(LitVGG, 11, slim=True, image_size=32),
    "vgg11-32": partial(LitVGG, 11, image_size=32),
    "vgg11-224": partial(LitVGG, 11, image_size=224),
    "mobilenet-v2-32": partial(LitMobileNet, "v2", image_size=32),
    "mobilenet-v2-224": partial(LitMobileNet, "v2", image_size=224),
    "mobilenet-v3-224": partial(LitMobileNet, "v3-large", image_size=224),
}


def check(module: ImageClassifier, strategy: str) -> bool:
    """One step on each of two nodes or processes, a validation, and a reload."""
    torch.manual_seed(0)
    start = next(module.parameters()).detach().clone()
    trainer = bare_trainer(
        accelerator="cpu",
        devices=2 if strategy == "ddp" else 1,
        strategy=GossipStrategy(nodes=2) if strategy == "gossip" else strategy.replace("single", "auto"),
        limit_train_batches=1,
        limit_val_batches=1,
    )
    size = module.hparams["image_size"]
    trainer.fit(module, SyntheticDataModule(batch_size=2, channels=3, image_size=size, train_size=4, val_size=2))
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(trainer.strategy.broadcast(scratch), "last.ckpt")
        trainer.save_checkpoint(checkpoint, weights_only=True)
        loaded = type(module).load_from_checkpoint(checkpoint, weights_only=True).state_dict()
        trainer.strategy.barrier()
    return (
        bool(trainer.callback_metrics["val/loss"].isfinite())
        and not torch.equal(next(module.parameters()), start)
        and all(torch.allclose(value, loaded[key], atol=1e-6) for key, value in module.state_dict().items())
    )


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark families", __doc__)
    parser.add_argument("--strategies", nargs="+", choices=["single", "gossip", "ddp"], default=["single", "gossip"])
    parser.add_argument("--modules", nargs="+", choices=list(MODULES), default=list(MODULES))
    parser.add_argument("--norms", nargs="+", choices=list(NORMS), default=list(NORMS))
    config = parser.parse_args(argv)
    if "ddp" in config.strategies and len(config.strategies) > 1:
        parser.error("ddp starts a second process, so give it a run of its own")
    silence_process()
    failures = 0
    for name, norm, strategy in itertools.product(config.modules, config.norms, config.strategies):
        passed = check(MODULES[name](num_classes=10, norm=norm, lr=0.01, momentum=0.0), strategy)
        failures += not passed
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            print(f"{name:<18}{norm:<12}{strategy:<8}{'ok' if passed else 'FAILED'}", flush=True)
    if failures:
        raise SystemExit(f"{failures} cases failed.")


if __name__ == "__main__":
    main(sys.argv[1:])
