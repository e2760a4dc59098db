"""MobileNetV2 inference at 30% load beside ResNet-18 training, under each policy with the same arrivals."""

import argparse
import contextlib
import io
import json
from pathlib import Path
from typing import Any

import yaml

from litflock.common.atomic import write_text
from litflock.scripts import colocate

INFERENCE = {"arch": "mobilenet_v2", "batch_size": 1}
TRAINING = {"arch": "resnet18", "mode": "train", "batch_size": 8, "warmup_steps": 2}


def run(clients: list[dict[str, Any]], folder: Path, flags: list[str]) -> list[dict[str, Any]]:
    write_text(folder / "clients.yaml", yaml.safe_dump({"clients": clients}))
    colocate.main([str(folder / "clients.yaml"), "--out", str(folder), "--overwrite", *flags])
    return json.loads((folder / "comparison.json").read_text())["rows"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `litflock colocate`.")
    parser.add_argument("--out", type=Path, default=Path("runs/colocation-benchmark"), help="It is overwritten.")
    parser.add_argument("--seconds", type=float, default=60, help="About how long each policy runs.")
    parser.add_argument("--load", type=float, default=0.3)
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()

    # With pauses, because a request that finds the caches cold takes longer than one in a closed loop.
    probe = {**INFERENCE, "arrivals": "uniform", "rps": 10, "requests": 50}
    with contextlib.redirect_stdout(io.StringIO()):
        run([probe], args.out / "probe", [*flags, "--policy", "isolated"])
    service_ms = json.loads((args.out / "probe" / "client_0.json").read_text())["service"]["mean_ms"]
    rps = args.load * 1e3 / service_ms
    print(f"A request takes {service_ms:.1f} ms, so {rps:.1f} come a second.")
    rows = run(
        [TRAINING, {**INFERENCE, "rps": rps, "requests": round(rps * args.seconds) + 10, "seed": args.seed}],
        args.out,
        flags,
    )

    training, inference = (row for row in rows if row["policy"] == "priority")
    alone = json.loads((args.out / "isolated" / "client_1.json").read_text())
    print(f"Measured load when alone: {alone['load']:.0%}")
    print(f"priority: inference p95 is {inference['p95_ratio']:.2f}x that alone (target: at most 1.25x)")
    print(f"priority: training keeps {training['throughput_ratio']:.0%} of its rate (target: at least 50%)")


if __name__ == "__main__":
    main()
