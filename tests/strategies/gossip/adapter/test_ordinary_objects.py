"""What is shared and what is per node, what the user is told of it, and nodes that come and go."""

import gc
import io
import tracemalloc
import warnings

import cloudpickle
import lightning as L
import numpy as np
import torch
from module_patterns import Meter
from plain_gossip import NODES, Classifier, default_gossip, images, mlp, val_loader
from torch import nn, optim
from torchmetrics import SumMetric

from litflock.strategies import shared
from litflock.strategies.gossip.site.attributes.sharing import is_marked
from litflock.strategies.gossip.site.attributes.swapping import NodeAttributes
from litflock.strategies.gossip.site.attributes.tables import Table, tables_of


class Acting(Classifier):
    """Calls `act(module)` in each training step."""

    def __init__(self, act, **attributes):
        super().__init__(mlp)
        vars(self).update(attributes, act=act)

    def training_step(self, batch, batch_idx):
        self.act(self)
        return super().training_step(batch, batch_idx)


def fit_and_warnings(module, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = default_gossip(module, **options)
    return trainer.strategy, [str(each.message) for each in caught if "shared()" in str(each.message)]


def record_node(module):
    module.recorder.add(module.trainer.strategy.current_node)


def test_a_recorder_is_per_node_until_it_is_marked():
    recorder = Meter()
    strategy, told = fit_and_warnings(Acting(record_node, recorder=recorder, constant=Meter()), val=val_loader())
    assert told == []
    assert [each.values for each in strategy.map_nodes(lambda m: m.recorder)] == [[n] * 6 for n in range(NODES)]
    assert recorder.values == [0] * 6

    recorder = shared(Meter())
    assert fit_and_warnings(Acting(record_node, recorder=recorder))[1] == []
    assert sorted(recorder.values) == sorted([*range(NODES)] * 6)


def test_marked_containers_files_data_sets_and_tokenizers_are_shared():
    class WordTokenizer:
        calls = 0

    def act(module):
        module.seen.append(1)
        module.by_name["counts"][0] += 1
        module.file.write("x")
        module.tokenizer.calls += 1
        module.data.reads = getattr(module.data, "reads", 0) + 1

    seen, counts, file, tokenizer, data = shared([]), shared(np.zeros(1)), io.StringIO(), WordTokenizer(), images(1, 0)
    module = Acting(act, seen=seen, by_name={"counts": counts}, file=file, tokenizer=tokenizer, data=data)
    assert fit_and_warnings(module)[1] == []
    assert {len(seen), counts[0], len(file.getvalue()), tokenizer.calls, data.reads} == {6 * NODES}


def test_a_mark_reaches_a_spawned_worker():
    module = Acting(None, seen=shared([]), own=[])
    trainer = L.Trainer(strategy="gossip_spawn", devices=2, accelerator="cpu", logger=False)
    trainer.strategy.connect(module)
    _, arrived = cloudpickle.loads(cloudpickle.dumps((trainer.strategy.launcher, module)))
    assert arrived.seen is not module.seen and is_marked(arrived.seen) and not is_marked(arrived.own)


def test_what_cannot_be_copied_is_named_if_a_step_changes_it():
    def counter():
        count = 0

        def advance():
            nonlocal count
            count += 1

        return advance

    def act(module):
        next(module.schedule)
        module.advance()
        module.helper.outputs.append(1)

    class Careless:
        outputs, sizes = [], [1, 2]

    schedule = (step / 2 for step in range(99))
    module = Acting(act, helper=Careless(), schedule=schedule, advance=counter(), idle=(x for x in ()))
    _, told = fit_and_warnings(module)
    assert sorted(each.split()[0] for each in told) == ["`Careless.outputs`", "`advance.count`", "`schedule`"]
    assert all("all nodes of a process share it" in each for each in told)


def test_what_a_module_finds_on_its_class_is_per_node_until_it_is_marked():
    def act(module):
        for values in (module.outputs, module.meter.values, module.seen):
            values.append(module.trainer.strategy.current_node)

    class Base(Acting):
        outputs, meter = [], Meter()

    class Terse(Base):
        seen = shared([])

    strategy, told = fit_and_warnings(Terse(act))
    assert told == []
    assert strategy.map_nodes(lambda m: (m.outputs, m.meter.values)) == [([n] * 6, [n] * 6) for n in range(NODES)]
    assert sorted(Terse.seen) == sorted([*range(NODES)] * 6)


def test_a_large_array_that_first_changes_late_is_per_node():
    def act(module):
        if module.global_step >= 1:
            module.large[module.trainer.current_epoch] += 1

    strategy, told = fit_and_warnings(Acting(act, large=np.zeros(200_000)), val=val_loader())
    assert told == []
    assert strategy.map_nodes(lambda module: module.large[:2].tolist()) == [[2, 3]] * NODES


def test_a_thousand_nodes_hold_what_they_do_not_change_once():
    constants = {
        "table": np.ones(1_000_000),
        "embedding": torch.ones(100_000),
        "vocabulary": {str(word): word for word in range(5000)},
    }
    module = nn.Linear(1, 1)
    vars(module).update(constants, meter=Meter())
    tracemalloc.start()
    attributes = NodeAttributes(tables_of(module, "", set(map(id, module.parameters()))), 1000)
    take_turns(attributes, lambda slot: module.meter.add(slot), 1000)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 12e6
    attributes.show(999)
    assert module.meter.values == [999] and all(getattr(module, name) is each for name, each in constants.items())


def take_turns(attributes, act, count):
    attributes.spread_changes()
    results = [attributes.show(slot) or act(slot) for slot in range(count)]
    attributes.show(0)
    attributes.mark_unchanged()
    return results


def test_nodes_that_leave_and_return_keep_their_own_and_follow_the_rest():
    module = nn.Linear(1, 1)
    module.meter, module.temperature, module.metric = Meter(), 1, SumMetric()
    (group,) = optim.SGD(module.parameters(), 8.0).param_groups
    stored = set(map(id, module.parameters()))
    tables = [*tables_of(module, "", stored), Table(live=group, name="optimizer", shared={"params"}, is_schedule=True)]
    attributes = NodeAttributes(tables, 3)

    def train(slot):
        group["lr"] /= 2
        if slot != 1:
            module.meter.add(slot + 10)
            module.metric.update(1.0)

    take_turns(attributes, train, 3)
    assert [attributes.has_own(slot) for slot in range(3)] == [True, False, True]
    first, nothing, last = map(attributes.export, range(3))
    assert nothing is None
    for slot in range(3):
        attributes.adopt(slot, None)
    module.temperature = 5
    take_turns(attributes, lambda _: group.update(lr=group["lr"] / 2), 3)
    attributes.reset_exported([module.metric])
    for slot, node in enumerate([last, first, None]):
        attributes.adopt(slot, node)

    def read(_):
        return module.meter.values, module.temperature, group["lr"], module.metric.update_count

    assert take_turns(attributes, read, 3) == [([12], 5, 2, 0), ([10], 5, 2, 0), ([], 5, 2, 0)]

    kept = attributes.export(1)
    take_turns(attributes, lambda _: group.update(lr=1), 3)
    attributes.resize(0)
    module.temperature = 6
    attributes.resize(2)
    attributes.adopt(1, kept)
    assert take_turns(attributes, read, 2) == [([], 6, 1, 0), ([10], 6, 1, 0)]


def test_what_a_callback_sets_at_every_step_is_let_go_of():
    class Setter(L.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            pl_module.recorder = Meter()

        def on_train_end(self, trainer, pl_module):
            gc.collect()
            self.alive = sum(type(each) is Meter for each in gc.get_objects())

    gc.collect()
    before, setter = sum(type(each) is Meter for each in gc.get_objects()), Setter()
    strategy, _ = fit_and_warnings(Acting(record_node), callbacks=[setter])
    assert strategy.map_nodes(lambda module: module.recorder.values) == [[node] for node in range(NODES)]
    assert setter.alive - before == 1
