"""Which list of who is present the options ask for."""

from functools import cache, partial

from lightning.pytorch import Trainer

from litflock.strategies.gossip.adapter.internals import total_steps
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.presence import Presence, Sample
from litflock.strategies.gossip.options import Options
from litflock.strategies.gossip.site.streams import Position, node_seed

_ALL_NODES = -1


def presence_for(options: Options, trainer: Trainer, channel: Channel, position: Position) -> Presence:
    if options.presence.faults:
        from litflock.strategies.gossip.simulation.faults import ScheduledPresence

        return ScheduledPresence(channel, options.presence.faults, cache(partial(total_steps, trainer)))
    size = max(1, round(options.presence.participation * len(channel.ranks)))
    if size == len(channel.ranks):
        return Presence(channel)
    # A resume may still change the seed.
    return Sample(
        channel,
        size,
        options.exchange.local_steps,
        lambda index: node_seed(position.seed, _ALL_NODES, "participants", index),
    )
