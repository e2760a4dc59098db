import base64
import copy
import csv
import json
import shutil
import statistics
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
from train_jobs import GOSSIP, TINY, refusal, train

from litflock.reports.comparisons import comparison_figures
from litflock.reports.runs import find_runs, group_runs
from litflock.runs.figures import run_figures
from litflock.scripts.cli import main

NAMES = ("<script>", "=1+1", "$a_$ & co")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href", "srcset", "action")]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three seeds of one setting under awkward names, another rule, and a run without gossip."""
    folder = tmp_path_factory.mktemp("runs")
    with mock.patch.dict("os.environ"):
        for seed, name in enumerate(NAMES):
            train(f"{GOSSIP} --epochs 2 --algorithm dsgd --seed {seed}", folder / name)
        train(f"{GOSSIP} --epochs 2 --algorithm qg-gutm --latency --latency_warmup_steps 1", folder / "deeper" / "gutm")
        train(f"{TINY} --epochs 1", folder / "pooled")
    return folder


@pytest.fixture(scope="module")
def report(runs, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    main(["report", str(runs), str(runs / "pooled"), "--out", str(out), "--title", "<b>mine</b>"])
    return out


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def test_the_page_stands_alone_and_shows_names_as_text(report):
    page = Page((report / "report.html").read_text())
    assert not page.tags & {"script", "b", "iframe"}
    assert {*NAMES, "<b>mine</b>"} <= set(page.texts)
    assert all(address.startswith("data:") for address in page.addresses)
    pictures = [
        ElementTree.fromstring(base64.b64decode(one.split(",")[1])) for one in page.addresses if "svg" in one[:20]
    ]
    assert len(pictures) >= 12
    assert 'alt="Step latency"' in (report / "report.html").read_text()


def test_seeds_are_summarised(runs, report):
    accuracies = [statistics.fmean(results_of(runs / name)["node_accuracy"]) for name in NAMES]
    cell = f"{statistics.fmean(accuracies):.2%} ± {100 * statistics.stdev(accuracies):.2f}"
    assert cell in Page((report / "report.html").read_text()).texts
    groups = group_runs(find_runs([str(runs)]))
    assert [(group.label, len(group.runs)) for group in groups] == [("dsgd", 3), ("qg-gutm", 1), ("single", 1)]
    line = comparison_figures(groups[:1])["accuracy_by_bytes"].axes[0].lines[0]
    assert line.get_xydata()[-1] == pytest.approx([results_of(runs / "=1+1")["bytes_sent"][0], np.mean(accuracies)])


def test_the_csv_has_each_run_once_and_no_formula(runs, report):
    with (report / "runs.csv").open(encoding="utf-8") as file:
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert rows.keys() == {"<script>", "'=1+1", "$a_$ & co", "deeper/gutm", "pooled"}
    assert float(rows["pooled"]["consensus_accuracy"]) == results_of(runs / "pooled")["consensus_accuracy"]
    assert rows["pooled"]["node_accuracy"] == ""


def test_energy_is_drawn_where_it_was_measured(runs):
    (group,) = group_runs(find_runs([str(runs / "=1+1")]))
    for record, joules in zip(group.runs[0].history, (30.0, 70.0), strict=True):
        record["metrics"]["energy/joules"] = joules
    assert comparison_figures([group])["accuracy_by_joules"].axes[0].lines[0].get_xdata().tolist() == [30, 70]


def test_many_nodes_and_classes_are_drawn(runs):
    results = copy.deepcopy(results_of(runs / "=1+1"))
    results["partition"] = {"classes": [f"${n}_$" for n in range(100)], "class_counts": np.ones((200, 100)).tolist()}
    results["graph"] |= {"nodes": 200, "links": [[node, (node + 1) % 200] for node in range(200)]}
    results["classes"], results["class_accuracy"] = ["$_$", "b"], [[None, 1.0]] * 200
    for figure in run_figures(results).values():
        figure.draw_without_rendering()
        assert figure.axes[0].has_data()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_names_as_text(report, tmp_path):
    flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    line = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", (report / "report.html").as_uri()]
    shown = subprocess.run(line, capture_output=True, text=True, timeout=300, check=True).stdout
    assert "<td>&lt;script&gt;</td>" in shown and "<script" not in shown


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no finished run"),
        ("{", "not valid JSON"),
        ('{"format_version": 9}', "Upgrade litflock"),
        ('{"format_version": 1}', "not from `litflock train`"),
        ('{"format_version": 1, "config": {}, "history": [{}]}', "not as `litflock train` wrote it"),
    ],
)
def test_a_folder_without_a_usable_run(capsys, content, message):
    Path("run").mkdir()
    if content:
        Path("run/results.json").write_text(content)
    assert message in refusal(capsys, "report run")
