"""Sites of a roster on loopback, each a process with a folder, a key and a copy of the roster of its own."""

import os
import shutil
import sys
from pathlib import Path

import cloudpickle
import lightning as L
from plain_gossip import QUIET
from ranks import TORCHRUN, free_port, run_ranks

from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.net.roster.cards import write_site

#: In the order of their nodes.
NAMES = ("arendal", "bergen", "oslo", "stavanger", "tromso")


def make_sites(count, listeners=1, root="."):
    """The folders ROOT/NAME, with site.key and roster/. The last `listeners` sites have an address."""
    folders = [Path(root).absolute() / name for name in NAMES[:count]]
    for index, folder in enumerate(folders):
        key, card = write_site(folder.name, f"127.0.0.1:{free_port()}" if index >= count - listeners else None, folder)
        key.rename(folder / "site.key")
        for other in folders:
            (other / "roster").mkdir(parents=True, exist_ok=True)
            shutil.copy(card, other / "roster")
    return folders


def site_trainer(strategy=None, **options):
    """In a site's folder. It waits for all sites, so that a test's result does not depend on who starts first."""
    defaults = {"roster": "roster", "key": "site.key", "min_nodes": len(os.listdir("roster")), "seed": 0}  # noqa: PTH208
    strategy = GossipStrategy(**{**defaults, "timeout": 120, **(strategy or {})})
    return L.Trainer(strategy=strategy, **{**QUIET, "accelerator": "cpu", "devices": 1, "max_epochs": 1, **options})


def run_sites(work, count, *args, listeners=1):
    """`work(me, *args)` at each site, where `me` is its node. The folders under the working one are made if need be."""
    cloudpickle.register_pickle_by_value(sys.modules[work.__module__])
    if not Path(NAMES[0]).exists():
        make_sites(count, listeners)
    return run_ranks(_as_site, count, work, Path.cwd(), args)


def _as_site(work, root, args):
    me = int(os.environ["RANK"])
    for name in TORCHRUN:
        os.environ.pop(name, None)
    os.chdir(root / NAMES[me])
    return work(me, *args)
