"""Layers that stay at their site, against one plain module that has a copy of them for each."""

import copy

import lightning as L
import pytest
import torch
from drawn_modules import Drawn
from joined_batches import BATCH, SITES, fit_plain, fit_shared, skewed_sites
from lightning.pytorch.callbacks import ModelCheckpoint
from plain_gossip import Shards, assert_close, node_states
from ranks import run_ranks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.personal import Personal


class BySite(nn.Module):
    """Each site's rows of the joined batch go through that site's copy, which follows that site's own loss."""

    def __init__(self, layer):
        super().__init__()
        self.copies = nn.ModuleList(copy.deepcopy(layer) for _ in range(SITES))
        for parameter in self.parameters():
            parameter.register_hook(lambda gradient: SITES * gradient)

    def forward(self, x):
        return torch.cat([layer(rows) for layer, rows in zip(self.copies, x.chunk(SITES), strict=True)])


def plain_states(module, names, **options):
    for name in names:
        module.set_submodule(name, BySite(module.get_submodule(name)))
    state = fit_plain(module, **options).lightning_module.state_dict()
    return [
        {
            key.replace(f"copies.{site}.", ""): each
            for key, each in state.items()
            if f"copies.{site}." in key or "copies" not in key
        }
        for site in range(SITES)
    ]


CASES = {
    "a head": ([], ["head"], ["head"]),
    "a head behind pooled BatchNorm": (["batch norm"], "he*", ["head"]),
    "a stem before pooled BatchNorm": (["batch norm"], ["backbone.1"], ["backbone.1"]),
    "BatchNorm": (["batch norm"], [nn.BatchNorm1d], ["backbone.2"]),
    "BatchNorm and a hook": (["batch norm", "edits the batch", "unfreezes"], [nn.BatchNorm1d], ["backbone.2"]),
}


def check_case(case, devices=1):
    habits, personal, names = CASES[case]
    options = {"accumulate_grad_batches": 2}
    plain = Drawn(*habits, optimizer="adamw")
    flags = [each.requires_grad for each in plain.parameters()]
    expected = plain_states(plain.requires_grad_(True), names, callbacks=[Restore(flags)], **options)
    ours = fit_shared(Drawn(*habits, optimizer="adamw"), strategy={"personal": personal}, devices=devices, **options)
    assert_close(list(map(dict, node_states(ours))), expected, 1e-9)


class Restore(L.Callback):
    """A hook can be put only on a parameter that is not frozen."""

    def __init__(self, flags):
        self.is_frozen = not all(flags)

    def setup(self, trainer, pl_module, stage):
        pl_module.backbone.requires_grad_(not self.is_frozen)


@pytest.mark.parametrize("case", CASES)
def test_personal_layers_follow_their_own_sites_gradient(case):
    check_case(case)


def check_two_cases(devices):
    check_case("a head behind pooled BatchNorm", devices)
    check_case("BatchNorm", devices)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, SITES])
def test_the_processes_make_no_difference(devices):
    run_ranks(check_two_cases, devices, devices)


def test_clipping_leaves_the_shared_layers_one_model():
    class ClippedByPart(Drawn):
        def on_before_optimizer_step(self, optimizer):
            for part in self.backbone, *self.head.copies:
                nn.utils.clip_grad_norm_(part.parameters(), 0.1)

    ours = fit_shared(Drawn(), strategy={"personal": ["head"]}, gradient_clip_val=0.1)
    assert_close(list(map(dict, node_states(ours))), plain_states(ClippedByPart(), ["head"]), 1e-9)


class ByHand(Drawn):
    def configure_optimizers(self):
        return torch.optim.SGD(self.backbone.parameters(), 0.1)

    def on_train_batch_end(self, *_):
        if not hasattr(self, "own"):
            self.own = torch.optim.SGD(self.head.parameters(), 0.1)
        self.own.step()
        self.own.zero_grad()


def test_a_head_with_an_optimizer_of_its_own_trains_if_it_is_personal_and_is_refused_if_not():
    ours = fit_shared(ByHand(), strategy={"personal": ["head"]})
    assert_close(list(map(dict, node_states(ours))), plain_states(ByHand(), ["head"]), 1e-9)
    for fuse in "auto", False:
        with pytest.raises(UsageError, match=r"personal=\['head'\]"):
            fit_shared(ByHand(), strategy={"fuse": fuse})


