"""What an update rule is given and what it must do. Rules know nothing of processes or Lightning.

A process holds k of the N nodes. Every tensor here has one row per node held, and D is the number of parameters.
Only a rule that `pools_gradients` may find a single row in `x` and in `grad`, which stands for all k.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.strategies.gossip.algorithms.links import Links
from litflock.strategies.gossip.algorithms.local import Clipping, NormLayer, ParameterGroups, WeightMatrix
from litflock.strategies.gossip.algorithms.local import LocalOptimizer as LocalOptimizer
from litflock.strategies.gossip.graphs.topology import Topology, without_drop_out

#: Sizes closer than this, as those of an even split, count as equal.
_EQUAL_SIZES = 1.01


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The run that a rule is about to join."""

    #: With the averaging rate applied.
    topology: Topology
    averaging_rate: float
    local_steps: int
    optimizer: LocalOptimizer
    #: Optimizer steps in the whole run, or None where the Trainer cannot tell.
    total_steps: int | None
    #: Each node's training samples, where the data is split by node and has a length.
    sample_counts: tuple[int, ...] | None = None
    #: How many nodes train in each round, where that is not all of them.
    participants: int | None = None
    #: The run's seed, which is the same on every process.
    seed: int = 0
    #: On a resume, what `settings` returned in the run that wrote the checkpoint.
    resumed_settings: dict[str, Any] | None = None
    #: The 16-bit type in which models travel, if they do: the strategy's `message_dtype`, or the weights' own.
    half_dtype: torch.dtype | None = None
    #: Whether the strategy has a `message_dtype`.
    narrows_messages: bool = False
    #: D, and the parameters among them that are matrices.
    parameters: int = 0
    matrices: tuple[WeightMatrix, ...] = ()
    #: Those of all trained parameters, in the order of their columns.
    shapes: tuple[tuple[int, ...], ...] = ()
    #: The bytes of one of them.
    value_bytes: int = 4
    #: Whether the model has buffers, to which a step may write.
    has_buffers: bool = False
    batch_norms: tuple[NormLayer, ...] = ()
    #: Whether some BatchNorm layer keeps no running statistics.
    has_untracked_batch_norm: bool = False
    #: Whether nodes may leave and return, each time with a call of `Algorithm.regroup`.
    graph_may_change: bool = False
    #: By how many rounds the message that a link gives may be late.
    max_staleness: int = 0
    #: Whether the user has said which links exist. Otherwise `topology` is only a default.
    names_graph: bool = True
    #: Whether the gradients go through Opacus.
    is_private: bool = False

    @property
    def site_weights(self) -> list[float] | None:
        """In proportion to the samples, with a mean of 1. None where the sites are of one size."""
        counts = self.sample_counts
        if not counts or max(counts) <= _EQUAL_SIZES * min(counts):
            return None
        return [count * len(counts) / sum(counts) for count in counts]

    @property
    def has_faults(self) -> bool:
        return self.graph_may_change or self.max_staleness > 0

    @property
    def is_reliable(self) -> bool:
        """Whether every message arrives, and in its own round."""
        return not self.has_faults and self.topology.period is not None


@dataclass(kw_only=True)
class Step:
    """One optimizer step of the nodes of one process."""

    #: Optimizer steps finished so far.
    index: int
    #: [k, D] Each node's model: what is validated and averaged. Change it in place only.
    x: Tensor
    #: [k, D] Clipped gradients, valid in `update` alone. A rule may rewrite them in place before `local_step`.
    grad: Tensor
    #: This step's learning rate; [D] where parameter groups differ. It can be 0 during a warm-up.
    lr: float | Tensor
    #: Step `x` in place with `grad` and the user's optimizer. Call it at most once per step.
    local_step: Callable[[], None]
    links: Links
    #: All that the rule remembers, and all that a checkpoint keeps of it: [k, ...] per node, [E, ...] per link.
    state: dict[str, Tensor]
    link_state: dict[str, Tensor]
    #: What the rule keeps equal on all processes, such as a server's model. It is held and stored once.
    shared: dict[str, Tensor] = field(default_factory=dict)
    #: [k, ...] by name: the running statistics of `Setup.batch_norms`. Change them in place only.
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    #: For a rule that `clips_gradients`, what the user asked for at this step.
    clipping: Clipping | None = None
    #: A rule that steps `x` by its own arithmetic calls this afterwards, in place of `local_step`.
    finish_own_step: Callable[[], None] = lambda: None
    parameter_groups: ParameterGroups | None = None
    #: For such a rule: each node's `groups.settings` where a hook has made them differ, and otherwise None.
    settings_by_node: Callable[[], Sequence[Sequence[Mapping[str, Any]]] | None] = lambda: None

    @property
    def groups(self) -> ParameterGroups:
        assert self.parameter_groups is not None
        return self.parameter_groups

    def inverse_lr(self) -> Tensor:
        """`1 / lr` as [1] or [D], and 0 where the learning rate is 0."""
        lr = self.lr if isinstance(self.lr, Tensor) else self.x.new_full([1], self.lr)
        return torch.where(lr > 0, 1 / lr, 0)


