"""The settings that every training run has. A default of None follows from the other settings."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer
from litflock.config.fields import Config, flag
from litflock.launching.processes import MAX_PROCESSES

STRATEGIES = ("single", "ddp", "gossip", "balanced", "burst")
#: No rule, but the baseline of all: one model on the pooled data, at the global batch of the nodes.
POOLED = "pooled"
DEFAULT_RULE = "auto"
#: What a stored sweep or job means by no rule, unless it records a `default_algorithm`. Its graph is then a ring.
UNRECORDED_DEFAULT_RULE = "dsgd"
MAX_SEED = 2**32 - 1


@dataclass(frozen=True, kw_only=True)
class JobConfig(Config):
    """Where, how and for how long the run is carried out."""

    recipe: str | None = flag(None, "A set of flags that --list_recipes names, or a YAML file.", affects="nothing")
    out: str | None = flag(None, "The run's folder. By default under runs/, named after the run.", affects="nothing")
    strategy: str | None = flag(None, f"{', '.join(STRATEGIES)}. By default what the other flags imply.")
    devices: int = flag(
        1, "Processes on this host. Under torchrun or srun, theirs count.", low=1, high=MAX_PROCESSES, affects="cost"
    )
    accelerator: str = flag("auto", "cpu or cuda; auto takes cuda where there is one.", affects="cost")
    epochs: int | None = flag(None, "By default 10, or as many as --trainer.max_steps needs.", low=1, affects="cost")
    seed: int = flag(0, "For the weights, the partition, the order of samples and augmentation.", low=0, high=MAX_SEED)
    val_every: int = flag(1, "Validate every so many epochs (0: never), and after the last.", low=0, affects="cost")
    checkpoint_every: int = flag(0, "Also checkpoint every so many steps.", low=0, affects="nothing")
    timeout: float = flag(
        600.0,
        "Seconds to wait for another process.",
        low=0,
        high=1e9,
        ends="()",
        affects="nothing",
        unless="strategy=single",
    )
    trainer: dict[str, Any] = flag({}, "Any Trainer argument, as --trainer.NAME VALUE.", affects="cost")
    resume: bool = flag(False, "Continue from the checkpoint under --out, if there is one.", affects="nothing")
    overwrite: bool = flag(False, "Replace the run under --out.", affects="nothing")
    quiet: bool = flag(False, "Print only warnings and errors.", affects="nothing")
    wandb_checkpoints: bool = flag(False, "With --logger wandb, upload each epoch's checkpoint.", affects="nothing")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("accumulate_grad_batches", "max_steps"):
            if self.trainer.get(name) is not None:
                checked_integer(f"--trainer.{name}", self.trainer[name], 1)
        if self.resume and self.overwrite:
            raise UsageError("--resume continues a run and --overwrite replaces it. Pass only one.")

    @property
    def folder(self) -> Path:
        return Path(self.out or ".").expanduser()

    @property
    def has_own_length(self) -> bool:
        """Whether a Trainer argument ends the run, in place of a number of epochs."""
        return bool({"max_steps", "max_time"} & self.trainer.keys())


@dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    dataset: str = flag("fmnist", "A name such as cifar10, or a data module's import path.")
    data_dir: str | None = flag(None, "Where the data is, or is downloaded to. By default data/.", affects="nothing")
    val_split: float = flag(0.0, "Validate on this share of the training set, not on the test set.", low=0, high=1)


@dataclass(frozen=True, kw_only=True)
class SplitConfig(Config):
    """How the training set is split among nodes."""

    nodes: int | None = flag(None, "By default one per process, or 16 to partition.", aliases=("world_size",), low=1)
    alpha: float | None = flag(None, "The Dirichlet partition's α: 1 is mild, 0.01 extreme.", aliases=("skew",))
    partition: str | None = flag(
        None,
        "dirichlet (the default with --alpha), iid (without), dirichlet-unequal, classes, proportions, groups, "
        "or a file that `litflock partition` saved.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise UsageError(f"--alpha must be above 0, not {self.alpha:g}. Try 1 for mild skew or 0.01 for extreme.")


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(Config):
    """The network's name, and the arguments of `ImageClassifier` that shape it."""

    arch: str | None = flag(None, "lenet5, resnet20, vgg11-slim, any torchvision classifier, or an import path.")
    norm: str | None = flag(None, "none, batch, group, evonorm or evonorm-s0.", aliases=("normtype",))
    pretrained: bool | str = flag(False, "Alone, or with a weights file.")
    label_smoothing: float = flag(0.0, "For the cross-entropy.")
    channels_last: bool = flag(False, "Hold weights and images in the channels-last layout.", affects="cost")
    compile: bool = flag(False, "Run the network through torch.compile.", affects="cost")