RULES = [
    {},
    {"algorithm": "dsgd", "graph": "ring", "mix_buffers": True},
    {"algorithm": "auto:hops=1", "graph": "ring"},
    {"algorithm": "fedavg", "participation": 0.5, "local_steps": 2},
    {"algorithm": "dsgd", "graph": "ring", "faults": "nodes=1,start=2,end=4"},
]


@pytest.mark.parametrize("rule", RULES[:3])
def test_a_personal_head_trains_alone_until_the_backbone_is_unfrozen(rule):
    strategy = {"personal": "head", **rule}
    probed, tuned = (node_states(fit_shared(Drawn("finetuning"), strategy=strategy, max_epochs=n)) for n in (1, 2))
    assert_close(list(map(dict, probed)), plain_states(Drawn("finetuning"), ["head"], max_epochs=1), 1e-9)
    assert not torch.equal(probed[0]["backbone.1.weight"], tuned[0]["backbone.1.weight"])
    if not rule:
        assert_close(list(map(dict, tuned)), plain_states(Drawn("finetuning"), ["head"]), 1e-9)


class Scored(Drawn):
    def __init__(self):
        super().__init__("batch norm")

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))


def fit_under(rule, **options):
    strategy = {"personal": ["head", nn.BatchNorm1d], **rule}
    return fit_shared(Scored(), val=DataLoader(Shards(skewed_sites()), 4), strategy=strategy, max_epochs=4, **options)


@pytest.mark.parametrize("rule", RULES)
def test_each_site_is_scored_with_its_own_and_gets_them_back_from_a_checkpoint(rule):
    trainer = fit_under(rule, callbacks=[ModelCheckpoint(".", "{epoch}", save_top_k=-1)], enable_checkpointing=True)
    states, average = node_states(trainer), trainer.lightning_module.state_dict()
    assert_close(node_states(fit_under(rule, ckpt_path="epoch=1.ckpt")), states, 0)
    losses = []
    for site, (state, data) in enumerate(zip(states, skewed_sites(), strict=True)):
        # A site has one class, and so has its head.
        assert (state["head.bias"] - Scored().head.bias).argmax() == site % 3
        module = Scored().eval()
        module.load_state_dict({**state, "backbone.1.weight": average["backbone.1.weight"]})
        losses.append(F.cross_entropy(module(data.tensors[0]), data.tensors[1]).item())
    expected = pytest.approx(sum(losses) / SITES, abs=1e-9)
    assert trainer.callback_metrics["loss_consensus"].item() == expected
    for path in None, "epoch=3.ckpt":
        val = DataLoader(Shards(skewed_sites()), BATCH)
        assert trainer.validate(trainer.lightning_module, val, path, verbose=False)[0]["loss_consensus"] == expected


def test_names_globs_and_classes_choose_whole_layers_and_tied_weights():
    network = nn.ModuleDict(
        {"net": nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(21)), nn.BatchNorm1d(1))}
    )
    network.net[5].weight = network.net[3].weight

    def chosen(*patterns):
        return [name.removeprefix("net.") for name in Layout({"": network}, (), Personal.of(patterns)).personal_model]

    assert chosen("net.2") == ["2.weight"] and chosen("net.5") == ["3.weight"]
    assert chosen("*.running_*", "net.2?.weight") == ["20.weight", "21.weight", "21.running_mean", "21.running_var"]
    assert len(chosen(nn.BatchNorm1d)) == 5


@pytest.mark.parametrize(
    ("personal", "message"),
    [(["haed"], "'haed', which matches no.*'head'"), ([nn.LayerNorm], "'LayerNorm'"), (["*"], "leave some")],
)
def test_a_choice_that_makes_no_sense_is_refused(personal, message):
    with pytest.raises(UsageError, match=message):
        fit_shared(Drawn(), strategy={"personal": personal})
    with pytest.raises(UsageError, match="not a Linear"):
        GossipStrategy(personal=[nn.Linear(1, 1)])
