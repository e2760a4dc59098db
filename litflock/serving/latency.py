"""`litflock latency`: a model's latency under real request arrivals."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from litflock.callbacks.latency.figures import distribution_figure, mean_phases, phases_figure
from litflock.callbacks.latency.report import Report, describe, metrics
from litflock.common.figures import save_figure
from litflock.common.formats import write_csv, write_json
from litflock.common.options import checked_number
from litflock.config.fields import Config, flag, part
from litflock.config.secrets import without_secrets
from litflock.datamodules.arrivals import Arrivals, PacedLoader
from litflock.outputs.folder import claimed, finished
from litflock.outputs.tracking import Tracker, TrackingConfig, tracking_part
from litflock.serving.figures import load_figure
from litflock.serving.results import CLIENT_VERSION, client_result, distribution_rows
from litflock.serving.search import highest_rate
from litflock.serving.workload import DEFAULT_REQUESTS, DeviceConfig, Workload

if TYPE_CHECKING:
    from litflock.serving.server import Server

RESULT_FILE = "client_0.json"
_LOAD_COLUMNS = ("rps", "throughput", "p50_latency", "p95_latency", "p99_latency", "load", "overloaded")


@dataclass(frozen=True, kw_only=True)
class LatencyConfig(Config):
    """Measure a model's latency under real request arrivals."""

    workload: Workload = part(Workload, "The model, its data and its requests")
    slo_ms: float | None = flag(None, "Search for the highest rate whose p99 stays under this.", low=0, ends="()")
    rates: list[float] = flag([], "Measure at each of these rates as well.", nargs="*")
    device: DeviceConfig = part(DeviceConfig, "Device")
    out: str = flag("runs/latency", "The folder for the results.")
    overwrite: bool = flag(False, "Replace the results that are there.")
    tracking: TrackingConfig = tracking_part()

    @override
    def why_unused(self, name: str) -> str | None:
        has_rate = self.workload.rps or self.rates or self.slo_ms
        if name == "rps" and self.slo_ms:
            return "with --slo_ms, which searches for the rate"
        if name == "arrivals" and not has_rate and self.workload.arrivals != "closed":
            return "without --rps, --rates or --slo_ms"
        return super().why_unused(name)


def measure_latency(config: LatencyConfig) -> None:
    for rate in config.rates:
        checked_number("Each of --rates", rate, 0, ends="()")
    config = config.with_defaults(requests=DEFAULT_REQUESTS)
    arrivals = config.workload.checked_arrivals()
    with claimed(config.out, finished(RESULT_FILE, unless=config.overwrite)) as folder:
        import torch

        from litflock.launching.lightning import choose_accelerator, quiet_lightning
        from litflock.serving.server import NOTED, Server

        if config.device.threads:
            torch.set_num_threads(config.device.threads)
        config = config.replace(
            accelerator=choose_accelerator(config.device.accelerator), threads=torch.get_num_threads()
        )
        with quiet_lightning(*NOTED):
            study = _Study(config, arrivals, Server(config.workload, config.device.accelerator))
            with Tracker(config.settings(), "latency") as tracker:
                study.run()
                study.save(folder, tracker)
    print(f"Results are in {folder}.")


