"""What one client runs and how its requests arrive: the flags of `litflock latency`, and a client of `colocate`."""

from dataclasses import dataclass

from litflock.common.errors import UsageError
from litflock.config.fields import Config, flag
from litflock.config.secrets import without_secrets
from litflock.datamodules.arrivals import Arrivals
from litflock.datamodules.arrivals.pacing import check_request_count
from litflock.datamodules.arrivals.schedule import KINDS
from litflock.launching.processes import MAX_PROCESSES, MAX_THREADS

DEFAULT_REQUESTS = 1000


@dataclass(frozen=True, kw_only=True)
class Workload(Config):
    arch: str | None = flag(None, "A network's name, or a class of your own as module.Name.")
    checkpoint: str | None = flag(None, "Its weights. One from `litflock train` needs no --arch.")
    norm: str | None = flag(None, "For ResNet, VGG and MobileNet.")
    mode: str = flag("inference", "What a request does.", choices=("inference", "train"))
    precision: str = flag("32-true", "As in Lightning: bf16-mixed, 16-true, ...")

    batch_size: int = flag(1, "Samples in each request.", low=1)
    dataset: str = flag("synthetic", "synthetic is one batch, which costs no time.")
    data_dir: str | None = flag(None, "Where real data is.", unless="dataset=synthetic")
    workers: int = flag(0, "Loader processes.", low=0, high=MAX_PROCESSES)
    image_size: int | None = flag(None, "Of synthetic images. By default the network's usual.", low=1)
    channels: int | None = flag(None, "Of synthetic images.", low=1)
    classes: int | None = flag(None, "Of synthetic images.", low=1)

    arrivals: str = flag("poisson", "How requests are spread in time.", choices=KINDS, unless="trace")
    rps: float = flag(0.0, "Requests per second. 0 is a closed loop.", unless="trace")
    trace: str | None = flag(None, "A file of gaps between requests, in place of --arrivals and --rps.")
    requests: int | None = flag(DEFAULT_REQUESTS, "With the warm-up.")
    warmup_steps: int = flag(10, "Unmeasured requests, without pauses, at the start.")
    seed: int = flag(0, "Of the arrivals, the weights and the data.", low=0, high=2**32 - 1)

    @property
    def name(self) -> str:
        return f"{without_secrets(self.arch or self.checkpoint)} {'training' if self.mode == 'train' else 'inference'}"

    def checked_arrivals(self) -> Arrivals:
        """The workload's arrivals, after every check that needs no torch."""
        if not self.arch and not self.checkpoint:
            raise UsageError("No model is named. Give an arch such as resnet50, or a checkpoint.")
        if self.requests is not None:
            check_request_count(self.requests, self.warmup_steps)
        return Arrivals(self.arrivals, self.rps, self.seed, self.trace)


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(Config):
    accelerator: str = flag("auto", "auto prefers CUDA.", choices=("auto", "cpu", "cuda"))
    threads: int | None = flag(None, "CPU threads for a request. By default one per core.", low=1, high=MAX_THREADS)
