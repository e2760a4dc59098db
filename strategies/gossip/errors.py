"""The ways in which a gossip run ends early. Each is a kind of the error that callers already catch."""

from litflock.common.errors import UsageError


class DivergedError(UsageError):
    """A node's numbers are no longer finite. No checkpoint holds them."""


class UnsupportedError(UsageError):
    """The module, optimizer, loader or callback does something that gossip cannot do correctly."""


class CheckpointMismatchError(UsageError):
    """The checkpoint belongs to a run with other nodes, another graph or another rule."""


class PeerError(RuntimeError):
    """Another process of the job died, stalled or failed. The message names it."""


class JobMismatchError(UsageError):
    """A host tried to join a running job with another model or other settings."""


class LeftBehindError(PeerError):
    """The others have gone on without this process, through no fault of its own. It may join them again."""
