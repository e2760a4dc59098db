"""Burst training on real processes, against one process of plain Lightning on the whole batch."""

import os
import pickle
from unittest.mock import Mock

import lightning as L
import pytest
import torch
from burst_fixtures import Learner, SmallNet, batches, distance, trainer
from lightning.pytorch.plugins import MixedPrecision
from ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from litflock.common.errors import UsageError
from litflock.common.events import StrategyListener
from litflock.lit_models import ImageClassifier
from litflock.strategies import BurstParallelStrategy
from litflock.strategies.burst import Link, exchange, make_plan, profile_network

# Uneven shares, a rank that loads nothing, and batches with fewer samples than ranks.
UNEVEN = [(3, 3, 3, 2), (1, 5, 0, 4), (1, 1, 1, 0), (4, 4, 4, 4), (0, 0, 0, 2), (2, 2, 2, 1)]
PAIRS = [(3, 2), (4, 4), (2, 3)]


def rank():
    return int(os.environ["RANK"])


def fit(build, shares, strategy=None, shape=(2, 6, 6), ckpt_path=None, **settings):
    """With a strategy, this rank's part of a run. Without, the reference."""
    torch.manual_seed(rank() if strategy else 0)  # The strategy must spread rank 0's weights.
    module, settings = build(), {"precision": "64-true", **settings}
    dtype = torch.float64 if settings["precision"] == "64-true" else torch.float32
    fitter = trainer(strategy=strategy or "auto", devices=len(shares[0]) if strategy else 1, **settings)
    module.to(dtype)  # Lightning loads a checkpoint before it converts the module.
    own = rank() if strategy else None
    validation = batches([(2,) * len(shares[0])], own, shape, dtype)
    fitter.fit(module, batches(shares, own, shape, dtype), validation, ckpt_path=ckpt_path)
    return fitter


def outcome(fitter):
    return {**fitter.lightning_module.state_dict(), "val/loss": fitter.callback_metrics["val/loss"]}


class OwnClipping(Learner):
    def on_before_optimizer_step(self, optimizer):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.3)


class Temperature(Learner):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def loss(self, outputs, targets):
        return super().loss(outputs / self.temperature, targets)


class Thawing(Learner):
    def on_train_batch_start(self, batch, batch_idx):
        self.network.stem.requires_grad_(batch_idx >= 2).train(batch_idx >= 2)


def tied():
    shared = nn.Linear(5, 5)
    layers = [nn.Flatten(), nn.Linear(72, 5), nn.Tanh(), shared, nn.Tanh(), shared, nn.Tanh(), nn.Linear(5, 3)]
    return Learner(nn.Sequential(*layers))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


