"""Personal layers and changing parameters between real sites, and between hosts."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch
from drawn_modules import Drawn
from joined_batches import BATCH, fit_shared, skewed_sites
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from own_hosts import run_hosts, sites, trainer_at
from plain_gossip import assert_close, node_states
from real_sites import run_sites, site_trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.datamodules import NodeDataModule
from litflock.strategies.gossip.net.living.wire import StreamLink

pytestmark = pytest.mark.slow
PERSONAL = {"personal": ["head", nn.BatchNorm1d]}


class Own(Drawn):
    """Each site has its own number of classes, and smooths its labels in its own way."""

    def __init__(self, me, *habits):
        super().__init__("batch norm", *habits, optimizer="adamw")
        self.secrets = []
        self.head = nn.Linear(8, 3 + me).double()
        self.register_buffer("smoothing", torch.tensor(0.0123456789 * (me + 1), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.smoothing.item())

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    def on_train_batch_end(self, *_):
        """Notes each value that must stay at home: the weights, their gradients and their optimizer's state."""
        personal = [*self.head.parameters(), *self.backbone[2].parameters()]
        moments = [each for p in personal for each in self.optimizers().state.get(p, {}).values() if each.dim()]
        statistics = self.backbone[2].running_mean, self.backbone[2].running_var, self.smoothing
        gradients = [each.grad for each in personal if each.grad is not None]
        self.secrets += [each.detach().flatten().clone() for each in (*personal, *gradients, *moments, *statistics)]


def record_messages():
    """All that this process sends from now on, before it is encrypted."""
    sent, outgoing = [], StreamLink.outgoing
    StreamLink.outgoing = lambda link: (sent.append(data) or data for data in outgoing(link))
    return sent


def count_in(sent, values):
    """Of the values that are not round numbers, as 0 and 1 are."""
    found = [np.frombuffer(sent, "<f8", (len(sent) - start) // 8, start) for start in range(8)]
    return int(np.isin(values[values != values.float()].numpy(), np.concatenate(found)).sum())


def loader(me):
    return DataLoader(skewed_sites()[me], BATCH)


def train_and_resume(me):
    sent, secrets, states = record_messages(), [], []
    # In the third run the second site's checkpoint is older, and so it is sent the first one's.
    for run, path in enumerate([None, "0/epoch=1.ckpt", f"0/epoch={2 - me}.ckpt"]):
        saver, module = ModelCheckpoint(str(run), "{epoch}", save_top_k=-1), Own(me, "finetuning")
        trainer = site_trainer(PERSONAL, max_epochs=4, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(module, loader(me), loader(me), ckpt_path=path)
        secrets += module.secrets
        states.append(dict(module.state_dict()))
    trainer.validate(module, loader(me), verbose=False)
    stored, handed = (torch.load(f"0/epoch={each}.ckpt", weights_only=True)["state_dict"] for each in (3, 2))
    sent = b"".join(sent)
    return states, stored, count_in(sent, torch.cat(secrets)), count_in(sent, handed["backbone.1.weight"].flatten())


def test_sites_keep_heads_of_their_own_shapes_and_send_no_value_of_them():
    results = run_sites(train_and_resume, 2)
    for me, ((unbroken, resumed, helped), stored, leaked, _) in enumerate(results):
        assert leaked == 0
        assert_close([resumed, dict(stored)], [unbroken] * 2, 0)
        for state in unbroken, helped:
            assert len(state["head.bias"]) == 3 + me and state["smoothing"] == Own(me).smoothing
    first, second = (states[2] for states, *_ in results)
    assert torch.equal(first["backbone.1.weight"], second["backbone.1.weight"])
    assert not torch.equal(first["backbone.2.running_mean"], second["backbone.2.running_mean"])
    # The shared weights that the first site has handed over show that a leak would be seen.
    assert results[0][3] == first["backbone.1.weight"].numel()


CASES = [(["adds a group", "freezes"], {"personal": "head"}), (["swa"], {})]


def each_case(me):
    states = []
    for habits, options in CASES:
        site_trainer(options, max_epochs=3).fit(module := Drawn("batch norm", *habits), loader(me))
        states.append(dict(module.state_dict()))
    return states


def test_sites_come_to_the_result_of_a_rehearsal():
    results = run_sites(each_case, 2)
    for case, (habits, options) in enumerate(CASES):
        module, strategy = Drawn("batch norm", *habits), {**options, "seed": 0}
        rehearsal = fit_shared(module, skewed_sites()[:2], strategy=strategy, max_epochs=3)
        assert_close([each[case] for each in results], list(map(dict, node_states(rehearsal))), 1e-9)


def join_late(me):
    def go_slowly_until_the_third_is_here(trainer, module, *_):
        if trainer.progress_bar_metrics.get("sites") == "3/3":
            steps.append(trainer.global_step)
        elif trainer.current_epoch >= 2:
            Path("../unfrozen").touch()
            time.sleep(0.5)

    while me == 0 and not Path("../unfrozen").exists():
        time.sleep(0.1)
    steps, module = [], Own(me, "adds a group")
    waiter = LambdaCallback(on_train_batch_end=go_slowly_until_the_third_is_here)
    site_trainer({**PERSONAL, "min_nodes": 2}, max_epochs=20, callbacks=[waiter]).fit(module, loader(me))
    return module.state_dict(), steps


def test_a_site_that_joins_after_the_unfreezing_trains_what_the_others_do():
    (late, steps), (early, _), _ = run_sites(join_late, 3)
    assert steps and torch.equal(late["backbone.1.weight"], early["backbone.1.weight"])
    assert len(late["head.bias"]) == 3 and not torch.equal(late["head.bias"], Own(0).head.bias)


def on_hosts(me):
    states, data = [], NodeDataModule(sites(me, [8, 8]), batch_size=4)
    for path in None, "epoch=0.ckpt":
        saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        trainer = trainer_at(me, PERSONAL, max_epochs=2, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(module := Own(me), data.train_dataloader(), ckpt_path=path)
        states.append(module.state_dict())
    others = trainer.strategy.node_state_dict(1 - me)
    unseeded = Own(me)
    unseeded.backbone[1].weight.data += me
    with pytest.raises(UsageError, match="another smoothing, which may be random or each site's own"):
        trainer_at(me, PERSONAL).fit(unseeded, data.train_dataloader())
    return states, sorted(others)


def test_hosts_keep_their_personal_layers_in_files_of_their_own():
    for me, ((unbroken, resumed), others) in enumerate(run_hosts(on_hosts)):
        assert_close(resumed, unbroken, 0)
        assert unbroken["smoothing"] == Own(me).smoothing and others == ["backbone.1.weight", "threshold"]
        assert [each.name for each in Path(f"host{me}").glob("epoch=0.ckpt.*")] == [f"epoch=0.ckpt.node{me}"]
