"""Under Opacus, the batches are what the accountant assumes, and no way of going on with a run lowers its epsilon."""

import random
from collections import Counter, defaultdict
from functools import partial

import pytest
import torch
from opacus.accountants import RDPAccountant
from opacus.data_loader import DPDataLoader
from plain_gossip import BATCH, NODES, Shards, assert_close, gossip, images, node_states
from private_modules import ADAPTIVE, ByHand, Private, histories, quiet_opacus, sites
from ranks import run_ranks
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from litflock.strategies import shared
from litflock.strategies.gossip.adapter.privacy.histories import worst_of
from litflock.strategies.gossip.fault_schedule import FaultSchedule

pytestmark = quiet_opacus
SIZES = [8, 12, 16, 16, 5]
AUTO = {"algorithm": "auto"}
Noisy = partial(Private, noise_multiplier=1.0)


def spent(steps):
    return [[(1.0, BATCH / size, steps)] for size in SIZES]


class Records(Private):
    """Notes the numbers of the records in each node's batches."""

    def __init__(self, **options):
        super().__init__(noise_multiplier=1.0, **options)
        self.drawn, self.random = shared(defaultdict(list)), shared([])

    def training_step(self, batch, batch_idx):
        self.drawn[self.trainer.strategy.current_node].append(batch[2].tolist())
        self.random.append(torch.rand(()).item())
        return super().training_step(batch, batch_idx)


def numbered(size):
    return TensorDataset(*images(size, 0).tensors, torch.arange(size))


def recorded(train, options=None, **trainer):
    module = Records(**options or {})
    gossip(module, train, **trainer)
    return module


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("data", [Shards([numbered(16)] * NODES), numbered(80)], ids=["split", "pooled"])
def test_batches_and_dropout_follow_a_secret_and_not_the_runs_seed(data, shuffle):
    train = DataLoader(data, BATCH, shuffle=shuffle)
    first, second, *seeded = (recorded(train, {"seed": seed}, max_epochs=1) for seed in (None, None, 1, 1))
    assert all(first.drawn[node] != second.drawn[node] for node in range(NODES)) and first.random != second.random
    assert (seeded[0].drawn, seeded[0].random) == (seeded[1].drawn, seeded[1].random)
    uses = Counter(record for batches in first.drawn.values() for batch in batches for record in batch)
    assert set(uses.values()) == {80 // len(uses)}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_small_node_that_starts_over_has_no_record_twice_in_a_step(accumulate):
    train = DataLoader(Shards([numbered(size) for size in (32, 1, 3, 5, 11)]), BATCH, shuffle=True)
    for batches in recorded(train, accumulate_grad_batches=accumulate, max_epochs=1).drawn.values():
        steps = [[each for batch in batches[at : at + accumulate] for each in batch] for at in range(0, 8, accumulate)]
        assert all(len(step) == len(set(step)) > 0 for step in steps)


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (DataLoader(Shards([numbered(20)] * NODES), 2), {}),
        (DataLoader(Shards([numbered(20)] * NODES), 2), {**ADAPTIVE, "unclipped_num_std": 1.0}),
        (DataLoader(numbered(20), 2), {}),
        (DPDataLoader(numbered(20), sample_rate=0.1), {}),
    ],
    ids=["split", "adaptive", "pooled", "Opacus's loader"],
)
def test_with_poisson_sampling_each_record_joins_each_batch_at_the_accountants_rate(train, options):
    module = recorded(train, {"poisson_sampling": True, "seed": 0, **options}, max_steps=30, max_epochs=-1)
    sizes = torch.tensor([len(batch) for batches in module.drawn.values() for batch in batches]).double()
    assert (sizes.mean(), sizes.var(), sizes.min()) == (pytest.approx(2, abs=0.35), pytest.approx(1.8, abs=0.7), 0)
    assert module.engine.accountant.history == [(1.0, 0.1, 30 if isinstance(train.dataset, Shards) else 30 * NODES)]


def test_each_accountant_counts_its_own_nodes_share_and_the_module_shows_the_worst():
    module = Noisy()
    with pytest.warns(UserWarning, match="a target epsilon will be exceeded"):
        trainer = gossip(module, sites(SIZES), max_epochs=1)
    assert module.engine.accountant.history == spent(4)[-1]
    assert histories(trainer) == spent(4)
    assert module.engine.accountant.history == spent(4)[-1]


def test_a_stream_earns_nothing_from_sampling():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*images(8, 0).tensors, strict=True)

    train = DataLoader(Shards([images(8, 0)] * NODES), BATCH)
    train.dataset.node_datasets = [Stream()] * NODES
    assert histories(gossip(Noisy(loader=sites(SIZES)), train, max_steps=2)) == [[(1.0, 1.0, 2)]] * NODES


@pytest.mark.parametrize(
    ("make", "strategy", "per_step"),
    [(Private, {}, NODES), (ByHand, {}, NODES), (Private, {"algorithm": "fedavg", "participation": 0.4}, 2)],
)
def test_on_a_pooled_loader_every_nodes_steps_count(make, strategy, per_step):
    module = make(noise_multiplier=1.0)
    trainer = gossip(module, DataLoader(images(40, 0), BATCH), strategy=strategy)
    assert histories(trainer) == [module.engine.accountant.history] * NODES == [[(1.0, 0.1, 4 * per_step)]] * NODES


