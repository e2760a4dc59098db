"""The records are the source of the documented tables. Their figures are not judged here."""

from pathlib import Path

from litflock.scripts.benchmarks.like_pooled.record import read_record
from litflock.scripts.benchmarks.slow_links import __main__ as race
from litflock.scripts.benchmarks.slow_links import accuracy

DOCS = Path(__file__).parents[3] / "docs"


def test_a_contender_arrives_at_its_first_score_on_the_target():
    curves = {"quick": [[4.0, 10, 80.0], [8.0, 20, 85.0], [12.0, 30, 86.0]], "stuck": [[3.0, 10, 84.9]]}
    lines = race.table({name: {"curve": curve, "on_wire": 2e6} for name, curve in curves.items()}, 85.0).splitlines()
    assert lines[2:] == [
        "| quick | 8 s, at step 20 | 86.0% after 12 s | 2 MB |",
        "| stuck | No | 84.9% after 3 s | 2 MB |",
    ]


def test_the_documented_tables_are_the_records():
    page = (DOCS / "slow-links.md").read_text(encoding="utf-8")
    assert accuracy.table(read_record(DOCS / "figures/budget-accuracy.json")) in page
    runs = read_record(DOCS / "figures/slow-links.json")
    target = runs.pop("pooled") - 1
    assert race.table(runs, target) in page
