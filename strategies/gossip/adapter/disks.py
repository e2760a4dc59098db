"""Whether the hosts see the same files, found out without naming a path."""

import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from litflock.common.checkpoints import is_remote
from litflock.strategies.gossip.net.channel import Channel


def share_a_folder(folder: str, channel: Channel) -> bool:
    """The first process leaves a file in its folder, and all look for it in theirs. Every process must call it."""
    place = next(each for each in (Path(folder).absolute(), *Path(folder).absolute().parents) if each.is_dir())
    name = f".litflock-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with suppress(OSError):
            if channel.is_first and not is_remote(folder):
                (place / name).touch()
                stack.callback((place / name).unlink, missing_ok=True)
        name = channel.broadcast("setup", name)
        return all(channel.all_gather("setup", is_remote(folder) or (place / name).exists()))
