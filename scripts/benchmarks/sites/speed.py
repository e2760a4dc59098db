"""The time of a step against DDP's, its growth with the sites, the pause at a kill, and a large message's memory."""

import itertools
import os
import statistics
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from litflock.lit_models.networks import build_network
from litflock.scripts.benchmarks.hosts import free_port
from litflock.scripts.benchmarks.sites import job
from litflock.scripts.benchmarks.sites.processes import Sites
from litflock.scripts.benchmarks.timing import StepClock, bare_trainer, peak_bytes
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.living.sites import SiteEnd
from litflock.strategies.gossip.options import SiteOptions

_WARMUP_STEPS = 2


def named(count: int) -> list[str]:
    return [f"site{index:02}" for index in range(count)]


def against_ddp(folder: Path, steps: int, batch: int, repeats: int) -> None:
    names, seconds = named(3), {"DDP over Gloo": list[float](), "one site listens": [], "all listen": []}
    cpu = {kind: list[float]() for kind in seconds}
    for repeat, kind in itertools.product(range(repeats), seconds):
        with closing(Sites(folder / f"{repeat} {kind}", names, names if kind == "all listen" else names[:1])) as sites:
            port = free_port() if kind.startswith("DDP") else None
            results = sites.run(_resnet_steps, steps, batch, port)
        seconds[kind] += results[0]["seconds"]
        cpu[kind].append(sum(each["cpu"] for each in results))
    for kind, each in seconds.items():
        median, ratio = statistics.median(each), statistics.median(each) / statistics.median(seconds["DDP over Gloo"])
        print(
            f"{kind}: {median:.3f} s a step (median of {len(each)}), {ratio:.2f}x DDP's, and "
            f"{statistics.median(cpu[kind]):.3f} s of CPU time at the three sites"
        )


def growth(folder: Path, counts: list[int], steps: int) -> None:
    model = sum(each.nbytes for each in job.Small().parameters())
    for count, all_listen in itertools.product(counts, (False, True)):
        names = named(count)
        with closing(Sites(folder / f"{count} {all_listen}", names, names if all_listen else names[:1])) as sites:
            results = sites.run(_small_steps, count, steps)
        if len({each["checksum"] for each in results}) > 1:
            raise RuntimeError("The sites have ended with different models.")
        most = max(each["bytes"] for each in results)
        print(
            f"{count} sites, {'all listen' if all_listen else 'one listens'}: {1000 * results[0]['seconds']:.0f} ms a "
            f"step, {1000 * statistics.fmean(each['cpu'] for each in results):.1f} ms of CPU time a site, and the "
            f"busiest sends {most / 1e6:.2f} MB ({most / model:.1f} models)",
            flush=True,
        )


def pauses(folder: Path, repeats: int) -> None:
    names = named(3)
    with closing(Sites(folder, names, names[:2])) as sites:
        for victim in itertools.islice(itertools.cycle(reversed(names)), repeats):
            for name in (name for name in names if name not in sites.processes or not sites.processes[name].is_alive()):
                sites.start(name, job.train, 0.01, 30.0, {"workers": 1})
            _await_steps(sites, names, 3)
            killed, others = time.monotonic(), [name for name in names if name != victim]
            sites.processes[victim].kill()
            _await_steps(sites, others, 2)
            times = [[s.time for s in job.steps_of(folder / name) if s.time > killed - 0.5] for name in others]
            gaps = [later - earlier for each in times for earlier, later in itertools.pairwise(each)]
            print(f"{victim} is killed: the longest step takes {max(gaps):.3f} s, most {statistics.median(gaps):.3f} s")


def memory(folder: Path, size: int) -> None:
    for call in ("add_up", "post"):
        with closing(Sites(folder / call, names := named(3), names[:1])) as sites:
            results = sites.run(_large_message, call, size)
        grown = ", ".join(f"{each['grown'] / size:.2f}" for each in results)
        print(f"{call} of {size / 1e9:g} GB: {results[1]['seconds']:.1f} s, further copies at each site: {grown}")


class _ResNet(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = build_network("resnet18", 10, 3, 32, norm="group")

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def _resnet_steps(name: str, steps: int, batch: int, port: int | None) -> dict[str, Any]:
    count, clock = (steps + _WARMUP_STEPS) * batch, _Meter()
    options: dict[str, Any] = {"accelerator": "cpu", "callbacks": [clock], "use_distributed_sampler": False}
    if port is None:
        options["strategy"] = GossipStrategy(roster="roster", key="site.key", min_nodes=3)
    else:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE="3", NODE_RANK=name[-1])
        options |= {"strategy": DDPStrategy(gradient_as_bucket_view=True), "num_nodes": 3}
    data = TensorDataset(torch.randn(count, 3, 32, 32), torch.randint(10, [count]))
    bare_trainer(**options).fit(_ResNet(), DataLoader(data, batch))
    return {"seconds": clock.seconds(_WARMUP_STEPS), "cpu": clock.per_step(steps)[1]}


class _Meter(StepClock):
    def __init__(self) -> None:
        super().__init__()
        self.readings: list[tuple[float, float]] = []

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        super().on_train_batch_end()
        self.readings.append((1e6 * trainer.progress_bar_metrics.get("MB_sent", 0), time.process_time()))

    def per_step(self, steps: int) -> list[float]:
        """The bytes sent and the CPU seconds."""
        return [
            (last - first) / steps for first, last in zip(self.readings[-1 - steps], self.readings[-1], strict=True)
        ]


def _small_steps(name: str, sites: int, steps: int) -> dict[str, Any]:
    strategy, meter, module = GossipStrategy(roster="roster", key="site.key", min_nodes=sites), _Meter(), job.Small()
    data = DataLoader(job.records(name, (steps + _WARMUP_STEPS) * job.BATCH), job.BATCH)
    bare_trainer(strategy=strategy, accelerator="cpu", callbacks=[meter]).fit(module, data)
    sent, cpu = meter.per_step(steps)
    seconds = statistics.median(meter.seconds(_WARMUP_STEPS))
    return {"seconds": seconds, "bytes": sent, "cpu": cpu, "checksum": job.checksum_of(module)}


def _large_message(name: str, call: str, size: int) -> dict[str, float]:
    """A sum over the three, or a message from one site that only dials out to the other, by way of the third."""
    options = SiteOptions(roster=Path("roster"), key=Path("site.key"), listen=None, min_nodes=3)
    channel = SiteEnd(options, True, timedelta(seconds=600), Channel.alone(1, torch.device("cpu")), True)
    channel.allow(size)
    message = torch.ones(size // 4 if call == "add_up" or channel.rank == 1 else 0)
    channel.barrier()
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    if call == "add_up":
        is_right = bool(channel.add_up("exchange", message)[-1] == 3)
    else:
        arrived = channel.start_swap("exchange", {2: message.view(torch.uint8)} if channel.rank == 1 else {})()
        is_right = channel.rank != 2 or bool(arrived[1].view(torch.float32).min() == 1)
    seconds = time.perf_counter() - began
    channel.close()
    if not is_right:
        raise RuntimeError("The message has arrived wrong.")
    return {"grown": peak_bytes() - before, "seconds": seconds}


def _await_steps(sites: Sites, names: list[str], present: int) -> None:
    since = time.monotonic()
    while not all(
        sum(step.time > since and step.present == present for step in job.steps_of(sites.root / name)) > 20
        for name in names
    ):
        if any(sites.processes[name].exitcode is not None for name in names):
            raise RuntimeError("A site has failed:\n" + "\n".join(map(sites.log_of, names)))
        time.sleep(0.1)
