import pytest
import torch
from lightning.pytorch import Trainer
from ranks import run_ranks

from litflock.datamodules import DirichletDataModule, SyntheticDataModule
from litflock.lit_models import LitMobileNet, LitResNet, LitVGG
from litflock.lit_models.networks import NORMS
from litflock.strategies import GossipStrategy

# Every norm and both stems, at sizes that train in a moment. The `families` benchmark runs the full table.
NARROW = {"version": "v2", "network_kwargs": {"width_mult": 0.1}}
CASES = [
    *((LitResNet, {"depth": 8, "image_size": 12, "norm": norm}) for norm in NORMS),
    (LitResNet, {"depth": 8, "image_size": 12, "channels_last": True}),
    (LitVGG, {"slim": True, "image_size": 28, "norm": "evonorm"}),
    (LitVGG, {"slim": True, "image_size": 65, "norm": "group"}),
    (LitMobileNet, {**NARROW, "image_size": 12, "norm": "evonorm"}),
    (LitMobileNet, {**NARROW, "image_size": 65, "norm": "batch"}),
]


def train_and_reload(kind, options, strategy, checkpoint):
    torch.manual_seed(0)
    module = kind(num_classes=3, lr=0.01, **options)
    start = {key: value.clone() for key, value in module.named_parameters()}
    shape = {"num_classes": 3, "channels": 3, "image_size": options["image_size"]}
    data = SyntheticDataModule(batch_size=2, train_size=8, val_size=3, **shape)
    trainer = Trainer(
        accelerator="cpu",
        devices=2 if strategy == "ddp" else 1,
        strategy=GossipStrategy(nodes=2) if strategy == "gossip" else strategy,
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DirichletDataModule(data, nodes=2, alpha=1.0) if strategy == "gossip" else data)
    trainer.save_checkpoint(checkpoint)
    assert trainer.callback_metrics["val/loss"].isfinite()
    assert sum(not torch.equal(value, start[key]) for key, value in module.named_parameters()) > len(start) / 2
    loaded = kind.load_from_checkpoint(checkpoint, weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
    return trainer.callback_metrics["val/loss"].item()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "gossip"])
@pytest.mark.parametrize(("kind", "options"), CASES, ids=lambda value: getattr(value, "__name__", str(value)))
def test_trains_and_reloads_in_one_process(tmp_path, kind, options, strategy):
    train_and_reload(kind, options, strategy, tmp_path / "last.ckpt")


def every_case_under_ddp(folder):
    return [train_and_reload(*case, "ddp", folder / f"{number}.ckpt") for number, case in enumerate(CASES)]


def test_trains_and_reloads_under_ddp(tmp_path):
    first, second = run_ranks(every_case_under_ddp, 2, tmp_path)
    assert first == second
