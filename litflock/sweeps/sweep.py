"""`litflock sweep`: train over a grid of settings and compare the runs."""

import copy
import os
import shutil
from pathlib import Path
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.figures import save_figure
from litflock.common.formats import read_json, write_csv, write_json
from litflock.config.secrets import without_secrets
from litflock.launching.processes import RankError, run_on_ranks
from litflock.launching.world import count_cores
from litflock.outputs.folder import claimed
from litflock.outputs.terminal import print_table, warn
from litflock.outputs.tracking import Tracker
from litflock.runs.config import RunConfig
from litflock.runs.parts import DEFAULT_RULE, UNRECORDED_DEFAULT_RULE, gossip_defaults
from litflock.sweeps.cells import Cell, Machine, count_gpus
from litflock.sweeps.figures import cost_figures, sweep_figures
from litflock.sweeps.grid import Grid, SweepConfig
from litflock.sweeps.summary import cell_rows, over_seeds, printed_rows

SWEEP_FILE = "sweep.json"
SWEEP_VERSION = 1


def sweep(grid: Grid) -> None:
    config = SweepConfig.from_settings(grid.own)
    with claimed(config.out, keep={}) as folder:
        _Sweep(grid, config, folder).carry_out()


class _Sweep:
    def __init__(self, grid: Grid, config: SweepConfig, folder: Path) -> None:
        self.grid, self.config, self.folder, self.file = grid, config, folder, folder / SWEEP_FILE
        self.axes, self.settings = grid.public_axes, without_secrets(grid.fixed)
        earlier = self._earlier_sweep()
        self.default_rule = earlier.get("default_algorithm", UNRECORDED_DEFAULT_RULE) if earlier else DEFAULT_RULE
        self.cells = [Cell(point, grid, folder, self.default_rule) for point in grid.points()]
        self.jobs = [cell.config.job for cell in self.cells if cell.config is not None]
        if not self.jobs:
            raise UsageError(self.cells[0].reason)
        self.machine = self._machine(earlier["threads"] if earlier else None)
        self.shown_axes = {name: values for name, values in self.axes.items() if name != "seed"}

    def carry_out(self) -> None:
        told = [cell.config.unused() for cell in self.cells if cell.config is not None]
        for message in (message for message in told[0] if all(message in others for others in told)):
            warn(message)
        if self.config.overwrite and self.file.exists():
            if any(self.folder.glob("cells/*/config.yaml")):
                self._check_that_it_can_run()
            shutil.rmtree(self.folder / "cells", ignore_errors=True)
        for cell in self.cells:
            cell.load()
        if done := sum(cell.status == "ok" for cell in self.cells):
            print(f"{done} of {len(self.cells)} cells are finished already.")
        self._save_tables()
        for number, cell in enumerate(self.cells, 1):
            if cell.status == "pending":
                label = " ".join(f"{name}={value}" for name, value in cell.point.items())
                print(f"[{number}/{len(self.cells)}] {label}: ", end="", flush=True)
                cell.run(self.machine)
                print(cell.status.replace("_", " "), flush=True)
                self._save_tables()
        self._conclude()

    def _check_that_it_can_run(self) -> None:
        """Try one step of enough cells to see each value of the grid at work.

        A cell may fail for lack of memory, or as an impossible pair. But a value that is a mistake in all its cells is
        misspelt, and would cost the earlier sweep.
        """
        print("Trying the new settings before the earlier sweep is replaced.", flush=True)
        trials = copy.deepcopy(self.cells)
        working: set[str] = set()
        for cell in trials:
            if cell.config and not cell.values <= working and cell.can_start(self.machine):
                working |= cell.values
        for cell in trials:
            for value in cell.values - working:
                if not working or all(other.is_users_mistake for other in trials if value in other.values):
                    raise UsageError(f"{cell.name}: {cell.reason} The sweep in {self.folder} is as it was.")

    def _earlier_sweep(self) -> dict[str, Any] | None:
        """The sweep that this one continues. Refuses to mix in cells with other settings."""
        if not self.file.exists() or self.config.overwrite or not any(self.folder.glob("cells/*/config.yaml")):
            return None
        earlier = read_json(self.file, "sweep file", version=SWEEP_VERSION)
        implied = gossip_defaults(earlier.get("default_algorithm", UNRECORDED_DEFAULT_RULE))
        before = {**implied, **without_secrets(earlier["settings"]), "threads": earlier["threads"]}
        now = {**implied, **self.settings, "threads": self.config.threads or earlier["threads"]}
        free = {name for name, flag in RunConfig.flags().items() if flag.affects == "nothing"} - {"recipe"}
        for name in sorted((before.keys() | now.keys()) - free):
            if before.get(name) != now.get(name):
                raise UsageError(
                    f"{self.folder} holds a sweep with {name} {before.get(name, 'not set')}, which is now "
                    f"{now.get(name, 'not set')}. Choose another --out, or replace it with --overwrite."
                )
        return earlier

    def _machine(self, earlier_threads: int | None) -> Machine:
        cores, oversubscribe = count_cores(), self.config.oversubscribe
        widest = max((job.devices for job in self.jobs if oversubscribe or job.devices <= cores), default=1)
        allowed = os.environ.get("OMP_NUM_THREADS", "")
        fitting = min(cores // widest, int(allowed) if allowed.isdigit() else cores)
        threads = self.config.threads or earlier_threads or max(1, fitting)
        # In another process, so that this one holds neither torch nor a GPU while the cells run.
        gpus = 0 if all(job.accelerator == "cpu" for job in self.jobs) else run_on_ranks(count_gpus, 1)
        return Machine(cores=cores, gpus=gpus, threads=threads, oversubscribe=oversubscribe)

    def _save_tables(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        cells = cell_rows(self.cells, self.axes)
        rows = over_seeds(cells, list(self.shown_axes))
        content = {"grid": self.axes, "settings": self.settings, "threads": self.machine.threads}
        content |= {"default_algorithm": self.default_rule, "rows": rows, "cells": cells}
        write_json(self.file, content, version=SWEEP_VERSION)
        write_csv(self.folder / "sweep.csv", rows)
        write_csv(self.folder / "cells.csv", cells)
        return cells, rows

    def _conclude(self) -> None:
        cells, rows = self._save_tables()
        unfinished = [cell for cell in self.cells if cell.status != "ok"]
        if len(unfinished) == len(self.cells):
            first = unfinished[0]
            if first.is_users_mistake or first.status == "unavailable":
                raise UsageError(f"No cell finished. {first.name}: {first.reason}")
            raise RankError(f"No cell finished. {first.reason} See {first.folder.path / 'log.txt'}.")
        drawn = (rows, self.shown_axes) if self.shown_axes else (over_seeds(cells, ["seed"]), self.axes)
        figures = sweep_figures(*drawn) | cost_figures(self.cells, list(self.shown_axes))
        for name, figure in figures.items():
            save_figure(figure, self.folder / f"{name}.png")
        print_table(printed_rows(rows, list(self.shown_axes)), text_columns=len(self.shown_axes) + 1)
        for cell in unfinished:
            print(f"{cell.name}: {cell.reason}")
        if any(cell.results and not cell.results["latency"] for cell in self.cells):
            print("Cells without times had only warm-up steps. Run them for longer, or lower --latency_warmup_steps.")
        print(f"Results are in {self.folder}.")

        settings = {"wandb_group": self.folder.resolve().name, **self.grid.fixed, **self.config.settings()}
        with Tracker({**settings, "grid": self.axes}, "sweep") as tracker:
            tracker.log_table("sweep/summary", rows)
            tracker.log_table("sweep/cells", cells)
            for name in figures:
                tracker.log_figure(f"sweep/{name}_figure", self.folder / f"{name}.png")
