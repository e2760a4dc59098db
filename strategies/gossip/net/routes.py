"""One round's mixing matrix as one process sees it: what it sends, what it receives, and the weighted sums."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag

# Above this share of non-zero weights, a dense product is the faster one.
_DENSE_SHARE = 0.4


class Route:
    """One mixing matrix as one process sees it. The rows that it mixes are its own, then those received."""

    def __init__(self, matrix: csr_array, ranks: np.ndarray, rank: int, device: torch.device) -> None:
        """`ranks` has the process of each of the matrix's nodes, and `rank` is this one."""
        self._ranks, self._rank, self._device = ranks, rank, device
        held = np.flatnonzero(ranks == rank)
        incoming = csr_array(matrix[held]).sorted_indices()
        outgoing = csr_array(matrix.T.tocsr()[held]).sorted_indices()
        owner = np.repeat(np.arange(len(held)), np.diff(outgoing.indptr))
        leaves = outgoing.indices != held[owner]
        self._held = held
        self._owner = owner[leaves]
        self._peer = outgoing.indices[leaves]
        self.owner, self.peer = self._tensor(self._owner), self._tensor(self._peer)
        self.out_degree = np.bincount(self._owner, minlength=len(held))

        #: The rows that each other rank needs, and how many come from each.
        self.send_rows = {rank: self._tensor(np.unique(self._owner[links])) for rank, links in self._by_rank().items()}
        remote = np.setdiff1d(incoming.indices, held)
        remote = remote[np.argsort(ranks[remote], kind="stable")]
        senders, counts = np.unique(ranks[remote], return_counts=True)
        self.receive_counts = dict(zip(senders.tolist(), counts.tolist(), strict=True))
        self.rows = len(held) + len(remote)

        row_of = np.zeros(len(ranks), dtype=np.int64)
        row_of[np.concatenate([held, remote])] = np.arange(self.rows)
        self._weights = csr_array((incoming.data, row_of[incoming.indices], incoming.indptr), (len(held), self.rows))
        self._columns, self._starts = self._tensor(self._weights.indices), self._tensor(incoming.indptr[:-1])
        self._dense = incoming.nnz > _DENSE_SHARE * len(held) * self.rows
        self._cast: dict[tuple[torch.dtype, bool], Tensor] = {}

    def weigh(self, rows: Tensor) -> Tensor:
        """The weighted sums of `rows`, for the nodes held. No setting of torch lowers their precision."""
        # In 16 bits the weights would not add up to 1, and the models would grow or shrink at every step.
        table = rows.reshape(self.rows, -1).to(torch.promote_types(rows.dtype, torch.float32))
        dense = self._dense and not _products_are_rounded(table)
        if (table.dtype, dense) not in self._cast:
            self._cast[table.dtype, dense] = self._tensor(
                self._weights.toarray() if dense else self._weights.data, table.dtype
            )
        weights = self._cast[table.dtype, dense]
        if dense:
            mixed = weights @ table
        else:
            mixed = embedding_bag(self._columns, table, self._starts, mode="sum", per_sample_weights=weights)
        return mixed.to(rows.dtype).view(-1, *rows.shape[1:])

    @cached_property
    def pairing(self) -> tuple[dict[int, Tensor], Tensor]:
        """For `swap`: the links to each other rank, and where each link's reply lies among own and received rows."""
        nodes, own, count = len(self._ranks), self._held[self._owner], len(self._owner)
        replies = np.searchsorted(own * nodes + self._peer, self._peer.astype(np.int64) * nodes + own)
        by_rank = self._by_rank()
        for links in by_rank.values():
            # The other side sends in its own order: by its node, then by ours.
            replies[links[np.lexsort((own[links], self._peer[links]))]] = np.arange(count, count + len(links))
            count += len(links)
        return {rank: self._tensor(links) for rank, links in by_rank.items()}, self._tensor(replies)

    def _by_rank(self) -> dict[int, np.ndarray]:
        ranks = self._ranks[self._peer]
        return {rank: np.flatnonzero(ranks == rank) for rank in np.unique(ranks).tolist() if rank != self._rank}

    def _tensor(self, values: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        """A graph that changes makes a route at every step, so the host must not wait for the copy."""
        device, on_host = self._device, torch.tensor(values, dtype=dtype, device="cpu")
        return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)


def _products_are_rounded(table: Tensor) -> bool:
    """Whether a matrix product may first round to TF32 or to 16 bits, in which a small update vanishes."""
    backend: Any = torch.backends.mkldnn if table.is_cpu else torch.backends.cuda
    is_lowered = backend.matmul.fp32_precision not in ("none", "ieee") or torch.is_autocast_enabled(table.device.type)
    return table.dtype == torch.float32 and is_lowered