@dataclass(frozen=True, kw_only=True)
class LoaderConfig(Config):
    batch_size: int | None = flag(None, "Per node or process. By default 32 under gossip, otherwise 128.", low=1)
    workers: int = flag(0, "Loader processes.", low=0, high=MAX_PROCESSES, affects="cost")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Config):
    """The arguments of `ImageClassifier` that say how it learns."""

    optimizer: str | None = flag(None, "sgd (the default), nesterov, adam, adamw, adagrad or adadelta.")
    lr: float | None = flag(None, "By default the algorithm's or the optimizer's: 0.1 for SGD.")
    momentum: float | None = flag(None, "By default the algorithm's, or 0.9.")
    weight_decay: float | None = flag(
        None, "By default 5e-4 or 1e-4, but 0 for LeNet-5 and most rules other than auto."
    )
    schedule: str | None = flag(None, "steps (a tenth at half and three quarters), cosine, imagenet or constant.")
    warmup: float | None = flag(None, "The share of the run over which the rate rises linearly.")
    warmup_epochs: float = flag(0.0, "The same, in epochs.")
    nesterov: bool = flag(False, "The same as --optimizer nesterov.")


def gossip_defaults(default_rule: str) -> dict[str, str]:
    """The rule and graph of a sweep or job that names none, given the default rule with which it was stored."""
    return {"algorithm": default_rule} | ({"graph": "ring"} if default_rule == UNRECORDED_DEFAULT_RULE else {})


@dataclass(frozen=True, kw_only=True)
class GossipConfig(Config):
    algorithm: str | None = flag(
        None,
        "auto (the default), dsgd, fedavg and others, an import path, or pooled for one model on all the data.",
    )
    graph: str | None = flag(None, "ring, torus and others, or a file of edges. With none, auto shares a gradient.")
    scaling: float | None = flag(None, "GUT's μ.")
    averaging_rate: float = flag(1.0, "γ: mix with I + γ(W − I).", aliases=("gamma",), low=0, high=1, ends="(]")
    #: None is the rule's own length, which the command line asks for wherever it names a rule.
    local_steps: int | None = flag(1, "Steps between exchanges. Rules such as fedavg bring their own.", low=1)
    participation: float = flag(1.0, "The share of the nodes that trains in each round.", low=0, high=1, ends="(]")
    final_rounds: int = flag(50, "Gossip-only rounds after training.", low=0, affects="cost")
    message_dtype: Literal["float16", "bfloat16"] | None = flag(None, "Send 16-bit messages.")
    fuse: bool | Literal["auto"] = flag("auto", "Run a process's nodes as one network.", affects="cost")
    mix_buffers: bool = flag(False, "Also mix buffers, such as BatchNorm's statistics, at each exchange.")
    sharded_checkpoints: bool | None = flag(
        None, "Collect the nodes one at a time, to save memory. By default once they are large.", affects="nothing"
    )
    split_evaluation: bool = flag(False, "Score each node on a part of the validation set that resembles its data.")


@dataclass(frozen=True, kw_only=True)
class FaultConfig(Config):
    """The arguments of `GossipStrategy` for hosts that die, return or lag."""

    on_failure: str = flag(
        "stop", "Whether the other hosts go on when one is lost.", choices=("stop", "continue"), affects="cost"
    )
    min_nodes: int | None = flag(
        None, "Stop, or under --roster wait, while fewer nodes are there.", low=1, affects="cost"
    )
    store: str | None = flag(
        None,
        "HOST:PORT of a `litflock store`, at which the hosts meet in place of rank 0.",
        affects="nothing",
        needs="on_failure=continue",
    )
    max_staleness: int = flag(0, "Mix with a neighbour's latest message while it is at most so many rounds old.", low=0)
    faults: str | None = flag(None, "Simulate absences and delays, as in away=0.01,away_steps=50.")


@dataclass(frozen=True, kw_only=True)
class SiteConfig(Config):
    """The arguments of `GossipStrategy` for one site among several organisations."""

    roster: str | None = flag(None, "The folder of all sites' cards. --dataset is then this site's own data.")
    key: str | None = flag(None, "This site's key, from `litflock keygen`.")
    listen: str | None = flag(None, "HOST:PORT at which to listen, where that is not the card's port.")
