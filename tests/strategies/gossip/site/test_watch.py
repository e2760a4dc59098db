"""The one detector of changes, and nodes that write to large values at any step."""

import copy
import io
import random
import tracemalloc
import weakref
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from litflock.strategies.gossip.site.attributes import arrays
from litflock.strategies.gossip.site.attributes.swapping import NodeAttributes
from litflock.strategies.gossip.site.attributes.tables import tables_of
from litflock.strategies.gossip.site.attributes.watch import Watch

LARGE, NODES = 300_000, 3


def loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def with_view(array, view):
    return {"whole": array, "view": view(array)}


def add(array, amount, index=777):
    array[index] += amount


#: How to make the value, how to add to it, and how to read the sum.
VALUES = {
    "numpy": (lambda: np.zeros(LARGE), add, lambda v: v[777]),
    "a passing numpy view": (lambda: np.zeros(LARGE), lambda v, n: add(v[700:], n, 77), lambda v: v[777]),
    "tensor": (lambda: torch.zeros(LARGE), add, lambda v: v[777]),
    ".data": (lambda: torch.zeros(LARGE), lambda v, n: add(v.data, n), lambda v: v[777]),
    ".data assigned": (lambda: torch.zeros(LARGE), lambda v, n: setattr(v, "data", v + n), lambda v: v[777]),
    ".numpy()": (lambda: torch.zeros(LARGE), lambda v, n: add(v.numpy(), n), lambda v: v[777]),
    "loaded tensor": (lambda: loaded(torch.zeros(LARGE)), add, lambda v: v[777]),
    "tensor from numpy": (lambda: torch.from_numpy(np.zeros(LARGE)), add, lambda v: v[777]),
    **{
        name: (lambda make=make, view=view: with_view(make(LARGE), view), lambda v, n: add(v["view"], n, 7), read)
        for read in [lambda v: v["whole"][777]]
        for name, make, view in [
            ("a kept numpy view", np.zeros, lambda a: a[770:780]),
            ("a kept tensor view", torch.zeros, lambda a: a[770:780]),
            ("numpy's view of a tensor", torch.zeros, lambda a: a.numpy()[770:]),
            ("torch's view of an array", np.zeros, lambda a: torch.from_numpy(a)[770:]),
        ]
    },
    "long list": (lambda: [0] * 5000, add, lambda v: v[777]),
    "nested": (
        lambda: {key: [SimpleNamespace(sums=np.zeros(2))] for key in range(800)},
        lambda v, n: add(v[777][0].sums, n, 1),
        lambda v: v[777][0].sums[1],
    ),
    "a row that is kept too": (
        lambda: with_view([[0] for _ in range(3000)], lambda rows: rows[777]),
        lambda v, n: add(v["view"], n, 0),
        lambda v: v["whole"][777][0],
    ),
}


def module_and_attributes(value, count=NODES):
    module = nn.Identity()
    module.value = value
    return module, NodeAttributes(tables_of(module, ""), count)


def take_turns(attributes, act, count=NODES):
    attributes.spread_changes()
    results = [attributes.show(slot) or act(slot) for slot in range(count)]
    attributes.show(0)
    attributes.mark_unchanged()
    return results


@pytest.mark.parametrize("first_writer", [0, 2])
@pytest.mark.parametrize("name", VALUES)
def test_each_node_holds_its_own_writes_whenever_they_begin(name, first_writer):
    make, write, read = VALUES[name]
    module, attributes = module_and_attributes(make())
    for _ in range(10):
        take_turns(attributes, lambda _: read(module.value))
    take_turns(attributes, lambda slot: slot == first_writer and write(module.value, 100))
    take_turns(attributes, lambda slot: write(module.value, slot + 1))
    expected = [slot + 1 + 100 * (slot == first_writer) for slot in range(NODES)]
    assert take_turns(attributes, lambda _: float(read(module.value))) == expected
    attributes.update_average()
    attributes.show(NODES)
    assert float(read(module.value)) == expected[0]


