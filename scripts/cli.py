"""The `litflock` command. A subcommand is imported only when it runs, so that `--help` needs no torch."""

import importlib
import io
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from litflock import __version__
from litflock.common.atomic import needing_room
from litflock.common.errors import UsageError
from litflock.config.secrets import remember_secrets, shown
from litflock.launching.processes import RankError
from litflock.launching.signals import ended_by_signals
from litflock.scripts.subcommands import choose

COMMANDS = {
    "train": "Train a network on one device, with DDP, by gossip or in bursts",
    "partition": "Split a data set among nodes, draw the split and save it",
    "sweep": "Train over a grid of settings and compare the runs",
    "latency": "Measure a model's latency under real request arrivals",
    "colocate": "Share one device between training and inference clients",
    "power": "Profile, replay, split and restore GPU power limits",
    "plan": "Plan a device count per layer for burst-parallel training",
    "pool": "Run queued training jobs on warm workers",
    "report": "Show or compare runs on one HTML page",
    "keygen": "Make a site's key and card, for training across organisations",
    "ping": "Show which sites of a roster answer, and how fast",
    "store": "Be the place where a gossip job's hosts meet, if they do not know each other's addresses",
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every pipe takes α or ±.
        sys.stdout.reconfigure(errors="backslashreplace")
    if words[:1] == ["--version"]:
        print(f"litflock {__version__}")
        return
    # Last, so that users' classes import by path while their folders shadow nothing.
    sys.path.append(str(Path.cwd()))
    remember_secrets(words)
    sys.excepthook = _print_traceback
    try:
        command, flags = choose("litflock", COMMANDS, words)
        if command:
            with ended_by_signals(), needing_room():
                importlib.import_module(f"litflock.scripts.{command}").main(flags)
    except UsageError as error:
        # From a loader's worker, the message comes at the end of that worker's traceback.
        print(f"litflock: {shown(error).rpartition('UsageError: ')[2].strip()}", file=sys.stderr)
        raise SystemExit(2) from None
    except RankError as error:
        print(f"litflock: {shown(error)}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _print_traceback(_: object, error: BaseException, __: object) -> None:
    print(shown("".join(traceback.format_exception(error))), end="", file=sys.stderr)
