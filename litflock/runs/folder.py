"""The files of one run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from litflock.common.atomic import scratch_files, write_text
from litflock.common.formats import read_json
from litflock.config.files import read_settings
from litflock.config.parser import CONFIG_VERSION
from litflock.config.secrets import name_without_secrets, without_secrets
from litflock.outputs.folder import FINISHED
from litflock.runs.parts import JobConfig

RESULTS_VERSION = 1
_UNFINISHED = "an unfinished run. Continue it with --resume, or pass --overwrite"


def files_to_keep(job: JobConfig, *, may_continue: bool = False) -> dict[str, str]:
    """What the job must not find in its folder."""
    return {} if job.overwrite or job.resume or may_continue else {"results.json": FINISHED, "last.ckpt": _UNFINISHED}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.results = self.path / "results.json"
        self.checkpoint = self.path / "last.ckpt"
        self.metrics = self.path / "metrics.csv"
        self.settings = self.path / "config.yaml"

    def read_results(self) -> dict[str, Any]:
        """Those of the first releases have secrets among their settings, which are left out here."""
        return public_results(read_json(self.results, "results file", version=RESULTS_VERSION))

    def predates_auto(self) -> bool:
        """Whether it holds a run that began when `dsgd` was the default rule. Those have no description."""
        return self.settings.exists() and "description" not in read_settings(self.settings, "saved configuration")

    def begin(self, settings: Mapping[str, Any], *, fresh: bool) -> None:
        """Record the settings. Called after the first step, so that a job that cannot run costs no earlier run."""
        header: dict[str, Any] = {"format_version": CONFIG_VERSION}
        if fresh or not self.predates_auto():
            header["description"] = "The settings of the run in this folder"
        stale = [self.results, self.checkpoint, self.metrics] if fresh else []
        for file in [*stale, *scratch_files(self.checkpoint)]:
            file.unlink(missing_ok=True)
        kept = {name: value for name, value in settings.items() if name not in ("resume", "overwrite", "recipe")}
        text = yaml.safe_dump(header | kept, sort_keys=False, allow_unicode=True)
        # A resume needs the secrets, so this one file has them.
        write_text(self.settings, text, private=without_secrets(kept) != kept)


def public_results(results: Mapping[str, Any]) -> dict[str, Any]:
    """Without secrets in the parts that hold settings."""
    settings = {key: results[key] for key in ("config", "algorithm_settings") if key in results}
    hidden = without_secrets(settings)
    if isinstance(config := hidden.get("config"), dict) and hidden != settings:
        config |= {name: name_without_secrets(config[name]) for name in ("out", "wandb_name") if config.get(name)}
    return {**results, **hidden}
