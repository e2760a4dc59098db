"""`--logger wandb`, for every command that trains or measures."""

import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from litflock.common.errors import UsageError
from litflock.common.formats import read_json, write_json
from litflock.config.fields import Config, flag, part
from litflock.config.secrets import without_secrets
from litflock.launching.world import current_world
from litflock.outputs.terminal import quoted

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger, WandbLogger
    from matplotlib.figure import Figure

RUN_FILE = "wandb_run.json"
RUN_FILE_VERSION = 1
CONNECT_SECONDS = 5

_OPEN: "list[Tracker]" = []


@dataclass(frozen=True, kw_only=True)
class TrackingConfig(Config):
    logger: str = flag("csv", "wandb adds to the files in --out.", choices=("csv", "wandb"))
    wandb_project: str | None = flag(None, "By default WANDB_PROJECT, or litflock.")
    wandb_entity: str | None = flag(None, "The team that owns the project.")
    wandb_group: str | None = flag(None, "Runs of one group are shown together.")
    wandb_name: str | None = flag(None, "By default the name of the --out folder.")


def tracking_part() -> Any:
    return part(TrackingConfig, "Tracking", affects="nothing", needs="logger=wandb")


class Tracker:
    """One wandb run, as a context manager. It does nothing without `--logger wandb`, or on ranks other than 0.

    Args:
        settings: The command's flags by name, which become the run's configuration, without their secrets.
        job_type: The command's name.
        resume: Continue the run that was last tracked under `--out`.
    """

    def __init__(self, settings: Mapping[str, Any], job_type: str, *, resume: bool = False) -> None:
        self.settings, self.job_type, self.resume = without_secrets(settings), job_type, resume
        self.config = TrackingConfig.from_settings(settings)
        self.active = self.config.logger == "wandb" and current_world().rank == 0
        self._folder = Path(settings.get("out") or ".").expanduser()
        self._run: Any = None
        self._logger: WandbLogger | None = None

    @property
    def loggers(self) -> "list[Logger]":
        """What a Trainer needs in order to log to this run."""
        if self._run is not None and self._logger is None:
            from litflock.outputs.wandb_logger import DiscreetWandbLogger

            self._logger = DiscreetWandbLogger(save_dir=self._folder, project=self._run.project, experiment=self._run)
            self._run.define_metric("trainer/global_step")
            self._run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
        return [self._logger] if self._logger else []

    def __enter__(self) -> "Tracker":
        if self.active:
            self._start()
            _OPEN.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._run is not None:
            import wandb

            self._run.finish(exit_code=0 if kind is None else 1)
            _OPEN.remove(self)
            if not _OPEN and wandb.run is None:
                # A rank that we started exits without Python's clean-up, and would leave wandb's service behind.
                wandb.teardown()
        self._run = self._logger = None

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._run is not None:
            self._run.log({**metrics, **({} if step is None else {"trainer/global_step": step})})

    def log_summary(self, values: Mapping[str, Any]) -> None:
        if self._run is not None:
            self._run.summary.update(dict(values))

    def log_settings(self, values: Mapping[str, Any]) -> None:
        """Put right the settings whose final value is known only once the job runs."""
        if self._run is not None:
            self._run.config.update(without_secrets(values), allow_val_change=True)

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if self._run is not None and rows:
            import wandb

            columns = list(dict.fromkeys(key for row in rows for key in row))
            cells = [[row.get(column) for column in columns] for row in rows]
            self._run.log({name: wandb.Table(columns=list(columns), data=cells, allow_mixed_types=True)})

    def log_figure(self, name: str, figure: "Figure | str | os.PathLike[str]") -> None:
        """Log a matplotlib figure, or an image file."""
        if self._run is not None:
            import wandb

            self._run.log({name: wandb.Image(os.fspath(figure) if isinstance(figure, os.PathLike) else figure)})

    def log_checkpoint(self, path: Path) -> None:
        """Keep the file as the next version of the run's model. It works offline too."""
        if self._run is not None:
            import wandb

            artifact = wandb.Artifact(f"model-{self._run.id}", type="model")
            artifact.add_file(os.fspath(path))
            self._run.log_artifact(artifact)

    def _start(self) -> None:
        import wandb

        run_file = self._folder / RUN_FILE
        # A wandb agent chooses the run's id; Lightning's logger would replace it.
        run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8]
        if self.resume and run_file.exists():
            run_id = read_json(run_file, "wandb run file", version=RUN_FILE_VERSION)["id"]
        write_json(run_file, {"id": run_id}, version=RUN_FILE_VERSION)
        mode = _usable_mode(self._folder)
        try:
            self._run = wandb.init(
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=self._folder,
                project=self.config.wandb_project or os.environ.get("WANDB_PROJECT") or "litflock",
                entity=self.config.wandb_entity,
                group=self.config.wandb_group or os.environ.get("WANDB_SWEEP_ID"),
                name=self.config.wandb_name or os.environ.get("WANDB_NAME") or self._folder.resolve().name,
                job_type=self.job_type,
                config=dict(self.settings),
                reinit="create_new",
                # wandb's record of the machine has the command line.
                settings=wandb.Settings(quiet=True, x_disable_meta=without_secrets(sys.argv) != sys.argv),
            )
        except wandb.Error as error:
            raise UsageError(
                f"wandb cannot start a run: {error} Check the --wandb flags, or use --logger csv."
            ) from None


def _usable_mode(folder: Path) -> Any:
    """wandb's own mode, unless that is online and cannot work."""
    import wandb

    settings = wandb.setup().settings
    mode = os.environ.get("WANDB_MODE") or settings.mode
    if mode == "disabled":
        return mode
    reason = "as it is set to" if mode in ("offline", "dryrun") else _why_not_online(settings.base_url)
    if reason is None:
        return "online"
    runs = f"{quoted(folder / 'wandb')}/offline-run-*"
    print(f"wandb runs offline, {reason}. Upload with: wandb sync {runs}", file=sys.stderr)
    return "offline"


def _why_not_online(server: str) -> str | None:
    import urllib.error
    import urllib.request

    import wandb

    if not wandb.login(prompt=False, verify=False):
        return "as nobody is logged in (`wandb login`)"
    try:
        # wandb itself would keep trying for minutes.
        urllib.request.urlopen(server, timeout=CONNECT_SECONDS).close()
    except urllib.error.HTTPError:
        return None
    except OSError:
        return f"as {urlsplit(server).netloc.rpartition('@')[2]} cannot be reached"
    return None
