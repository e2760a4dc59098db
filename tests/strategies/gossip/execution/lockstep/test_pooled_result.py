"""With no graph named, the weights are plain Lightning's on the joined batches."""

from functools import partial

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from joined_batches import (
    BATCH,
    GAN,
    ClippedAfterBackward,
    ClippedBeforeStep,
    Polyak,
    ResNet,
    assert_is_pooled,
    fit_plain,
    fit_shared,
    joined_loader,
    normed,
    skewed_sites,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from plain_gossip import QUIET, Classifier, mlp, node_states
from ranks import run_ranks
from torch import nn
from torch.utils.data import DataLoader, Subset

from litflock.common.errors import UsageError

OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}


def with_optimizer(name):
    def optimizer(parameters):
        return OPTIMIZERS[name]([each for each in parameters if name != "Muon" or each.dim() == 2], lr=0.01)

    return Classifier(ResNet, optimizer)


def frozen_backbone():
    module = Classifier(ResNet)
    module.model.stem.requires_grad_(False)
    return module


CASES = {
    "a ResNet": (partial(Classifier, ResNet), {}),
    "no BatchNorm": (partial(Classifier, mlp), {}),
    "accumulation": (partial(Classifier, ResNet), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
    "a batch of one": (partial(Classifier, lambda: normed(nn.BatchNorm1d(8))), {"batch": 1, "max_epochs": 1}),
    "no statistics": (partial(Classifier, lambda: normed(nn.BatchNorm1d(8, 1e-3, 0.1, False, False))), {}),
    "a frozen backbone": (frozen_backbone, {}),
    "a closure": (partial(Classifier, ResNet, Polyak), {"accumulate_grad_batches": 2}),
    "a GAN": (GAN, {}),
    "a GAN with no BatchNorm": (partial(GAN, nn.LayerNorm), {}),
    "clipping after backward": (partial(ClippedAfterBackward, mlp), {"accumulate_grad_batches": 2}),
    "clipping before the step": (partial(ClippedBeforeStep, ResNet), {}),
}


@pytest.mark.parametrize("fuse", ["auto", False])
@pytest.mark.parametrize("case", CASES)
def test_on_one_process(case, fuse):
    make, options = CASES[case]
    strategy = assert_is_pooled(make, {"fuse": fuse}, **options)
    assert strategy.algorithm.choice.rule == "shared"
    assert case != "a ResNet" or strategy.fused == bool(fuse)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_dense_optimizer(name):
    assert_is_pooled(partial(with_optimizer, name), max_epochs=1)


def every_case_on_three():
    cases = [*CASES.values(), *((partial(with_optimizer, name), {"max_epochs": 1}) for name in OPTIMIZERS)]
    return [assert_is_pooled(make, devices=3, **options).algorithm.choice.rule for make, options in cases]


@pytest.mark.slow
def test_on_three_processes():
    assert run_ranks(every_case_on_three, 3) == [["shared"] * (len(CASES) + len(OPTIMIZERS))] * 3


def test_the_rule_has_a_name_of_its_own_which_takes_any_graph():
    assert_is_pooled(GAN, {"algorithm": "gradient-all-reduce", "graph": "star"})


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=3), st.sampled_from(["auto", False]))
def test_a_site_of_twice_the_samples_counts_as_two(copies, fuse):
    sites = skewed_sites([BATCH] * len(copies))
    repeated = [Subset(site, [*range(BATCH)] * count) for site, count in zip(sites, copies, strict=True)]
    ours, plain = Classifier(ResNet), Classifier(ResNet)
    fit_shared(ours, repeated, strategy={"fuse": fuse}, max_steps=3, max_epochs=3)
    fit_plain(plain, [site for site, count in zip(sites, copies, strict=True) for _ in range(count)], max_epochs=3)
    # The running variance is corrected for the number of samples really seen.
    ours_only, plain_only = ({k: v for k, v in m.state_dict().items() if "_var" not in k} for m in (ours, plain))
    torch.testing.assert_close(ours_only, plain_only, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("make", "options"), [(Classifier, {"accumulate_grad_batches": 2}), (GAN, {})])
def test_a_resume_gives_the_same_bits_and_keeps_the_choice(make, options, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    whole = fit_shared(make(), callbacks=[saver], enable_checkpointing=True, **options)
    resumed = fit_shared(make(), ckpt_path=tmp_path / "step=2.ckpt", **options)
    torch.testing.assert_close(node_states(resumed), node_states(whole), rtol=0, atol=0)
    with pytest.raises(UsageError, match="written for a shared gradient"):
        fit_shared(make(), ckpt_path=tmp_path / "step=2.ckpt", strategy={"graph": "ring"}, **options)


@pytest.mark.parametrize(
    "options",
    [{"graph": "ring"}, {"local_steps": 2}, {"message_dtype": "bfloat16"}, {"algorithm": "auto:bits=4"}],
    ids=str,
)
def test_what_only_gossip_has_is_not_dropped(options):
    assert fit_shared(Classifier(mlp), strategy=options, max_steps=2).strategy.algorithm.choice.rule == "relay"


def test_while_a_site_is_away_the_others_train_as_if_pooled():
    sites = skewed_sites()
    ours = fit_shared(Classifier(ResNet), sites, strategy={"faults": "nodes=[1],start=2,end=4"})
    whole, rest = list(joined_loader(sites)), list(joined_loader([sites[0], *sites[2:]]))
    batches = DataLoader([whole[0], whole[1], rest[2], rest[0], whole[1], whole[2]], batch_size=None)
    L.Trainer(**QUIET, accelerator="cpu", max_epochs=1).fit(plain := Classifier(ResNet), batches)
    torch.testing.assert_close(node_states(ours), [plain.state_dict()] * len(sites), rtol=0, atol=1e-9)


def test_the_sums_for_batch_norm_are_counted_alike_on_both_paths():
    sent = [fit_shared(Classifier(ResNet), strategy={"fuse": fuse}, max_steps=1).strategy for fuse in ("auto", False)]
    parameters = list(ResNet().parameters())
    gradient, check = sum(map(torch.numel, parameters)) + len(parameters) + 1, 3
    statistics = 2 * sum(2 * channels + 2 for channels in (4, 6, 6))
    assert sent[0].bytes_sent == sent[1].bytes_sent == [(gradient + check + statistics) * 8 * 2 * 3 // 4] * 4