class _Study:
    """The measurements of one command. `report` is the main one, taken with `arrivals`."""

    report: Report

    def __init__(self, config: LatencyConfig, arrivals: Arrivals, server: "Server") -> None:
        self.config, self.arrivals, self.server = config, arrivals, server
        # `--arrivals uniform` without a rate is a closed loop, but still names the pattern for other rates.
        uniform = config.workload.arrivals == "uniform" and arrivals.trace is None
        self.pattern = Arrivals("uniform", 1) if uniform else arrivals
        self.by_rate: dict[float, Report] = {}
        self.search: dict[str, Any] = {}

    def run(self) -> None:
        if self.config.slo_ms is None:
            self.report = self._measure(self.arrivals)
        else:
            self._search(self.config.slo_ms)
        for rate in self.config.rates:
            self._measure_at(rate)
        print("\n" + describe({**self.report, "notes": self._result()["notes"]}, self._title))
        if self.search:
            print(self._verdict())

    def save(self, folder: Path, tracker: Tracker) -> None:
        result, name = self._result(), self.config.workload.name
        curves = {"latency": result["distribution"]}
        if self.arrivals.kind != "closed":
            curves["service"] = self.report["requests"]["service_distribution"]
        figures = {
            "latency": distribution_figure(curves, self._title),
            "phases": phases_figure({name: mean_phases(self.report)}),
        }
        for stale in ("load.csv", "load.png"):
            (folder / stale).unlink(missing_ok=True)
        if rows := self._load_rows():
            figures["load"] = load_figure(rows, name, self.config.slo_ms, self.search.get("max_rps"))
            write_csv(folder / "load.csv", rows)
        for kind, figure in figures.items():
            save_figure(figure, folder / f"{kind}.png")
        content = {**result, **self.search, "load_curve": rows, "config": without_secrets(self.config.settings())}
        write_json(folder / RESULT_FILE, content, version=CLIENT_VERSION)

        tracker.log_metrics({f"latency/{key}": value for key, value in {**metrics(self.report), **self.search}.items()})
        tracker.log_table("latency/distribution", distribution_rows(curves))
        tracker.log_table("latency/load", rows)
        for kind in figures:
            tracker.log_figure(f"latency/{kind}_figure", folder / f"{kind}.png")

    @property
    def _title(self) -> str:
        return f"{self.config.workload.name}, {self.arrivals}"

    def _result(self) -> dict[str, Any]:
        return client_result(self.report, self.arrivals)

    def _load_rows(self) -> list[dict[str, Any]]:
        results = (client_result(report, self.pattern.at_rate(rate)) for rate, report in sorted(self.by_rate.items()))
        return [{column: result[column] for column in _LOAD_COLUMNS} for result in results]

    def _measure(self, arrivals: Arrivals) -> Report:
        requests, warmup = self.config.workload.requests or DEFAULT_REQUESTS, self.config.workload.warmup_steps
        duration = f", for about {(requests - warmup) / arrivals.rps:,.0f} s" if arrivals.rps else ""
        print(f"{requests:,} requests, {arrivals}{duration}: ", end="", flush=True)
        report = self.server.serve(PacedLoader(self.server.batches, arrivals, requests, warmup))
        assert report is not None
        growing = ", and the queue grows" if report["requests"]["overloaded"] else ""
        print(f"p99 {report['requests']['latency']['p99_ms']:,.2f} ms{growing}")
        return report

    def _measure_at(self, rate: float) -> Report:
        self.by_rate[rate] = self._measure(self.pattern.at_rate(rate))
        return self.by_rate[rate]

    def _search(self, slo_ms: float) -> None:
        def meets(report: Report) -> bool:
            return report["requests"]["latency"]["p99_ms"] <= slo_ms and not report["requests"]["overloaded"]

        self.arrivals = Arrivals("closed")
        self.report = self._measure(self.arrivals)
        capacity, best = self.report["batches_per_second"], None
        # Judged by the median, since one hiccup in the closed loop says little about other runs.
        if self.report["requests"]["latency"]["p50_ms"] <= slo_ms:
            best = highest_rate(lambda rate: meets(self._measure_at(rate)), capacity)
        if best is not None:
            self.arrivals, self.report = self.pattern.at_rate(best), self.by_rate[best]
        self.search = {"slo_ms": slo_ms, "max_rps": best, "capacity_rps": capacity}

    def _verdict(self) -> str:
        slo_ms, best, capacity = (self.search[name] for name in ("slo_ms", "max_rps", "capacity_rps"))
        if best is None:
            return f"No rate keeps p99 under {slo_ms:g} ms. Use a smaller batch or model, or raise --slo_ms."
        return (
            f"The highest rate with p99 under {slo_ms:g} ms is {best:.4g} a second, {best / capacity:.0%} of capacity."
        )
