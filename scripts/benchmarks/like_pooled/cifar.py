"""Deep networks on CIFAR-10: plain Lightning beside 16 skewed sites. Trains the runs that the record lacks."""

import statistics
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, seed_everything

from litflock.config.parser import command_parser
from litflock.datamodules import CIFAR10DataModule, PartitionedDataModule
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.like_pooled.cases import POOLED, SEEDS
from litflock.scripts.benchmarks.like_pooled.cifar_images import SmallCifar
from litflock.scripts.benchmarks.like_pooled.record import DIVERGED, Record, Result, fill_record, markdown
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process
from litflock.strategies import DivergedError, GossipStrategy

NODES = 16
#: By the name in the record: the column's heading, the graph and the rule.
WAYS = {
    "no-graph": ("No graph", None, "auto"),
    "ring": ("Ring", "ring", "auto"),
    "one-hop": ("One hop", "ring", "auto:hops=1"),
    "dsgd": ("`dsgd`", "ring", "dsgd"),
}
_SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
_COSINE = {"schedule": "cosine", "warmup": 0.05}


@dataclass(frozen=True, kw_only=True)
class Setting:
    label: str
    network: str
    options: dict[str, Any] = field(default_factory=lambda: _SGD | _COSINE)
    #: None for the original files, with crops and flips.
    pixels: int | None = 16
    node_batch: int = 16
    length: dict[str, int] = field(default_factory=lambda: {"max_epochs": -1, "max_steps": 500})
    alphas: tuple[float, ...] = (0.1, 0.01)


_SHORT = {
    "resnet20": Setting(label="ResNet-20", network="resnet20"),
    "vgg11": Setting(label="VGG-11", network="vgg11-slim", pixels=32),
    "mobilenet": Setting(
        label="MobileNetV2",
        network="mobilenet_v2",
        options={"optimizer": "adam", "lr": 0.003, "network_kwargs": {"width_mult": 0.35}, **_COSINE},
        length={"max_epochs": -1, "max_steps": 400},
    ),
    "evonorm": Setting(label="ResNet-20, EvoNorm", network="resnet20", options={"norm": "evonorm", **_SGD, **_COSINE}),
}
_LONG = Setting(
    label="ResNet-20, 30 epochs", network="resnet20", pixels=8, node_batch=32, length={"max_epochs": 30}, alphas=(0.1,)
)
# That of Aketi, Hashemi and Roy (2023). They train all networks with SGD.
_PAPERS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.0, "schedule": "steps"}
PROTOCOLS = {
    "small": {**_SHORT, "resnet20-long": _LONG},
    "papers": {
        f"{name}-papers": replace(
            setting,
            options={"norm": setting.options.get("norm"), **_PAPERS},
            pixels=None,
            node_batch=32,
            length={"max_epochs": 200},
        )
        for name, setting in _SHORT.items()
    },
}


def train(setting: Setting, way: str, alpha: float, seed: int, config: Any) -> Result:
    """The score is the accuracy of the model that `fit` leaves, in percent."""
    batch_size = setting.node_batch * (NODES if way == POOLED else 1)
    data: LightningDataModule
    if setting.pixels:
        data = SmallCifar(config.data_dir, setting.pixels, batch_size, config.held_out)
    else:
        data = CIFAR10DataModule(config.data_dir, batch_size, val_split=0.1 * config.held_out, drop_last=True)
    seed_everything(seed, verbose=False)
    # Plain torch is up to twice as fast in that layout. The fused path chooses its own.
    is_one_model = way in (POOLED, "no-graph", "ring")
    options = {"image_size": setting.pixels or 32, "channels_last": is_one_model, **setting.options}
    module = ImageClassifier(setting.network, 10, **options)
    strategy = None if way == POOLED else GossipStrategy(NODES, *WAYS[way][1:])
    split = data if way == POOLED else PartitionedDataModule(data, NODES, "dirichlet", {"alpha": alpha}, seed=seed)
    try:
        bare_trainer(strategy=strategy or "auto", **setting.length).fit(module, datamodule=split)
    except DivergedError:
        return DIVERGED
    data.setup("test")
    loader = data.val_dataloader() if config.held_out and not setting.pixels else data.test_dataloader()
    (scores,) = bare_trainer().test(module, loader, verbose=False)
    return {"score": round(100 * scores["test/acc"], 2), "bytes_sent": max(strategy.bytes_sent) if strategy else 0}