@dataclass(frozen=True, kw_only=True)
class Suits:
    """The runs in which a rule is right. `Algorithm.setup` refuses all others."""

    directed: bool = True
    time_varying: bool = True
    #: Matrices whose columns sum to 1 but whose rows do not.
    unbalanced: bool = False
    optimizer: Literal["any", "SGD", "SGD without momentum"] = "any"
    local_steps: bool = True
    averaging_rate: bool = True
    #: Rounds in which only a sample of the nodes trains.
    participation: bool = False
    #: Links that drop out of a fixed graph, for a rule that takes no other time-varying graph.
    drop_out: bool = False
    #: Nodes that leave and return.
    changing_graph: bool = False
    stale_messages: bool = False

    def objection(self, run: Setup) -> str | None:
        """Why `run` does not suit and what to do about it, worded to follow the rule's name."""
        graph, optimizer = run.topology, run.optimizer
        if not (self.time_varying or (without_drop_out(graph) if self.drop_out else graph).period == 1):
            return f"needs fixed neighbours, but {graph.name!r} is time-varying. Use a fixed graph, or the rule 'dsgd'."
        if not (self.unbalanced or graph.is_doubly_stochastic):
            return f"needs a doubly stochastic matrix, but the rows of {graph.name!r} do not sum to 1. Use 'push-sum'."
        if not (self.directed or graph.is_symmetric):
            return f"needs an undirected graph, but {graph.name!r} is directed. Use one such as 'ring', or 'push-sum'."
        if self.optimizer != "any" and not optimizer.is_sgd:
            return f"needs torch.optim.{self.optimizer}, not {optimizer.name}. Use that, or the rule 'auto' or 'dsgd'."
        if self.optimizer == "SGD without momentum" and any(optimizer.momentum):
            return "has its own momentum and needs an optimizer without. Set momentum=0 there, and beta on the rule."
        if not (self.local_steps or run.local_steps == 1):
            return "exchanges at every step. Set local_steps=1, or use the rule 'dsgd' or 'relay'."
        if not (self.averaging_rate or run.averaging_rate == 1):
            return "takes no averaging rate. Leave averaging_rate at 1."
        if not (self.participation or run.participants is None):
            return "needs every node in every round. Leave participation at 1, or use the rule 'fedavg'."
        if run.graph_may_change and not self.changing_graph:
            return "cannot go on when nodes leave or return. Leave on_failure at 'stop', or use 'auto' or 'dsgd'."
        if run.max_staleness and not self.stale_messages:
            return "needs each round's own messages. Leave max_staleness at 0, or use the rule 'auto' or 'dsgd'."
        return None


