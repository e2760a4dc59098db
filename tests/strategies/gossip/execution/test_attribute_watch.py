import pytest
from torch import nn

from litflock.strategies.gossip.execution.settings import AttributeWatch


class Scaled(nn.Module):
    factor = 2

    def __init__(self):
        super().__init__()
        self.options = {"shift": [0]}


def network():
    return nn.Sequential(nn.Dropout(0.5), nn.Sequential(nn.LayerNorm(3)), Scaled())


CHANGES = {
    "a number": lambda net, _: setattr(net[0], "p", 0.25),
    "the mode": lambda net, _: net[1][0].eval(),
    "the root's mode": lambda net, _: setattr(net, "training", False),
    "a new attribute": lambda net, _: setattr(net[0], "note", [1]),
    "a deleted attribute": lambda net, _: delattr(net[0], "inplace"),
    "a forward": lambda net, _: setattr(net[0], "forward", abs),
    "a class": lambda net, _: setattr(net[0], "__class__", nn.AlphaDropout),
    "a hook": lambda net, _: net[1][0].register_forward_hook(lambda *_: None),
    "another layer": lambda net, _: net[1].__setitem__(0, nn.LayerNorm(3)),
    "one more layer": lambda net, _: net[1].append(nn.ReLU()),
    "a list in place": lambda net, _: net[2].options["shift"].append(1),
    "a class attribute": lambda _, patch: patch.setattr(Scaled, "factor", 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_sees_a_change(change, monkeypatch):
    watch = AttributeWatch(net := network())
    assert not watch.differ_in(net)
    CHANGES[change](net, monkeypatch)
    assert watch.differ_in(net)


def test_a_nodes_own_copy_of_a_value_is_no_change():
    watch = AttributeWatch(net := network())
    net[0].p, net[2].options = float("0.5"), {"shift": [0]}
    assert not watch.differ_in(net)
