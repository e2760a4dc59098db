"""A buffer that sites set differently before training, such as a loss's `pos_weight`, stays each site's own."""

from collections.abc import Iterable, Mapping

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.nn.modules.loss import _Loss

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.loaders.by_process import differs_by_process
from litflock.strategies.gossip.site.entries import Entry
from litflock.strategies.gossip.site.nodes import Nodes

_OF_A_LOSS = ("pos_weight", "class_weight", "class_weights")


def keep_own_buffers(nodes: Nodes) -> None:
    """Every process calls it before all take the first one's model. They learn only whether the values differ."""
    tensors, channel, layout = nodes.tensors, nodes.channel, nodes.tensors.layout
    tensors.synchronize()
    entries = (layout.entries[name] for name in layout.buffers if name not in layout.personal)
    buffers = {entry.name: tensors.stacks[entry.name][0] for entry in entries if not _follows_the_weights(entry)}
    if not (buffers and (names := _differing(buffers, nodes))):
        return
    weights = [tensors.stacks[name][0] for name in (*layout.exchanged, *layout.frozen)]
    if differs_by_process(weights, channel):
        # The processes were seeded differently, so a buffer may be random, and a part of the one model.
        unclear = [name for name in names if not _is_of_a_loss(layout.entries[name])]
        if unclear and not nodes.personal.is_one_machine:
            raise UsageError(
                f"The sites start with other weights and another {unclear[0]}, which may be random or each site's own. "
                "Call seed_everything alike everywhere before you build the module, or name the buffer in `personal`."
            )
        names = [name for name in names if name not in unclear]
    if names:
        rank_zero_info(f"The sites have set {', '.join(names)} differently, so each keeps its own.")
        nodes.change_layout(layout.exchanged.values(), more_personal=names)


def _differing(buffers: Mapping[str, Tensor], nodes: Nodes) -> list[str]:
    """By halves, since most often none or one of very many does."""
    if not differs_by_process(list(buffers.values()), nodes.channel):
        return []
    names = list(buffers)
    halves: Iterable[list[str]] = names[: len(names) // 2], names[len(names) // 2 :]
    if len(names) == 1:
        return names
    return [name for half in halves for name in _differing({name: buffers[name] for name in half}, nodes)]


def _follows_the_weights(entry: Entry) -> bool:
    """Running statistics, and the vectors of a spectral norm."""
    return any(hasattr(entry.owner, each) for each in ("running_mean", "n_power_iterations", "weight_orig"))


def _is_of_a_loss(entry: Entry) -> bool:
    return isinstance(entry.owner, _Loss) or entry.key in _OF_A_LOSS