def after_two_processes():
    module = Noisy()
    # The second process holds the smallest node, and adds less noise.
    module.setup = lambda stage: module.options.update(noise_multiplier=2.0 - module.global_rank)
    gossip(module, sites(SIZES), devices=2, max_epochs=1)
    return module.engine.accountant.history


def test_the_module_of_each_process_covers_the_nodes_of_all():
    assert run_ranks(after_two_processes, 2) == [spent(4)[-1]] * 2


class Stores(Private):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = list(self.engine.accountant.history)

    def on_load_checkpoint(self, checkpoint):
        self.engine.accountant.history = list(checkpoint["history"])


@pytest.mark.parametrize(
    ("make", "strategy"),
    [
        (Noisy, AUTO),
        (partial(Stores, noise_multiplier=1.0), {"sharded_checkpoints": True}),
        (partial(Noisy, **{**ADAPTIVE, "unclipped_num_std": 1.0}), {}),
        (Noisy, {"algorithm": "fedavg", "participation": 0.4}),
    ],
)
def test_a_resumed_run_has_the_accounts_and_weights_of_an_unbroken_one(make, strategy, tmp_path):
    whole = gossip(make(seed=0), sites(SIZES), strategy=strategy)
    gossip(make(seed=0), sites(SIZES), strategy=strategy, max_epochs=1).save_checkpoint(path := tmp_path / "last.ckpt")
    resumed = gossip(make(seed=0), sites(SIZES), strategy=strategy, ckpt_path=path)
    assert histories(resumed) == histories(whole)
    taken = sum(steps for history in histories(whole) for *_, steps in history)
    assert taken == 8 * NODES * strategy.get("participation", 1)
    assert_close(node_states(resumed), node_states(whole), 1e-7)


def test_a_second_fit_goes_on_with_each_nodes_account_and_another_trainer_with_the_worst():
    module = Noisy()
    trainer = gossip(module, sites(SIZES), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, sites(SIZES))
    assert histories(trainer) == spent(8)
    assert histories(gossip(module, sites(SIZES), max_epochs=1))[0] == [(1.0, 0.8, 8), (1.0, 0.5, 4)]


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_checkpoint_without_accounts_is_charged_for_all_of_its_steps(epochs, tmp_path):
    gossip(Noisy(), sites(SIZES), strategy=AUTO, max_epochs=1).save_checkpoint(path := tmp_path / "last.ckpt")
    saved = torch.load(path, weights_only=True)
    for record in saved["gossip"]["nodes"]:
        del record["privacy"]
    # In such a checkpoint, auto has not looked inside Opacus's optimizer.
    saved["gossip"]["identity"]["algorithm_settings"]["optimizer"] = None
    torch.save(saved, path)
    resumed = gossip(Noisy(), sites(SIZES), strategy=AUTO, ckpt_path=path, max_epochs=epochs)
    assert histories(resumed) == spent(4 * epochs)


def test_a_node_that_takes_a_neighbours_record_is_charged_at_its_own_rate(tmp_path):
    gossip(Noisy(), sites(SIZES), max_epochs=1).save_checkpoint(path := tmp_path / "last.ckpt")
    saved = torch.load(path, weights_only=True)
    saved["gossip"]["nodes"] = [saved["gossip"]["nodes"][2]] * NODES
    torch.save(saved, path)
    assert histories(gossip(Noisy(), sites(SIZES), ckpt_path=path)) == spent(8)


def test_a_node_that_is_away_keeps_its_account(tmp_path):
    strategy = {"faults": FaultSchedule(nodes=[4], start=2, end=6)}
    assert histories(gossip(Noisy(), sites(SIZES), strategy=strategy)) == [*spent(8)[:4], spent(4)[4]]
    gossip(Noisy(), sites(SIZES), strategy=strategy, max_epochs=1).save_checkpoint(path := tmp_path / "last.ckpt")
    resumed = gossip(Noisy(), sites(SIZES), strategy=strategy, ckpt_path=path)
    assert histories(resumed) == [*spent(8)[:4], spent(4)[4]]


def test_the_worst_of_histories_costs_at_least_as_much_as_each():
    def epsilon(history):
        accountant = RDPAccountant()
        accountant.history = history
        return accountant.get_epsilon(1e-5, alphas=[2, 4, 8])

    draw = random.Random(0)
    for _ in range(30):
        runs = [(draw.choice([0.8, 1, 2]), draw.choice([0.01, 0.1, 1]), draw.randint(1, 9)) for _ in range(9)]
        parts = [runs[start : start + draw.randint(0, 3)] for start in (0, 3, 6)]
        assert epsilon(worst_of(parts)) >= max(map(epsilon, parts)) * (1 - 1e-12)
        assert sum(run[2] for run in worst_of(parts)) == max(sum(run[2] for run in part) for part in parts)


def test_the_gaussian_accountant_which_reads_only_its_last_entry_gets_all_steps():
    with pytest.warns(UserWarning, match="GDP"):
        module = Noisy(accountant="gdp")
    gossip(module, sites([12] * NODES), accumulate_grad_batches=2)
    assert module.engine.accountant.history == [(1.0, 2 / 3, 4)]
