"""What the benchmark compares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from litflock.scripts.benchmarks.like_pooled.lion import Lion

POOLED, NO_GRAPH = "pooled", "no-graph"
#: None of these was used while the rule was designed.
SEEDS = (11, 12, 13)
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "Adam": partial(torch.optim.Adam, lr=0.002),
    "AdamW": partial(torch.optim.AdamW, lr=0.002, weight_decay=0.05),
    "Lion": partial(Lion, lr=0.0003),
    "Muon": partial(torch.optim.Muon, lr=0.01),
    "Adafactor": partial(torch.optim.Adafactor, lr=0.03),
}


@dataclass(frozen=True, kw_only=True)
class Case:
    """One row of the table."""

    network: str = "LeNet-5"
    optimizer: str = "Adam"
    graph: str = "ring"
    nodes: int = 16
    #: The Dirichlet partition's α. None splits the data evenly.
    alpha: float | None = 0.01
    epochs: int = 6
    seeds: tuple[int, ...] = SEEDS[:1]
    rules: tuple[str, ...] = (POOLED, "auto", "dsgd", "relay")

    @property
    def is_text(self) -> bool:
        return self.network == "transformer"

    @property
    def split(self) -> str:
        return "languages" if self.is_text else "even" if self.alpha is None else f"alpha{self.alpha:g}"

    @property
    def label(self) -> str:
        return self.split.replace("alpha", "α = ")

    def run_name(self, rule: str, seed: int) -> str:
        """Pooled training knows no graph and no split, so cases with one global batch share its run."""
        where = f"{self.nodes}" if rule == POOLED else f"{self.graph}{self.nodes}/{self.split}"
        return f"{rule}/{self.network}/{self.optimizer}/{self.epochs}epochs/{where}/seed{seed}"


_MAIN = [Case(optimizer=name, seeds=SEEDS) for name in ("SGD", "Adam", "AdamW")]
CASES = (
    *_MAIN,
    *(replace(case, epochs=20) for case in _MAIN),
    Case(nodes=8),
    Case(nodes=32),
    Case(graph="torus"),
    Case(alpha=0.1),
    Case(alpha=None),
    Case(alpha=None, optimizer="SGD"),
    Case(network="transformer", nodes=8, epochs=1),
)
#: For these, `auto` sums the gradients exactly.
OTHER_OPTIMIZERS = tuple(
    Case(network="perceptron", optimizer=name, alpha=alpha, epochs=3, rules=(POOLED, NO_GRAPH, "auto"))
    for name in ("Lion", "Muon", "Adafactor")
    for alpha in (0.1, 0.01)
)
#: Variants of `auto` on the Adam case: compressed messages, and each correction left out.
VARIANTS = Case(
    rules=(
        *("auto", "auto:bits=4", "auto:group=8"),
        *(f"auto:{correction}=false" for correction in ("gain", "damping", "brake", "second_moment")),
    )
)
