"""The round that all rules with a server share: local steps, an upload, the server's step and a download."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litflock.common.options import checked_switch
from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.algorithms.compression import CODECS, build_codec
from litflock.strategies.gossip.algorithms.federated.checks import refuse_drop_out
from litflock.strategies.gossip.algorithms.federated.topologies import Unlinked
from litflock.strategies.gossip.algorithms.precision import wide_dtype
from litflock.strategies.gossip.graphs import Topology


@dataclass(kw_only=True, eq=False)
class ServerRule(Algorithm):
    """Each client goes from the server's model φ to θᵢ and sends Δᵢ = φ − θᵢ. The server steps φ with the mean Δ.

    A subclass overrides `local_update` to change the clients' gradients, or `server_step` to change the server's.
    No process is the server: each keeps a copy of its state in `step.shared`, where φ is "model".

    Args:
        weighted: Weight the mean by the clients' sample counts. Otherwise all clients count equally.
        compression: How a client codes Δᵢ: "quantized" (`bits` bits a value), "sign", "top-k" (a `fraction` of the
            values) or "sparse" (the largest value of each `group`).
        error_feedback: A client adds what the code left out to its next Δᵢ, at the cost of one stored model.
    """

    needs_gradients = False
    mixes_buffers = True
    keeps_optimizer_state = False
    drifts_by_design = True
    suits = Suits(unbalanced=True, averaging_rate=False, participation=True, changing_graph=True)

    weighted: bool = True
    compression: str | None = None
    bits: int | None = None
    fraction: float | None = None
    group: int | None = None
    error_feedback: bool = True

    def __post_init__(self) -> None:
        checked_switch("weighted", self.weighted)
        checked_switch("error_feedback", self.error_feedback)
        options = {"bits": self.bits, "fraction": self.fraction, "group": self.group}
        self.codec = build_codec(self.compression, among=tuple(CODECS), **options)

    def setup(self, run: Setup) -> Topology:
        nodes = super().setup(run).nodes
        refuse_drop_out(self.name, run)
        counts = np.array(run.sample_counts if self.weighted and run.sample_counts else [1] * nodes, dtype=np.float64)
        #: Each client's share of all samples.
        self._shares = counts / counts.sum()
        self._local_steps = run.local_steps
        self._samples_clients = run.participants is not None
        self._has_exchanged = self._has_closed = False
        return Unlinked(nodes, has_server=True)

    def settings(self) -> dict[str, Any]:
        coding = {**self.codec.settings(), "error_feedback": self.error_feedback} if self.codec else {}
        return {"weighted": self.weighted, **coding}

    def node_weights(self) -> tuple[float, ...] | None:
        return tuple(self._shares.tolist()) if np.ptp(self._shares) else None

    def start(self, step: Step) -> None:
        # A server's small steps would vanish in a 16-bit model.
        step.shared["model"] = step.x[0].to(wide_dtype(step.x), copy=True)
        if self.codec and self.error_feedback:
            step.state["unsent"] = torch.zeros_like(step.x)

    def start_round(self, step: Step) -> None:
        # Otherwise the rows hold φ already, along with whatever the module has done to it since, such as clamping.
        if self._samples_clients:
            step.x.copy_(step.shared["model"])

    def update(self, step: Step) -> None:
        self.local_update(step)
        self.server_step(step, self._mean_change(step))
        self._send_model(step)

    def server_step(self, step: Step, change: Tensor) -> None:
        """Move `step.shared["model"]` in place, given the mean Δ as [D]."""
        step.shared["model"].sub_(change)

    def final_round(self, step: Step) -> None:
        """Close a round that the run's end cut short with the plain mean, which is the model that was validated."""
        if step.index % self._local_steps and not self._has_closed:
            step.shared["model"].sub_(step.links.upload(self._changes(step), self._shares).mean)
            self._send_model(step)
        self._has_closed = True

    def mix_buffers(self, step: Step, buffers: Tensor) -> Tensor:
        if not self._has_exchanged:
            return buffers
        self._has_exchanged = False
        # A mean in float64 leaves a constant buffer, such as a table of positions, exactly as it is.
        widen = Tensor.float if buffers.is_mps else Tensor.double
        mean = step.links.upload(buffers, self._shares, widen).mean.to(buffers.dtype)
        step.links.download(mean)
        return mean.expand_as(buffers)

    def _changes(self, step: Step) -> Tensor:
        return step.shared["model"].to(step.x.dtype) - step.x

    def _mean_change(self, step: Step) -> Tensor:
        changes = self._changes(step)
        codec = self.codec
        if codec is None:
            return step.links.upload(changes, self._shares).mean
        if self.error_feedback:
            changes = step.state["unsent"].add_(changes)
        uploads = step.links.upload(codec.encode(changes), self._shares, lambda rows: codec.decode(rows, like=step.x))
        if self.error_feedback:
            changes.sub_(uploads.own)
        return uploads.mean

    def _reply(self, step: Step) -> Tensor:
        return step.shared["model"]

    def _send_model(self, step: Step) -> None:
        step.links.download(self._reply(step).to(step.x.dtype))
        step.x.copy_(step.shared["model"])
        self._has_exchanged = True