class Algorithm(ABC):
    """An update rule. The strategy calls `setup` once, then `start`, then at each step `gradient_point` and `update`.

    With `local_steps` above 1, the steps between exchanges go to `local_update` instead.
    """

    #: Whether the rule moves the gradient's point, reads gradients, or steps anything but the model as it stands.
    #: Only rules that do not can serve a module with manual optimization.
    needs_gradients: bool = True
    #: Whether the nodes' float buffers are always combined too, as by the strategy's `mix_buffers`.
    mixes_buffers: bool = False
    #: Whether `pool_gradients` is called. The nodes are then one model, whose BatchNorm and buffers are pooled too.
    pools_gradients: bool = False
    #: Whether its sums keep to the graph's links. Otherwise they take any route.
    sums_along_graph: bool = False
    #: Whether that call needs each node's own gradient. Otherwise a process may give it one row, their weighted mean.
    needs_own_gradients: bool = False
    #: Whether BatchNorm takes its statistics from a batch that all nodes hold, and so needs no sums. Where the network
    #: cannot take that, a rule that pools gradients gets exact statistics, and any other is refused.
    uses_reference_batch: bool = False
    #: The fewest rows of that batch.
    reference_rows: int = 8
    #: Whether the rule gets the gradients unclipped, and carries out `Step.clipping` itself.
    clips_gradients: bool = False
    #: Whether an adaptive optimizer or BatchNorm on skewed data earns a warning that names `auto`.
    warns_of_skew: bool = True
    #: Whether a node that sits rounds out keeps its optimizer's state. Otherwise it starts afresh when it joins.
    keeps_optimizer_state: bool = True
    #: Whether the nodes are meant to lie far apart, as within a long round, so that this is no cause for a warning.
    drifts_by_design: bool = False
    suits: ClassVar[Suits] = Suits()

    @property
    def name(self) -> str:
        """What messages call the rule. A class attribute will do."""
        return type(self).__name__

    def for_run(self, run: Setup) -> "Algorithm":
        """Before `setup`, the rule that is to do the work: this one, unless it chooses among several."""
        return self

    def setup(self, run: Setup) -> Topology:
        """Refuse a run that does not suit the rule with a `UsageError`, and return the graph to talk over."""
        if objection := self.suits.objection(run):
            raise UsageError(f"The rule {self.name!r} {objection}")
        return run.topology

    def regroup(self, run: Setup) -> Topology:
        """The living nodes have changed, and are now numbered from 0 as a job of their own. `restart` follows."""
        return self.setup(run)

    def restart(self, step: Step) -> None:  # noqa: B027
        """Rebuild what depends on the graph. `step.link_state` is empty, and the nodes are not equal."""

    def settings(self) -> dict[str, Any]:
        """After `setup`, the plain values that define the rule. A checkpoint is resumed only with equal ones."""
        return {}

    def announcement(self) -> str | None:
        """After `setup`, a line that tells the user what the rule has chosen."""
        return None

    def caveats(self) -> list[str]:
        """After `setup`, warnings of what the rule cannot promise in this run."""
        return []

    def node_weights(self) -> tuple[float, ...] | None:
        """After `setup`, how much each node counts in the average model. None where they count equally."""
        return None

    def batch_multiple(self, node: int) -> int:
        """After `setup`, how many times the batch size this node draws, where the strategy makes the batches."""
        return 1

    def start(self, step: Step) -> None:  # noqa: B027
        """Fill `step.state` before the first step, when all nodes are equal. Not called on a resume."""

    def start_round(self, step: Step) -> None:  # noqa: B027
        """Before the first of a round's `local_steps` steps."""

    def local_update(self, step: Step) -> None:
        """A step of a round other than its last. It sends nothing."""
        step.local_step()

    def mix_buffers(self, step: Step, buffers: Tensor) -> Tensor:
        """After an exchange, the nodes' new float buffers [k, B], where those are mixed."""
        return step.links.mix(buffers)

    def gradient_point(self, step: Step) -> Tensor | None:
        """Where to take this step's gradient, as [k, D]; None for at `step.x`."""
        return None

    def local_gradient_point(self, step: Step) -> Tensor | None:
        """The same for a step that goes to `local_update`."""
        return None

    def training_pass(self, step: Step) -> AbstractContextManager[bool]:
        """Around each batch's forward and backward passes. Gives whether BatchNorm is to use its running statistics."""
        return nullcontext(False)

    def early_parts(self) -> Sequence[range]:
        """The groups of parameters for `pool_early`, in its order. A site calls that and the next only where it can."""
        return ()

    def before_last_pass(self, step: Step) -> None:  # noqa: B027
        """The step's last forward pass is about to begin, and `pool_gradients` will follow its backward pass."""

    def pool_early(self, step: Step, gradients: Sequence[Tensor]) -> None:  # noqa: B027
        """Inside that backward pass, the next part's gradients. What the rule leaves in them goes to `step.grad`."""

    def pool_gradients(self, step: Step) -> None:  # noqa: B027
        """Rewrite `step.grad` before the user's hooks and clipping see it."""

    @abstractmethod
    def update(self, step: Step) -> None:
        """Take the local step, exchange messages, and leave the new models in `step.x`."""

    def final_round(self, step: Step) -> None:
        """One gossip-only round after training. Its changes to `step.state` are dropped after the last round."""
        step.x.copy_(step.links.mix(step.x))
