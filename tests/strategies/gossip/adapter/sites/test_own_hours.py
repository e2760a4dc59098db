"""Sites come and go during one run, as real processes."""

import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
import torch
from commands import until
from ranks import CONTEXT  # noqa: F401 (It has the fork server load torch.)

from litflock.scripts.benchmarks.sites import job
from litflock.scripts.benchmarks.sites.chaos import chaos_round
from litflock.scripts.benchmarks.sites.processes import Sites

pytestmark = pytest.mark.slow
PACE = 0.05


class Run(Sites):
    def __init__(self, names, listeners, **options):
        super().__init__(Path.cwd(), names, listeners)
        self.options = options

    def begin(self, *names, silence=30.0, **options):
        for name in names:
            self.start(name, job.train, PACE, silence, self.options | options)

    def steps(self, name):
        return job.steps_of(self.root / name)

    def train_together(self, *names, steps=3):
        """Until these sites, and no others, have taken some more steps."""
        before = {name: len(self.steps(name)) for name in names}

        def have_trained():
            assert all(self.processes[name].is_alive() for name in names), "\n".join(map(self.log_of, names))
            return all([s.present for s in self.steps(n)[before[n] :]].count(len(names)) >= steps for n in names)

        until(have_trained)

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()
        for name in names:
            self.processes[name].join()

    def says(self, name, *one_of):
        until(lambda: any(text in self.log_of(name) for text in one_of) or not self.processes[name].is_alive())
        assert any(text in self.log_of(name) for text in one_of), self.log_of(name)

    def finish(self, *names):
        (self.root / names[0] / "stop").touch()
        until(lambda: not any(self.processes[name].is_alive() for name in names))
        results = [self.result_of(name) for name in names]
        assert all(results), "\n".join(map(self.log_of, names))
        assert len({(each["steps"], each["checksum"], each["scores"]["acc"]) for each in results}) == 1
        assert results[0]["scores"]["sites/unequal_checksums"] == 0
        return results[0]

    def saved_step(self, name):
        return torch.load(self.root / name / "saved/last.ckpt", weights_only=True)["global_step"]


def test_sites_start_late_return_are_added_and_removed_and_then_all_resume_from_the_newest_state():
    with closing(Run(["bergen", "oslo", "tromso"], ["oslo"], workers=1)) as run:
        run.begin("oslo", "bergen")
        run.train_together("oslo", "bergen")
        assert "Site oslo waits for tromso. 2 of 3 sites are here" in run.log_of("oslo")
        run.begin("tromso")
        run.train_together("oslo", "bergen", "tromso")

        # Its loader's worker outlives it, and must not keep its link or, further down, its port.
        run.kill("bergen")
        run.train_together("oslo", "tromso")
        assert "goes on with 2 sites, because bergen died" in run.log_of("tromso")
        run.begin("bergen")
        run.train_together("oslo", "bergen", "tromso")

        run.add("alta", listens=True)
        run.begin("alta")
        run.train_together("oslo", "bergen", "tromso", "alta")
        run.remove("tromso")
        run.train_together("oslo", "bergen", "alta", steps=20)
        # It hears the verdict, unless its links close first.
        run.says("tromso", "Site tromso waits, because", "Site tromso is left out of the run, because the roster")
        assert "tromso is not in the roster any more" in run.log_of("oslo") or "lacks the card" in run.log_of("oslo")
        shut_out = run.steps("tromso")[-1].number

        shutil.copy("oslo/saved/last.ckpt", "older.ckpt")
        until(lambda: run.saved_step("bergen") > torch.load("older.ckpt", weights_only=True)["global_step"])
        run.kill("oslo", "bergen", "alta")
        shutil.copy("older.ckpt", "oslo/saved/last.ckpt"), shutil.rmtree("alta/saved")
        newest, done = run.saved_step("bergen"), {name: len(run.steps(name)) for name in run.cards}
        run.begin("oslo", "bergen", "alta", min_nodes=3)
        run.train_together("oslo", "bergen", "alta")
        assert [run.steps(name)[count].number for name, count in done.items()] == [newest + 1] * 3
        assert run.finish("alta", "oslo", "bergen")["scores"]["acc"] > 0.8
        assert run.steps("tromso")[-1].number == shut_out

        checksums = {step.number: step.checksum for step in run.steps("oslo")[: done["oslo"]]}
        for name in "bergen", "alta":
            assert all(checksums.get(s.number, s.checksum) == s.checksum for s in run.steps(name)[: done[name]])


@pytest.mark.parametrize("rule", [{"algorithm": "diloco", "local_steps": 4}, {"algorithm": "auto:hops=1"}])
def test_under_other_rules_a_new_card_gets_in_and_a_frozen_site_returns_with_no_restart(rule):
    with closing(Run(["bergen", "oslo"], ["oslo"], **rule)) as run:
        run.begin("oslo", "bergen", silence=3.0)
        run.train_together("oslo", "bergen")
        run.add("alta")
        run.begin("alta", silence=3.0)
        run.train_together("oslo", "bergen", "alta", steps=6)
        os.kill(run.processes["bergen"].pid, signal.SIGSTOP)
        run.train_together("oslo", "alta")
        os.kill(run.processes["bergen"].pid, signal.SIGCONT)
        run.train_together("oslo", "bergen", "alta", steps=30)
        assert "It asks to be let in again" in run.log_of("bergen")
        assert run.finish("bergen", "oslo", "alta")["scores"]["acc"] > 0.8


def test_a_site_with_a_later_checkpoint_than_the_run_is_not_overwritten_by_it():
    with closing(Run(["bergen", "oslo"], ["oslo"], min_nodes=1, timeout=60)) as run:
        run.begin("oslo", "bergen")
        run.train_together("oslo", "bergen", steps=15)
        run.finish("oslo", "bergen")
        shutil.rmtree("oslo/saved"), Path("oslo/stop").unlink()
        checkpoint = torch.load("bergen/saved/last.ckpt", weights_only=True)
        torch.save({**checkpoint, "global_step": 10**6}, "bergen/saved/last.ckpt")
        run.begin("oslo")
        run.train_together("oslo")
        run.begin("bergen")
        run.says("bergen", "has a checkpoint of step 1000000, but the others are training at step")
        run.finish("oslo")
        assert run.saved_step("bergen") == 10**6


@pytest.mark.parametrize("seed", [1, 3])
def test_chaos(seed, tmp_path):
    _, faults = chaos_round(seed, tmp_path, silence=3.0)
    assert faults == [], "\n".join(log.read_text() for log in tmp_path.glob("*/log.txt"))
