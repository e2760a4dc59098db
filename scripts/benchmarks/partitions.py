"""The skew of `dirichlet_partition` on Fashion-MNIST beside the papers' code's, and its time in the hard cases."""

import time

import numpy as np

from litflock.datamodules import FashionMNISTDataModule
from litflock.datamodules.partitioners import class_counts, dirichlet_partition, skew

SEEDS = range(20)
#: The partition code of Aketi, Hashemi and Roy (2023) on 16 nodes, as the mean and standard deviation over 20 seeds.
PAPERS = {
    1: "0.298 ± 0.020 | 0.378 ± 0.025 | 8.3 ± 0.3",
    0.1: "0.537 ± 0.038 | 0.662 ± 0.018 | 4.2 ± 0.3",
    0.01: "0.731 ± 0.055 | 0.788 ± 0.020 | 2.3 ± 0.2",
}
HARD_CASES = ((100, 0.1), (1_000, 0.0001), (60_000, 0.0001))


def main() -> None:
    labels = FashionMNISTDataModule().train_labels.numpy()
    for alpha, published in PAPERS.items():
        found = np.array([skew(class_counts(labels, dirichlet_partition(labels, 16, alpha, seed))) for seed in SEEDS])
        columns = zip(found.mean(axis=0), found.std(axis=0, ddof=1), (3, 3, 1), strict=True)
        ours = " | ".join(f"{mean:.{places}f} ± {spread:.{places}f}" for mean, spread, places in columns)
        print(f"| {alpha} | Ours | {ours} |\n| | The papers' | {published} |")
    for nodes, alpha in HARD_CASES:
        started = time.perf_counter()
        sizes = [len(shard) for shard in dirichlet_partition(labels, nodes, alpha)]
        seconds = time.perf_counter() - started
        print(f"{nodes:,} nodes at α = {alpha}: {seconds:.2f} s, {sum(sizes):,} samples, smallest node {min(sizes)}")


if __name__ == "__main__":
    main()
