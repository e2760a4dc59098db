"""`litflock power profile`: one GPU's time and energy by batch size and power limit."""

from pathlib import Path
from typing import Any

from litflock.callbacks.energy.profiles import parse_profile, write_profile
from litflock.callbacks.energy.search import Search, mean_curve
from litflock.callbacks.energy.tuning import along, check_search_settings
from litflock.common.figures import save_figure
from litflock.common.options import checked_integer
from litflock.config.secrets import without_secrets
from litflock.outputs.folder import claimed, finished
from litflock.outputs.terminal import warn
from litflock.outputs.tracking import Tracker
from litflock.power.config import ProfileConfig, numbers
from litflock.power.figures import Drawn, curve_figure


def run(config: ProfileConfig) -> None:
    with claimed(config.out, finished("profile.json", unless=config.overwrite)) as out:
        _profile(config, out / "profile.json")


def _profile(config: ProfileConfig, result: Path) -> None:
    objective = config.aim.build()
    sizes = sorted({checked_integer("--batch_sizes", size, 1) for size in numbers("batch_sizes", config.batch_sizes)})
    limits = numbers("power_limits", config.power_limits)
    limits = check_search_settings(limits, config.pl_step, config.warmup_steps, config.profile_steps)
    config = config.replace(batch_sizes=sizes, power_limits=limits)

    from litflock.catalog import is_import_path
    from litflock.power.measuring import measure

    if config.data_dir and not is_import_path(config.dataset):
        warn(f"This command ignores --data_dir: it takes only the images' shape from {config.dataset}.")
    # Written after each batch size, so that an interruption loses little.
    header, rows = measure(config, lambda header, rows: write_profile(result, header, rows))
    profile = parse_profile({"format_version": 1, **header, "measurements": rows}, "new profile")
    (model,) = header["gpus"]
    drawn = []
    for size in sorted({row["batch_size"] for row in rows}):
        measured = along(profile.probes_for({"batch_size": size}), {model: 0}, model)
        curve = mean_curve(measured)
        chosen, top = curve[Search(list(curve), objective).choose(measured)], curve[max(curve)]
        drawn.append(Drawn(f"batch {size}", curve, chosen.power_limit))
        energy, time = chosen.energy / top.energy - 1, chosen.time / top.time - 1
        print(f"Batch {size}: {chosen.power_limit} W is best, for {energy:+.1%} energy and {time:+.1%} time")
    figure = result.with_suffix(".png")
    title = f"{without_secrets(config.arch)} on {model}"
    save_figure(curve_figure(drawn, objective.max_slowdown, title), figure)
    print(f"Wrote {result} and {figure}")
    with Tracker(config.settings(), "power-profile") as tracker:
        summary: dict[str, Any] = {"power/gpu": model, "power/idle_watts": header["idle_watts"]}
        tracker.log_summary(summary)
        tracker.log_table("power/curve", rows)
        tracker.log_figure("power/curve_figure", figure)