class Surrounded(SmallNet):
    """What a plain trace drops. BatchNorm's buffers show whether a checkpoint ran its block twice."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant, self.frozen = reentrant, nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.stem(x)
        with torch.no_grad():
            gate = self.frozen(x).sigmoid()
        x = checkpoint(lambda a, b: torch.tanh(a + self.block(a) * b), x, gate, use_reentrant=self.reentrant)
        return checkpoint(self.head, Reversed.apply(x, 0.5).flatten(1), use_reentrant=self.reentrant)


CASES = {
    "4-2-1": ([4, 2, 1], Learner, {"gradient_clip_val": 0.5}),
    "1-4-2": ([1, 4, 2], Learner, {"gradient_clip_val": 0.5}),
    "all on four": ([4], Learner, {}),
    "a change at every stage": ([2, 4, 1, 3, 4, 2, 1, 4, 3, 2], Learner, {"gradient_clip_val": 0.5}),
    "adamw, clipped by value": (
        [2, 1, 4],
        lambda: Learner(optimizer="adamw"),
        {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
    ),
    "accumulation": ([4, 1, 2], Learner, {"accumulate_grad_batches": 4, "gradient_clip_val": 0.5}),
    "own clipping": ([4, 2, 1], OwnClipping, {}),
    "weights in the loss": ([1, 2], Temperature, {}),
    "frozen, then thawed": ([4, 2, 4, 1], Thawing, {"gradient_clip_val": 0.5}),
    "checkpoints, no_grad and an autograd Function": ([4, 2], lambda: Learner(Surrounded()), {}),
    "reentrant checkpoints, one cut in two": ([1, 2, 3, 4, 2, 1, 3, 2], lambda: Learner(Surrounded(True)), {}),
    "tied weights": ([1, 2, 3, 4, 2, 1], tied, {}),
}


@pytest.fixture(scope="module")
def on_four_ranks():
    def job():
        return {
            name: outcome(fit(build, UNEVEN, BurstParallelStrategy(widths=widths), **settings))
            for name, (widths, build, settings) in CASES.items()
        }

    return run_ranks(job, 4)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_rank_ends_with_the_weights_of_one_process(on_four_ranks, case):
    _, build, settings = CASES[case]
    expected = outcome(fit(build, UNEVEN, **settings))
    for results in on_four_ranks:
        assert distance(results[case], expected) < 1e-10


def test_the_cases_do_clip():
    assert distance(outcome(fit(Learner, UNEVEN, gradient_clip_val=0.5)), outcome(fit(Learner, UNEVEN))) > 1e-2


@pytest.mark.parametrize("name", ["resnet8", "vgg11-slim", "mobilenet_v2"])
def test_our_networks(name):
    def build():
        module = ImageClassifier(name, 3, in_channels=3, image_size=8, norm="batch", lr=1e-4)
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        return module

    def run(strategy=None):
        fitter = fit(build, [(5, 4)], strategy and BurstParallelStrategy(widths=[2, 1, 2]), (3, 8, 8))
        return fitter.lightning_module.state_dict(), fitter.callback_metrics

    weights, metrics = run()
    for own_weights, own_metrics in run_ranks(run, 2, True):
        assert distance(own_weights, weights) < 1e-10
        assert distance(own_metrics, metrics) < 1e-6


def test_a_checkpoint_loads_without_the_strategy_and_resumes_under_another_plan(tmp_path):
    def job():
        keep = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "middle", every_n_train_steps=2)
        first = fit(Learner, PAIRS, BurstParallelStrategy(widths=[2, 1]), callbacks=[keep], enable_checkpointing=True)
        first.save_checkpoint(tmp_path / "end.ckpt")
        resumed = fit(
            Learner, PAIRS, BurstParallelStrategy(widths=[1, 2]), ckpt_path=tmp_path / "end.ckpt", max_epochs=2
        )
        return outcome(resumed)

    expected = outcome(fit(Learner, PAIRS, max_epochs=2))
    assert all(distance(result, expected) < 1e-10 for result in run_ranks(job, 2))
    saved = torch.load(tmp_path / "middle.ckpt", weights_only=True)["state_dict"]
    assert distance(saved, fit(Learner, PAIRS, max_steps=2).lightning_module.state_dict()) < 1e-10
    assert distance(outcome(fit(Learner, PAIRS, ckpt_path=tmp_path / "end.ckpt", max_epochs=2)), expected) < 1e-10
    Learner.load_from_checkpoint(tmp_path / "end.ckpt", weights_only=True)


def plan_for(network, devices):
    profile = profile_network(network, torch.zeros(1, 2, 6, 6), global_batch=5, repeats=1)
    return make_plan(profile, devices=devices, global_batch=5, link=Link(bandwidth=1e9, latency=0.0))


def test_automatic_and_saved_plans(tmp_path):
    plan = plan_for(SmallNet(), 2)
    plan.save(tmp_path / "plan.json")

    def job():
        fitters = [
            fit(Learner, PAIRS, strategy) for strategy in ("burst", BurstParallelStrategy(tmp_path / "plan.json"))
        ]
        pickle.dumps(fitters[0].strategy.plan)
        return [(outcome(fitter), fitter.strategy.stage_devices) for fitter in fitters]

    expected = outcome(fit(Learner, PAIRS))
    first, second = run_ranks(job, 2)
    assert first[0][1] == second[0][1]
    assert first[1][1] == plan.stage_devices
    assert all(distance(result, expected) < 1e-10 for result, _ in [*first, *second])


class Overflowing(Learner):
    """Overflows once, in a layer that only rank 0 holds."""

    def on_fit_start(self):
        self.network.head[3].weight.register_hook(lambda grad: grad * (torch.inf if self.global_step == 1 else 1))


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    def run(burst=False):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
        strategy = BurstParallelStrategy(widths=[2, 1]) if burst else None
        return outcome(fit(Overflowing, PAIRS, strategy, plugins=[plugin], precision=None)), plugin.scaler.get_scale()

    expected, _ = run()
    for weights, scale in run_ranks(run, 2, True):
        assert scale == 32
        assert distance(weights, expected) < 0.02


def test_gaps_lie_inside_communication():
    class Recorder(StrategyListener):
        def __init__(self):
            self.text, self.gaps = "", []

        def on_communication_start(self):
            self.text += "("

        def on_communication_end(self):
            self.text += ")"

        def on_idle_start(self, gap):
            self.text += "i"
            self.gaps.append(gap)

    def job():
        strategy, recorder = BurstParallelStrategy(widths=[2, 1]), Recorder()
        strategy.events.listeners.append(recorder)
        fit(Learner, PAIRS[:1], strategy)
        return recorder.text, recorder.gaps

    text, gaps = run_ranks(job, 2)[1]
    assert text.replace("(i)", "").replace("()", "") == ""
    assert gaps == ["batch", "targets", "forward 5", "loss", "backward 5", "update"]


def test_under_nccl_a_group_waits_for_the_messages_of_another():
    class Watched:
        def __init__(self, work, group, pending):
            self.work, self.pending, self.group = work, pending, group
            pending[group] = self

        def wait(self):
            if self.pending.get(self.group) is self:
                del self.pending[self.group]
            self.work.wait()

    def job():
        pending, clashes = {}, []

        def watching(send):
            def watched(*args, group=None, async_op=False, **kwargs):
                group = group or torch.distributed.group.WORLD
                clashes[-1] += len(set(pending) - {group})
                work = send(*args, group=group, async_op=async_op, **kwargs)
                return Watched(work, group, pending) if async_op else work

            return watched

        for name in ("all_reduce", "all_to_all_single", "broadcast"):
            setattr(torch.distributed, name, watching(getattr(torch.distributed, name)))
        for backend in ("gloo", "nccl"):
            pending.clear()
            clashes.append(0)
            exchange.dist = Mock(
                wraps=torch.distributed, group=torch.distributed.group, get_backend=lambda b=backend: b
            )
            fit(Learner, [(2, 2, 2)] * 2, BurstParallelStrategy(widths=[2, 3, 2]))
        return clashes

    under_gloo, under_nccl = zip(*run_ranks(job, 3), strict=True)
    assert under_gloo[0] > 0 and under_nccl == (0, 0, 0)


class Branching(nn.Linear):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Penalised(Learner):
    def loss(self, outputs, targets):
        return super().loss(outputs, targets) + self.network.stem[0].weight.square().sum()


def test_mistakes_end_with_the_same_clear_error_on_every_rank():
    for_four = plan_for(SmallNet(), 4)
    for_another = plan_for(nn.Sequential(nn.Flatten(), nn.Linear(72, 3)), 2)

    def job():
        def without_loss():
            module = Learner()
            module.loss = None
            return module

        good = list(batches(PAIRS, rank()))
        mistakes = {
            "is for 4 devices, but this run has 2": (Learner, {"plan": for_four}, good),
            "another network (Sequential): stage 0": (Learner, {"plan": for_another}, good),
            "from 1 to the run's 2 devices": (Learner, {"widths": [4, 1]}, good),
            "only 10 stages": (Learner, {"widths": [1] * 11}, good),
            "torch.fx cannot trace Branching": (lambda: Learner(Branching(1, 1)), {}, good),
            "a method `loss(outputs, targets)`": (without_loss, {}, good),
            "loss reads weights": (Penalised, {"widths": [2, 1]}, good),
            "rank 1 has another kind": (Learner, {}, [{"x": good[0][0]}] if rank() else good[:1]),
            "differ in shape": (Learner, {}, list(batches(PAIRS, rank(), (2, 6, 6 + rank())))),
        }
        messages = {}
        for expected, (build, options, data) in mistakes.items():
            loader = torch.utils.data.DataLoader(data, batch_size=None)
            with pytest.raises(UsageError) as caught:
                trainer(strategy=BurstParallelStrategy(**options), devices=2, precision="64-true").fit(build(), loader)
            messages[expected] = str(caught.value)
        return messages

    first, second = run_ranks(job, 2)
    assert first == second
    assert all(expected in message for expected, message in first.items()), first


def test_a_training_step_that_would_be_ignored_is_pointed_out():
    class Mixup(Learner):
        def training_step(self, batch, batch_idx):
            raise AssertionError

    def job():
        with pytest.warns(UserWarning, match="never calls Mixup.training_step"):
            fit(Mixup, [(4,)], BurstParallelStrategy())

    run_ranks(job, 1)


def test_yaml_and_pickling():
    from jsonargparse import ArgumentParser

    parser = ArgumentParser()
    parser.add_argument("strategy", type=L.pytorch.strategies.Strategy)
    text = "strategy: {class_path: litflock.strategies.BurstParallelStrategy, init_args: {widths: [2, 1]}}"
    strategy = parser.instantiate(parser.parse_string(text)).strategy
    assert pickle.loads(pickle.dumps(strategy)).widths == [2, 1]


@pytest.mark.gpu
def test_on_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")

    def job():
        fitter = fit(Learner, PAIRS, BurstParallelStrategy(widths=[2, 1, 2]), accelerator="cuda", gradient_clip_val=0.5)
        return fitter.lightning_module.state_dict()

    expected = fit(Learner, PAIRS, gradient_clip_val=0.5).lightning_module.state_dict()
    assert all(distance(result, expected) < 1e-10 for result in run_ranks(job, 2))