def run_name(setting: str, way: str, alpha: float, seed: int, held_out: bool = False) -> str:
    split = "" if way == POOLED else f"/alpha{alpha:g}"
    return f"{way}/{setting}{split}/seed{seed}{'/held-out' * held_out}"


def cell(scores: dict[int, float | None], pooled: dict[int, float | None]) -> str:
    """The mean over the seeds, and in brackets the gap to the pooled run of each seed: its mean and its range."""
    finite = {seed: score for seed, score in scores.items() if score is not None}
    if not scores or finite != scores:
        return "diverged" if scores else ""
    mean = f"{statistics.fmean(finite.values()):.1f}"
    gaps = [score - own for seed, score in finite.items() if (own := pooled.get(seed)) is not None]
    if not gaps:
        return mean
    spread = f"; {min(gaps):+.1f} to {max(gaps):+.1f}" if len(gaps) > 1 else ""
    return f"{mean} ({statistics.fmean(gaps):+.1f}{spread})".replace("-", "−")


def table(record: Record, protocol: str = "small", seeds: tuple[int, ...] = SEEDS, held_out: bool = False) -> str:
    def scores(setting: str, way: str, alpha: float) -> dict[int, float | None]:
        names = {seed: run_name(setting, way, alpha, seed, held_out) for seed in seeds}
        return {seed: record[name]["score"] for seed, name in names.items() if name in record}

    rows = []
    for name, setting in PROTOCOLS[protocol].items():
        for alpha in setting.alphas:
            pooled = scores(name, POOLED, alpha)
            if any(cells := [cell(scores(name, way, alpha), pooled) for way in WAYS]):
                by_seed = ", ".join(cell({seed: score}, {}) for seed, score in pooled.items())
                rows.append([setting.label, f"{alpha:g}", by_seed, *cells])
    head = ["Network", "α", "Pooled, by seed", *(heading for heading, _, _ in WAYS.values())]
    filled = [column for column in zip(head, *rows, strict=True) if any(column[1:]) or not rows]
    lines = list(zip(*filled, strict=True))
    return markdown(lines[0], lines[1:])


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark like_pooled.cifar", __doc__)
    parser.add_argument("--protocol", choices=list(PROTOCOLS), default="small", help="'papers' needs a GPU.")
    parser.add_argument(
        "--data_dir", type=Path, default=Path("data"), help="For 'small', it holds train/CLASS/ and test/CLASS/."
    )
    parser.add_argument("--record", type=Path, default=Path("runs/like-pooled-cifar.json"), help="Keeps finished runs.")
    parser.add_argument("--only", type=str, nargs="*", default=["*"], help="Patterns such as 'one-hop/vgg11/*/seed11'.")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(SEEDS), help="Tune on others than these.")
    parser.add_argument("--held_out", type=bool, default=False, help="Score a tenth of the training set, for tuning.")
    config = parser.parse_args(argv)
    silence_process()
    runs = {
        run_name(name, way, alpha, seed, config.held_out): partial(train, setting, way, alpha, seed, config)
        for seed in config.seeds
        for name, setting in PROTOCOLS[config.protocol].items()
        for alpha in setting.alphas
        for way in (POOLED, *WAYS)
    }
    print(table(fill_record(config.record, runs, config.only), config.protocol, config.seeds, config.held_out))


if __name__ == "__main__":
    main(sys.argv[1:])
