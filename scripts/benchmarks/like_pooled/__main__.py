"""Pooled training beside auto, dsgd and relay. Trains the runs that the record lacks, then prints the tables."""

import statistics
import sys
from functools import partial
from pathlib import Path

from lightning.pytorch import seed_everything

from litflock.config.parser import command_parser
from litflock.scripts.benchmarks.like_pooled.cases import CASES, NO_GRAPH, OTHER_OPTIMIZERS, POOLED, VARIANTS, Case
from litflock.scripts.benchmarks.like_pooled.images import image_task
from litflock.scripts.benchmarks.like_pooled.record import DIVERGED, Record, Result, fill_record, markdown
from litflock.scripts.benchmarks.like_pooled.text import text_task
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process
from litflock.strategies import DivergedError, GossipStrategy


def train(case: Case, rule: str, seed: int, fortunes: Path) -> Result:
    """The score is the nodes' mean on the test set, with no final averaging: accuracy in percent, or loss."""
    seed_everything(seed, verbose=False)
    pooled = rule == POOLED
    module, data = text_task(fortunes, pooled) if case.is_text else image_task(case, seed, pooled)
    # One node that holds all the data is plain training, on the same kernels as the others.
    graph, algorithm = (None, "auto") if rule == NO_GRAPH else (case.graph, rule)
    strategy = GossipStrategy(1, algorithm="dsgd") if pooled else GossipStrategy(case.nodes, graph, algorithm)
    trainer = bare_trainer(strategy=strategy, max_epochs=case.epochs)
    try:
        trainer.fit(module, datamodule=data)
    except DivergedError:
        return DIVERGED
    sent = max(strategy.bytes_sent)
    trainer.test(module, datamodule=data, verbose=False)
    key, unit = ("test/loss", 1) if case.is_text else ("test/acc", 100)
    return {"score": round(unit * statistics.fmean(strategy.node_metrics[key]), 4), "bytes_sent": sent}


def cell(case: Case, rule: str, record: Record) -> str:
    """The mean over the seeds that were run, and their number where it is more than one."""
    scores = [record[name]["score"] for seed in case.seeds if (name := case.run_name(rule, seed)) in record]
    finite = [score for score in scores if score is not None]
    if not scores or finite != scores:
        return "diverged" if scores else ""
    mean = f"{statistics.fmean(finite):.{3 if case.is_text else 1}f}"
    return mean if len(scores) == 1 else f"{mean} ({len(scores)})"


def tables(record: Record) -> str:
    """In Markdown, for the cases in which `auto` has run."""
    rows, variants = [], []
    for case in CASES:
        if cell(case, "auto", record):
            setting = [case.network, case.optimizer, f"{case.graph} of {case.nodes}", case.label, str(case.epochs)]
            rows.append([*setting, *(cell(case, rule, record) for rule in case.rules)])
    for rule in filter(lambda rule: cell(VARIANTS, rule, record), VARIANTS.rules):
        own, plain = (
            record.get(VARIANTS.run_name(each, *VARIANTS.seeds), {}).get("bytes_sent") for each in (rule, "dsgd")
        )
        variants.append([f"`{rule}`", cell(VARIANTS, rule, record), f"{own / plain:.2f}" if own and plain else ""])
    optimizers = [
        [case.optimizer, case.label, *(cell(case, rule, record) for rule in case.rules)] for case in OTHER_OPTIMIZERS
    ]
    return "\n\n".join(
        [
            markdown(["Network", "Optimizer", "Graph", "Split", "Epochs", *CASES[0].rules], rows),
            markdown(["Rule", "Accuracy", "Busiest node's bytes, to `dsgd`'s"], variants),
            markdown(["Optimizer", "Split", "Pooled", "No graph", "`auto` on a ring"], optimizers),
        ]
    )


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark like_pooled", __doc__)
    parser.add_argument("--record", type=Path, default=Path("runs/like-pooled.json"), help="Keeps finished runs.")
    parser.add_argument("--only", type=str, nargs="*", default=["*"], help="Patterns such as 'auto/LeNet-5/*/seed1'.")
    parser.add_argument("--fortunes", type=Path, default=Path("data/fortunes"), help="One folder for each package.")
    config = parser.parse_args(argv)
    silence_process()
    runs = {
        case.run_name(rule, seed): partial(train, case, rule, seed, config.fortunes)
        for case in (*CASES, VARIANTS, *OTHER_OPTIMIZERS)
        for rule in case.rules
        for seed in case.seeds
    }
    print(tables(fill_record(config.record, runs, config.only)))


if __name__ == "__main__":
    main(sys.argv[1:])
