"""Accuracy against traffic on Fashion-MNIST at α = 0.01. Trains what is missing under --out, then draws the figure."""

import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litflock.common.figures import new_figure, save_figure
from litflock.common.formats import parse_json, read_json, write_json
from litflock.config.parser import command_parser
from litflock.scripts import cli

RECIPE = "fmnist-ring16-alpha0.01-"
#: A setting's flags, and its seeds.
SETTINGS = {
    "best": (f"--recipe {RECIPE}best", (0, 1, 2)),
    "lean": (f"--recipe {RECIPE}lean", (0, 1, 2)),
    "all-reduce": (f"--recipe {RECIPE}best --algorithm all-reduce --lr 0.04", (0,)),
    "dsgd": (f"--recipe {RECIPE}dsgd", (0,)),
    "qg-gutm": (f"--recipe {RECIPE}qg-gutm", (0,)),
    "dpa": (f"--recipe {RECIPE}dpa", (0,)),
    "dpa-1g": (f"--recipe {RECIPE}dpa-1g", (0, 1, 2)),
    "momentum-tracking": (f"--recipe {RECIPE}momentum-tracking", (0,)),
}
SECOND_NETWORK = "--arch vgg11-slim --norm evonorm --epochs 10"
FURTHER_SEEDS = (501, 502, 503, 504, 505)
#: Shorter runs, which are in the table but not in the figure.
SHORT_SETTINGS = {
    "short-best": (f"--recipe {RECIPE}best --epochs 15", FURTHER_SEEDS),
    "short-lean": (f"--recipe {RECIPE}lean --epochs 15", FURTHER_SEEDS),
    "vgg-best": (f"--recipe {RECIPE}best {SECOND_NETWORK}", (0,)),
    "vgg-qg-gutm": (f"--recipe {RECIPE}qg-gutm {SECOND_NETWORK}", (0,)),
}
ALL_SETTINGS = SETTINGS | SHORT_SETTINGS
#: Models per link and step, and accuracy in percent, from Ghaderyan and Werner (2026).
PUBLISHED = {
    "dsgd": (1, 73.9),
    "qg-gutm": (1, 76.4),
    "dpa-1g": (1, 85.6),
    "momentum-tracking": (2, 82.1),
    "dpa": (2, 84.7),
}
KEPT = ("node_accuracy", "node_accuracy_final", "bytes_sent")
#: Per node: 100 epochs of 118 steps, two neighbours and 61,706 float32 values.
DSGD_BYTES = 100 * 118 * 2 * 61_706 * 4


@dataclass(frozen=True)
class Result:
    """One setting. Accuracies are means over nodes, in percent, one per seed."""

    name: str
    before: list[float]
    after: list[float]
    bytes_sent: float


def add_runs(record: dict[str, Any], name: str, out: Path, train: bool) -> None:
    """Enter the setting's finished runs under `out`. With `train`, first run those that the record lacks."""
    flags, seeds = ALL_SETTINGS[name]
    for seed in seeds:
        file = out / f"{name}-{seed}" / "results.json"
        if train and not file.exists() and str(seed) not in record.get(name, {}):
            cli.main(["train", *flags.split(), f"--seed={seed}", "--val_every=100", f"--out={file.parent}", "--resume"])
        if file.exists():
            run = parse_json(file, "results")
            record.setdefault(name, {})[str(seed)] = {key: round(statistics.fmean(run[key]), 6) for key in KEPT}


def result_of(name: str, runs: dict[str, dict[str, float]]) -> Result:
    before, after, sent = ([run[key] for run in runs.values()] for key in KEPT)
    return Result(name, [100 * each for each in before], [100 * each for each in after], statistics.fmean(sent))


def draw(results: list[Result], path: Path) -> None:
    figure = new_figure(7.5, 4.6)
    axes = figure.subplots()
    published = [(name, models * DSGD_BYTES / 1e9, accuracy) for name, (models, accuracy) in PUBLISHED.items()]
    ours = [(each.name, each.bytes_sent / 1e9, statistics.fmean(each.before)) for each in results]
    for label, points, color, side in (("litflock", ours, "C0", -1), ("published", published, "grey", 1)):
        face = color if points is ours else "none"
        axes.scatter([x for _, x, _ in points], [y for *_, y in points], fc=face, ec=color, label=label, zorder=3)
        for name, x, y in points:
            # all-reduce lands on top of `best`, so its label takes the other side.
            offset = 7 * (-side if name == "all-reduce" else side)
            place: dict[str, Any] = {
                "ha": "left" if offset > 0 else "right",
                "va": "center",
                "textcoords": "offset points",
            }
            axes.annotate(f"{name} {y:.1f}", (x, y), (offset, 0), color=color, fontsize=9, **place)
    axes.set(xscale="log", xlim=(0.07, 100), title="Fashion-MNIST, ring of 16, α = 0.01, 100 epochs")
    axes.set(xlabel="GB sent per node", ylabel="Mean node accuracy before final averaging (%)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left")
    save_figure(figure, path)


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark skew", __doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/skew"))
    parser.add_argument("--train", type=bool, default=True, help="With false, report the finished runs only.")
    parser.add_argument("--record", type=Path | None, help="Keeps the figures of finished runs. By default in --out.")
    config = parser.parse_args(argv)
    file = config.record or config.out / "accuracy-against-bytes.json"
    record = read_json(file, "record", version=1)["runs"] if file.exists() else {}
    for name in ALL_SETTINGS:
        add_runs(record, name, config.out, config.train)
        write_json(file, {"runs": record}, version=1)
    results = [result_of(name, record[name]) for name in ALL_SETTINGS if name in record]
    print(f"{'setting':<18}{'accuracy':>9}{'final':>8}{'GB a node':>11}{'to dsgd':>9}  seeds")
    for each in results:
        share = f"{each.bytes_sent / DSGD_BYTES:.3f}x" if each.name in SETTINGS else ""
        print(
            f"{each.name:<18}{statistics.fmean(each.before):>9.2f}{statistics.fmean(each.after):>8.2f}"
            f"{each.bytes_sent / 1e9:>11.3f}{share:>9}  " + ", ".join(f"{value:.2f}" for value in each.before)
        )
    draw([each for each in results if each.name in SETTINGS], file.with_suffix(".png"))


if __name__ == "__main__":
    main(sys.argv[1:])
