"""The time from a command to its first training step: `litflock train` against `litflock pool submit`.

python -m litflock.scripts.benchmarks.pool
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from litflock.lit_models import LitLeNet

LITFLOCK = (sys.executable, "-m", "litflock")


class FirstStep(LitLeNet):
    """Writes the time of the first step to `path`. A callback would not do: `submit` imports one to check it."""

    def __init__(self, path: str, **options: Any) -> None:
        super().__init__(**options)
        self.path = Path(path)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self.trainer.is_global_zero and not self.path.exists():
            self.path.write_text(str(time.time()))


def seconds_to_first_step(command: list[str], folder: Path, devices: int) -> float:
    stamp = folder.with_suffix(".time")
    job = ["--dataset", "synthetic:train_size=64,val_size=16", "--batch_size", "8", "--epochs", "1"]
    job += [
        "--strategy",
        "ddp",
        "--devices",
        str(devices),
        "--out",
        str(folder),
        "--arch",
        f"{__spec__.name}.FirstStep:path={stamp}",
    ]
    start = time.time()
    subprocess.run([*LITFLOCK, *command, *job], check=True, stdout=subprocess.DEVNULL)
    return float(stamp.read_text()) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, pool = Path(scratch), f"{scratch}/pool"
        serve = [*LITFLOCK, "pool", "serve", pool, "--devices", str(flags.devices)]
        with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout is not None
                server.stdout.readline()  # It has finished importing.
                cold, warm = [], []
                for index in range(flags.rounds):
                    cold.append(seconds_to_first_step(["train"], root / f"cold{index}", flags.devices))
                    submit = ["pool", "submit", pool, "--wait"]
                    warm.append(seconds_to_first_step(submit, root / f"warm{index}", flags.devices))
            finally:
                server.terminate()
    for name, times in (("litflock train", cold), ("litflock pool submit", warm)):
        print(f"{name}: first step after {', '.join(f'{seconds:.2f}' for seconds in times)} s")
    print(f"The pool starts {statistics.median(cold) / statistics.median(warm):.1f}x sooner")


if __name__ == "__main__":
    main()
