"""`make demo`: 16 gossip nodes learn skewed Fashion-MNIST for a few epochs. Further flags go to `litflock train`."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from litflock.common.atomic import atomic_path
from litflock.common.errors import UsageError
from litflock.common.offline import is_offline
from litflock.runs.flags import given_settings
from litflock.scripts import cli
from litflock.scripts.recipes import TRAINING

MAIN_JOB = "--arch lenet5 --strategy gossip --nodes 16 --graph ring --alpha 0.1 --epochs 3 --seed 0"
GENERATED = "synthetic:train_size=60000,val_size=10000"
DEBIAN_PACKAGE = "dataset-fashion-mnist"
APT_SECONDS = 300


def main(flags: Sequence[str]) -> None:
    is_real = find_fashion_mnist()
    if not is_real:
        print("Fashion-MNIST is not to be had here, so the demo runs on GENERATED data.", file=sys.stderr)
    dataset, out = ("fmnist", "runs/demo") if is_real else (GENERATED, "runs/demo-on-generated-data")
    job = ["--dataset", dataset, *MAIN_JOB.split(), "--out", out, "--overwrite", *flags]
    print(f"litflock train {' '.join(job)}", flush=True)
    cli.main(["train", *job])
    out = given_settings(job, TRAINING)["out"]
    cli.main(["report", out, "--out", out])
    if not is_real:
        print("These figures are for GENERATED data, and say nothing about Fashion-MNIST.")


def find_fashion_mnist() -> bool:
    """Look in the data folder and for the system's copy, then download it, then take Debian's package."""
    from litflock.datamodules import FashionMNISTDataModule

    data = FashionMNISTDataModule()
    try:
        data.prepare_data()
    except UsageError as error:
        print(error, file=sys.stderr)
        return not is_offline() and unpack_debian_package(data.data_dir)
    return True


def unpack_debian_package(data_dir: Path) -> bool:
    """Copy the package's files into `data_dir`. This installs nothing, and so needs no root."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        return False
    print(f"Trying Debian's package {DEBIAN_PACKAGE}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "lists" / "partial").mkdir(parents=True)
        # A fresh machine has no package lists, and only root may fetch the system's.
        own_lists = ["apt-get", "-o", f"Dir::State::Lists={scratch / 'lists'}", "-o", f"Dir::Cache={scratch}"]
        if not _succeeds(["apt-get", "download", DEBIAN_PACKAGE], scratch):
            _succeeds([*own_lists, "update"], scratch)
            _succeeds([*own_lists, "download", DEBIAN_PACKAGE], scratch)
        for package in scratch.glob("*.deb"):
            _succeeds(["dpkg-deb", "--extract", str(package), "files"], scratch)
        files = list(scratch.glob("files/**/*-ubyte.gz"))
        for file in files:
            with atomic_path(data_dir / file.name) as target:
                shutil.copyfile(file, target)
    return len(files) == 4


def _succeeds(command: list[str], folder: Path) -> bool:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, timeout=APT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0


if __name__ == "__main__":
    main(sys.argv[1:])
