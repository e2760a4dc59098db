"""`litflock colocate`: one device shared between a high-priority client and best-effort ones."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from litflock.common.figures import save_figure
from litflock.common.formats import write_csv, write_json
from litflock.config.fields import Config, flag, part
from litflock.config.secrets import without_secrets
from litflock.outputs.folder import claimed, finished
from litflock.outputs.terminal import print_table, warn
from litflock.outputs.tracking import Tracker, TrackingConfig, tracking_part
from litflock.serving.clients import Client, read_clients
from litflock.serving.comparison import comparison_figures, comparison_rows, comparison_table, priority_curves
from litflock.serving.results import CLIENT_VERSION, distribution_rows
from litflock.serving.turns import POLICIES
from litflock.serving.workload import DeviceConfig

COMPARISON_FILE = "comparison.json"
COMPARISON_VERSION = 1
_PRIORITY = "policy=priority|policy=all"


@dataclass(frozen=True, kw_only=True)
class ColocateConfig(Config):
    """Share one device between training and inference clients."""

    clients: str = flag(MISSING, "A file of clients: our YAML, or Orion's JSON list.", operand=True)
    policy: str = flag("all", "How the clients share.", choices=(*POLICIES, "all"))
    baseline: bool = flag(True, "Run `isolated` first, to compare with.", unless="policy=all|policy=isolated")
    budget_ms: float = flag(1.0, "Under `priority`, the length of a slice.", low=0, needs=_PRIORITY)
    idle_priority: bool = flag(
        True, "Under `priority` on a CPU, best-effort clients get only cores that are idle.", needs=_PRIORITY
    )
    data_dir: str | None = flag(None, "For clients on real data that name no folder.")
    device: DeviceConfig = part(DeviceConfig, "Device")
    out: str = flag("runs/colocate", "The folder for the results.")
    overwrite: bool = flag(False, "Replace the results that are there.")
    tracking: TrackingConfig = tracking_part()


def colocate(config: ColocateConfig) -> None:
    clients = read_clients(config.clients, {"data_dir": config.data_dir})
    for client in clients:
        # The command's --data_dir is for those clients that read data.
        own = client.workload.replace(data_dir=None) if config.data_dir else client.workload
        for message in own.unused():
            warn(f"Client {client.index}: {message}")
    with claimed(config.out, finished(COMPARISON_FILE, "client_0.json", unless=config.overwrite)) as folder:
        import torch

        from litflock.launching.lightning import choose_accelerator

        config = config.replace(accelerator=choose_accelerator(config.device.accelerator))
        config = config.with_defaults(threads=torch.get_num_threads())
        results = _run(config, clients, folder)
        with Tracker(config.settings(), "colocate") as tracker:
            _compare(config, clients, results, folder, tracker)
    print(f"* has priority. Results are in {folder}.")


def _run(config: ColocateConfig, clients: Sequence[Client], folder: Path) -> dict[str, list[dict[str, Any]]]:
    from litflock.catalog import named_network
    from litflock.serving.colocation import run_policy
    from litflock.serving.policies import Rules

    for client in clients:
        named_network(client.workload.arch)
    shared = {**config.device.settings(), "idle_priority": config.idle_priority}
    policies = POLICIES if config.policy == "all" else ["isolated"] * config.baseline + [config.policy]
    results: dict[str, list[dict[str, Any]]] = {}
    for policy in dict.fromkeys(policies):
        print(f"Running {policy} ...", flush=True)
        measured = run_policy(clients, Rules(policy=policy, budget=config.budget_ms / 1e3, **shared))
        if not results:
            _remove_earlier_results(folder)
        results[policy] = [
            {
                **result,
                "policy": policy,
                "high_priority": client.high_priority,
                "config": without_secrets(client.workload.settings()),
            }
            for client, result in zip(clients, measured, strict=True)
        ]
        _write_clients(folder / policy, results[policy])
    return results


def _remove_earlier_results(folder: Path) -> None:
    (folder / COMPARISON_FILE).unlink(missing_ok=True)
    for place in (folder, *(folder / policy for policy in POLICIES)):
        for file in place.glob("client_[0-9]*.json"):
            file.unlink()


def _write_clients(folder: Path, results: Sequence[dict[str, Any]]) -> None:
    for index, result in enumerate(results):
        write_json(folder / f"client_{index}.json", result, version=CLIENT_VERSION)


def _compare(
    config: ColocateConfig, clients: Sequence[Client], results: dict[str, list[Any]], folder: Path, tracker: Tracker
) -> None:
    rows, figures = comparison_rows(clients, results), comparison_figures(clients, results)
    chosen = results["priority" if config.policy == "all" else config.policy]
    _write_clients(folder, chosen)
    write_csv(folder / "comparison.csv", rows)
    for name, figure in figures.items():
        save_figure(figure, folder / f"{name}.png")
    write_json(
        folder / COMPARISON_FILE,
        {"rows": rows, "config": without_secrets(config.settings())},
        version=COMPARISON_VERSION,
    )

    print_table(comparison_table(rows), text_columns=2)
    for policy, of_clients in results.items():
        for client, result in zip(clients, of_clients, strict=True):
            # Every policy would repeat the notes on few samples, which the files have.
            for note in (note for note in result["notes"] if "MLPerf" not in note):
                print(f"{policy}, client {client.index}: {note}")
    high = next(result for result in chosen if result["high_priority"])
    for note in (note for note in high["notes"] if "MLPerf" in note):
        print(note)

    tracker.log_settings({"client_settings": [client.workload.settings() for client in clients]})
    tracker.log_metrics(
        {
            f"{row['policy']}/client_{row['client']}_{key}": row[key]
            for row in rows
            for key in ("p50_latency", "p95_latency", "p99_latency", "throughput")
        }
    )
    tracker.log_table("colocate/comparison", rows)
    tracker.log_table("latency/distribution", distribution_rows(priority_curves(clients, results)))
    for name in figures:
        tracker.log_figure(f"colocate/{name}_figure", folder / f"{name}.png")
