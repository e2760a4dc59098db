"""The tutorial on one machine: three clinics, each a process with a folder of its own under three_sites/."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from litflock.scripts.cli import main as litflock
from litflock.scripts.examples import clinic


def main() -> None:
    folders = [Path("three_sites", name) for name in clinic.DIAGNOSES]
    if Path("three_sites").exists():
        raise SystemExit("The folder three_sites exists already. Move it away first.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for folder in folders:
        litflock(["keygen", folder.name, "--out", str(folder), *["--address", address] * (folder.name == "oslo")])
    for folder in folders:
        (folder / "roster").mkdir()
        for other in folders:
            shutil.copy(other / f"{other.name}.card", folder / "roster")
    with ExitStack() as stack:
        sites, env = [], {**os.environ, "no_grpc_proxy": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        for folder in folders:
            log = stack.enter_context((folder / "log.txt").open("w"))
            command = [sys.executable, "-m", clinic.__name__, folder.name]
            sites.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
            stack.callback(sites[-1].kill)
        print("The three clinics are training. Each writes a log.txt in its folder.", flush=True)
        for folder, site in zip(folders, sites, strict=True):
            if site.wait():
                raise SystemExit(f"{folder.name} has failed. See {folder / 'log.txt'}.")
            print((folder / "log.txt").read_text().splitlines()[-1])


if __name__ == "__main__":
    main()
