"""Whether all processes hold the same secret, such as a record, found out without showing it.

A plain digest would let a peer try out guesses at leisure. So each process hides its digest behind a key of its own,
and then behind the first process's. Two keys commute under X25519, so equal secrets end equal, and a peer learns no
more than that (Meadows, 1986).
"""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from litflock.strategies.gossip.net.channel import Channel


def all_hold(digest: bytes, channel: Channel) -> bool:
    """Whether every process has given the same 32 bytes. Every process must call it."""
    key = X25519PrivateKey.generate()

    def hidden(point: bytes) -> bytes:
        return key.exchange(X25519PublicKey.from_public_bytes(point))

    once = dict(channel.all_gather("setup", (channel.rank, hidden(digest))))
    first = min(once)
    others = once.keys() - {first} if channel.rank == first else [first]
    twice = dict(channel.all_gather("setup", (channel.rank, {rank: hidden(once[rank]) for rank in others})))
    # A process that was lost meanwhile has no say.
    return all(twice[rank][first] == point for rank, point in twice.get(first, {}).items() if rank in twice)