@pytest.mark.parametrize("is_per_node", [False, True])
@pytest.mark.parametrize("name", VALUES)
def test_a_write_between_turns_reaches_every_node(name, is_per_node):
    make, write, read = VALUES[name]
    module, attributes = module_and_attributes(make())
    take_turns(attributes, lambda _: is_per_node and write(module.value, 1))
    write(module.value, 5)
    assert take_turns(attributes, lambda _: float(read(module.value))) == [5 + is_per_node] * NODES


def test_reading_a_nodes_tensor_through_numpy_between_turns_spreads_nothing():
    module, attributes = module_and_attributes(torch.zeros(LARGE))
    take_turns(attributes, lambda slot: add(module.value, slot))
    assert module.value.numpy().sum() == 0
    assert take_turns(attributes, lambda _: module.value.sum().item()) == [0, 1, 2]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("make", [torch.ones, lambda n: loaded(torch.ones(n)), lambda n: read_only(np.ones(n))])
def test_a_table_that_is_only_read_is_neither_copied_nor_compared(make, monkeypatch):
    module, attributes = module_and_attributes(table := make(LARGE))
    for name in "same_bits", "_bits_of_array":
        monkeypatch.delattr(arrays, name)
    for _ in range(9):
        assert take_turns(attributes, lambda _: module.value is table and module.value[5:9].sum() == 4) == [True] * 3


def test_a_long_list_of_small_tensors_is_not_compared_either(monkeypatch):
    module, attributes = module_and_attributes([torch.ones(600) for _ in range(500)])
    monkeypatch.delattr(torch, "equal")
    assert take_turns(attributes, lambda _: module.value[5].sum() == 600) == [True] * NODES


def test_a_value_that_is_slow_to_compare_is_named():
    with pytest.warns(UserWarning, match="`value` is large"):
        module_and_attributes(np.zeros(5_000_000))


def state():
    inner = SimpleNamespace(array=np.zeros(3), tensor=torch.zeros(2, 2), seen={1}, generator=random.Random(0))
    return {
        "rows": [[0.0], deque([1], 2)],
        "order": OrderedDict(a=1, b=2),
        "inner": (inner,),
        "growing": torch.zeros(1),
    }


WRITES = [
    lambda s: s["rows"][0].append(1),
    lambda s: s["rows"][0].__setitem__(0, -s["rows"][0][0]),
    lambda s: s["rows"][1].append(s["rows"][1][-1] + 1),
    lambda s: s["order"].move_to_end(next(iter(s["order"]))),
    lambda s: s["inner"][0].array.__iadd__(1),
    lambda s: s["inner"][0].tensor.data.add_(1),
    lambda s: s["inner"][0].tensor.numpy().__iadd__(1),
    lambda s: s["inner"][0].tensor.unsqueeze_(0),
    lambda s: s["growing"].resize_(len(s["growing"]) + 1).fill_(0),
    lambda s: s["inner"][0].seen.add(len(s["inner"][0].seen) + 1),
    lambda s: s["inner"][0].generator.random(),
    lambda s: s["inner"].__getitem__(0).__setattr__("array", np.ones(3)),
    lambda s: s.update(rows=copy.deepcopy(s["rows"])),
]
READS = [
    repr,
    copy.deepcopy,
    lambda s: s["inner"][0].tensor.numpy().sum(),
    lambda s: s["inner"][0].tensor @ torch.eye(2),
]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from(WRITES + READS), max_size=12))
def test_every_write_is_seen_and_no_read(actions):
    watch = Watch(value := state(), lambda _: False)
    for action in actions:
        action(value)
        assert bool(watch.changed()) == (action in WRITES)
        watch.accept()


def test_what_has_left_its_container_is_let_go_of():
    watch = Watch(value := [torch.zeros(LARGE)], lambda _: False)
    first = weakref.ref(value[0])
    for _ in range(3):
        value[0] = torch.zeros(LARGE)
        watch.accept()
    assert first() is None


def test_a_copy_of_two_small_slices_does_not_take_their_table_along():
    table = np.zeros(LARGE)
    tracemalloc.start()
    copies = arrays.copies_of([table[:4], table[-4:]])
    used = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert used < table.nbytes / 10 and not any(np.shares_memory(each, table) for each in copies)
