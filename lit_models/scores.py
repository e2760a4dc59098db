"""The sums behind evaluation, as one torchmetrics metric."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import multiclass_stat_scores


class Scores(Metric):
    """Loss, top-1, top-5 and per-class accuracy of each evaluation loader.

    torchmetrics' accuracy classes must be told the class count. This reads it from the outputs, so any network will do.
    """

    full_state_update = False
    counts: Tensor
    loss_sums: Tensor

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        # Both gain a row per loader. A row of `counts` holds images, top-1 hits and top-5 hits, per class.
        self.add_state("counts", torch.zeros(0, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("loss_sums", torch.zeros(0), dist_reduce_fx="sum")

    def update(self, logits: Tensor, targets: Tensor, loss: Tensor, loader: int = 0) -> None:
        classes = logits.shape[1]
        top1, top5 = (
            multiclass_stat_scores(logits, targets, classes, average=None, top_k=min(k, classes), validate_args=False)
            for k in (1, 5)
        )
        hits, support = 0, 4
        self.counts = _added(self.counts, loader, torch.stack([top1[:, support], top1[:, hits], top5[:, hits]]))
        wide = torch.promote_types(loss.dtype, torch.float32)
        self.loss_sums = _added(self.loss_sums, loader, loss.detach().to(wide) * len(targets))

    def compute(self) -> list[dict[str, Tensor]]:
        """Per loader: `loss`, `acc`, `acc_top5`, and `class_accuracy`, which is NaN for a class with no image."""
        return [
            {
                "loss": loss_sum / images.sum(),
                "acc": top1.sum() / images.sum(),
                "acc_top5": top5.sum() / images.sum(),
                "class_accuracy": top1 / images,
            }
            for (images, top1, top5), loss_sum in zip(self.counts, self.loss_sums, strict=True)
        ]


def _added(rows: Tensor, index: int, value: Tensor) -> Tensor:
    """A copy of `rows` with `value` added to row `index`, grown with zeros where it is too short."""
    grown = [*rows, *[torch.zeros_like(value)] * (index + 1 - len(rows))]
    grown[index] = grown[index] + value
    return torch.stack(grown)
