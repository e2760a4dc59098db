"""The reference batch of a run: how the nodes agree on it, where it is kept, and the training pass that uses it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import astuple, fields
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from litflock.strategies.gossip.algorithms.precision import widest_dtype
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.execution.backend import Loop, Steps
from litflock.strategies.gossip.execution.fx.reference_norm import ReferenceNorm
from litflock.strategies.gossip.execution.lockstep.batch_norm import spread_statistics
from litflock.strategies.gossip.execution.reference import layers, trial
from litflock.strategies.gossip.execution.reference.noise import Moments
from litflock.strategies.gossip.execution.reference.survey import FEWEST_SAMPLES, Survey, is_norm
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.rule import Rule
from litflock.strategies.gossip.site.streams import node_seed

#: Its keys in the rule's shared state, which checkpoints and returning hosts get, are `reference/FIELD/MODULE`.
_PREFIX = "reference/"
_DUMMY_PASSES = 3
_LONGEST_SURVEY = 2 * FEWEST_SAMPLES
#: The reference gives each channel at least so many values.
_FEWEST_VALUES = 32
#: Where a row gives a channel one value, as in `BatchNorm1d` after a linear layer.
_ROWS_OF_VECTORS = 64


class ReferenceBatch:
    """For a rule that `uses_reference_batch`.

    The first batches are a survey. The nodes then pool their inputs' moments, and each draws the same noise from them.
    If the network cannot take it, a rule that shares the gradient goes on with exact statistics, and any other stops.
    """

    def __init__(self, module: nn.Module, nodes: Nodes, rule: Rule, announce: Callable[[str], None]) -> None:
        self._module = module
        self._nodes = nodes
        self._rule = rule
        self._announce = announce
        self._norms: dict[str, Any] = {
            name: layer
            for name, layer in module.named_modules()
            if _is_any_norm(layer) and not nodes.tensors.layout.is_personal(layer)
        }
        self._survey: Survey | None = None
        self._surveyed = 0
        #: The subclasses, and the stored tensor that they were made for.
        self._classes: dict[nn.Module, type[nn.Module]] = {}
        self._made_for: Tensor | None = None
        self._covered: list[bool] = []

    def is_needed(self, steps: Steps) -> bool:
        """Whether this batch is for `run`. A step that must meet the others anyway pools its statistics there."""
        if not (self._norms and self._rule.algorithm.uses_reference_batch) or self._rule.graph.nodes == 1:
            return False
        # Opacus refuses BatchNorm in training mode, and no moment of a site's inputs may leave it.
        if self._rule.setup.is_private or self._field("unusable"):
            return False
        return not (self._rule.algorithm.pools_gradients and steps.obstacle())

    def run(
        self, steps: Steps, point: Tensor | None, run_steps: Callable[[Steps, Tensor | None], list[Any]]
    ) -> list[Any]:
        """Each slot's output, from `run_steps` once the survey is over. Every process must call it."""
        known = self._field("known").get("")
        is_training = [layer.training or _is_untracked(layer) for layer in self._norms.values()]
        if known is not None and all(old or not new for old, new in zip(self._known(known), is_training, strict=True)):
            with layers.as_classes(self._classes):
                outputs = run_steps(steps, point)
            if self._rule.algorithm.pools_gradients:
                # One call may have served all nodes.
                spread_statistics(self._nodes.tensors, self._norms.values())
            return outputs
        if self._survey is None:
            self._survey = self._begin_survey()
        with self._survey.watching():
            (outputs,) = Loop().run(steps, steps.slots, point)
        self._surveyed += 1
        wants_more = self._survey.wants_more or (bool(outputs) and all(each is None for each in outputs))
        if not any(self._nodes.channel.all_gather("setup", wants_more and self._surveyed < _LONGEST_SURVEY)):
            self._end_survey(self._survey, is_training, steps.precision)
        return outputs

    # The survey

    def _begin_survey(self) -> Survey:
        nodes, shared = self._nodes, self._nodes.rule.shared
        # The survey's own steps change the statistics, and a checkpoint may be written among them.
        if not self._field("trained"):
            for key in [key for key in shared if key.startswith(_PREFIX)]:
                del shared[key]
            self._store("trained", "", torch.tensor([_is_trained(layer) for layer in self._norms.values()]))
        self._surveyed = 0
        trained = {name for name, flag in zip(self._norms, self._field("trained")[""].tolist(), strict=True) if flag}
        return Survey(self._module, trained, lambda: nodes.numbers[nodes.active or 0])

    def _end_survey(self, survey: Survey, is_training: list[bool], precision: Callable[[], Any]) -> None:
        flags = self._nodes.rule.shared.pop(f"{_PREFIX}trained/").tolist()
        trained = {name for name, flag in zip(self._norms, flags, strict=True) if flag}
        self._survey = None
        obstacle = self._pool(survey) or self._unfit_layer()
        if obstacle is None:
            first = range(self._nodes.count)[:1]
            own = self._nodes.each(partial(self._try, survey, trained, precision), "reference", slots=first)
            for report in reversed([each for part in self._nodes.channel.all_gather("setup", own) for each in part]):
                obstacle = report["obstacle"] or obstacle
                for name, offsets in report["offsets"].items():
                    self._store("offsets", name, offsets)
        if obstacle is None:
            placed = self._field("place")
            known = [flag or name in placed for name, flag in zip(self._norms, is_training, strict=True)]
            self._store("known", "", torch.tensor(known))
        elif self._rule.algorithm.pools_gradients:
            self._announce(f"BatchNorm's statistics are summed exactly, since {obstacle}.")
            self._store("unusable", "", torch.tensor([True]))
        else:
            raise UnsupportedError(
                f"BatchNorm cannot take its statistics from a reference batch, because {obstacle}. Or use GroupNorm or "
                "LayerNorm, or leave out hops=1 and the options of gossip, and auto sums the statistics exactly."
            )

    def _pool(self, survey: Survey) -> str | None:
        """Store the moments of all sites' inputs, and where each layer's rows come from."""
        shares = dict(zip(self._nodes.numbers, self._rule.shares(), strict=False))
        own = {}
        for name, by_node in survey.inputs.items():
            told = [
                each.moments.counting_as(shares[n]) for n, each in by_node.items() if len(each.marks) >= FEWEST_SAMPLES
            ]
            like = survey.call_of(name)[0][0]  # type: ignore[index]
            own[name] = {"like": like.cpu(), "moments": [list(astuple(reduce(add, told)))] if told else []}
        reports = self._nodes.channel.all_gather(
            "setup", {"inputs": own, "layers": survey.layers, "obstacle": survey.obstacle}
        )
        places = {name: place for report in reports for name, place in report["layers"].items()}
        entrances = sorted({name for report in reports for name in report["inputs"]})
        for entrance in entrances:
            parts = [report["inputs"][entrance] for report in reports if entrance in report["inputs"]]
            heard = [Moments(*each) for part in parts for each in part["moments"]]
            moments = reduce(add, heard) if heard else Moments.assumed(parts[0]["like"].shape[1])
            for field in fields(Moments):
                self._store(
                    field.name, entrance, getattr(moments, field.name).to(widest_dtype(self._nodes.channel.device))
                )
            self._rule.links.count_sum(sum(each.nbytes for each in astuple(moments)))
            sizes = [each * size for name, (at, each, size) in places.items() if at == entrance]
            rows = _ROWS_OF_VECTORS if min(sizes) == 1 else math.ceil(_FEWEST_VALUES / min(sizes))
            self._store("like", entrance, parts[0]["like"])
            self._store("rows", entrance, torch.tensor([max(rows, self._rule.algorithm.reference_rows)]))
        for name, (entrance, each, _) in sorted(places.items()):
            self._store("place", name, torch.tensor([entrances.index(entrance), each]))
        return next((report["obstacle"] for report in reports if report["obstacle"]), None)

    def _unfit_layer(self) -> str | None:
        for name, layer in self._norms.items():
            if _is_untracked(layer):
                return f"{name} keeps no statistics to evaluate with. Set track_running_stats=True"
            if layer.training and (isinstance(layer, ScriptModule) or "forward" in vars(layer)):
                return f"{name} is scripted or wrapped. Train the plain layer"
        return None

    def _try(
        self, survey: Survey, trained: set[str], precision: Callable[[], AbstractContextManager[Any]], _: int
    ) -> dict[str, Any]:
        report: dict[str, Any] = {"obstacle": None, "offsets": {}}
        rows = self._rows()
        for index, entrance in enumerate(rows):
            if (arguments := survey.call_of(entrance)) is None:
                continue
            part, (like, *args), kwargs = self._module.get_submodule(entrance), *arguments

            def call(batch: Tensor) -> Any:
                return part.forward(batch, *args, **kwargs)  # noqa: B023

            own = {n: self._norms[n] for n, place in self._field("place").items() if n in trained and place[0] == index}
            noise = self._moments(entrance).draw(2 * trial.SAMPLES, like.shape[2:], seed=0).to(like)
            with precision():
                with layers.as_classes(self._subclasses(rows)):
                    objection = trial.objection(part, call, noise, rows[entrance].count)
                if objection:
                    return {**report, "obstacle": f"in {entrance or 'the module'}, {objection}"}
                if own:
                    found = trial.offsets(part, partial(call, rows[entrance].like(like).clone()), own)
                    report["offsets"].update({name: each.cpu() for name, each in found.items()})
        return report

    # What is stored, and the classes that follow from it

    def _known(self, stored: Tensor) -> list[bool]:
        """Which layers the survey has covered. It makes the classes anew if `stored` has been replaced."""
        if stored is not self._made_for:
            self._classes, self._made_for, self._covered = self._subclasses(self._rows()), stored, stored.tolist()
        return self._covered

    def _rows(self) -> dict[str, layers.Rows]:
        rows = {}
        for entrance, count in sorted(self._field("rows").items()):
            seed = node_seed(self._nodes.position.seed, 0, "reference", entrance)
            draw = partial(self._moments(entrance).draw, int(count), seed=seed)
            rows[entrance] = layers.Rows(int(count), draw, self._field("like")[entrance])
        return rows

    def _subclasses(self, rows: dict[str, layers.Rows]) -> dict[nn.Module, type[nn.Module]]:
        counts, offsets = [each.count for each in rows.values()], self._field("offsets")
        norms = {
            name: ReferenceNorm(counts[int(entrance)] * int(each), offsets.get(name))
            for name, (entrance, each) in self._field("place").items()
        }
        classes = {
            each: layers.norm(each, name, norms.get(name)) for name, each in self._norms.items() if is_norm(each)
        }
        for layer in self._module.modules():
            # By name, for torchvision's and timm's alike.
            if type(layer).__name__ in ("StochasticDepth", "DropPath"):
                classes[layer] = layers.stochastic_depth(type(layer))
        for name, each in rows.items():
            part = self._module.get_submodule(name)
            classes[part] = layers.entrance(classes.get(part, type(part)), each)
        return classes

    def _moments(self, entrance: str) -> Moments:
        return Moments(*(self._field(each.name)[entrance].cpu().double() for each in fields(Moments)))

    def _store(self, field: str, module: str, value: Tensor) -> None:
        self._nodes.rule.shared[f"{_PREFIX}{field}/{module}"] = value.to(self._nodes.channel.device)

    def _field(self, field: str) -> dict[str, Tensor]:
        """By the module's name."""
        start = f"{_PREFIX}{field}/"
        return {key[len(start) :]: each for key, each in self._nodes.rule.shared.items() if key.startswith(start)}


def _is_any_norm(layer: nn.Module) -> bool:
    return is_norm(layer) or (isinstance(layer, ScriptModule) and "BatchNorm" in getattr(layer, "original_name", ""))


def _is_untracked(layer: Any) -> bool:
    return layer.running_mean is None or (layer.training and not layer.track_running_stats)


def _is_trained(layer: Any) -> bool:
    if layer.running_mean is None:
        return False
    # A pass that only finds the shapes, as in a constructor, leaves most of the first variance of 1.
    if 0 < layer.num_batches_tracked <= _DUMMY_PASSES and layer.running_var.min() > 0.7:
        return False
    return bool(layer.running_mean.any() or layer.running_var.ne(1).any())
