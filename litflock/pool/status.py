"""What `litflock pool status` shows."""

from typing import Any

from litflock.common.errors import UsageError
from litflock.config.secrets import shown, without_secrets
from litflock.pool.queue import Job

#: Heading, key among the results, and format.
FIGURES = (
    ("accuracy", "consensus_accuracy", ".1%"),
    ("ms/step", "foreground_ms_per_step", ",.1f"),
    ("idle ms", "idle_ms_per_step", ",.1f"),
    ("device-ms", "device_ms_per_step", ",.1f"),
    ("bg images", "background_images_per_step", ",.1f"),
)


def describe(job: Job, *, served: bool) -> dict[str, Any]:
    state = {key: value for key, value in job.state().items() if key != "format_version"}
    if state["state"] == "running" and not served:
        state["state"] = "cancelled" if job.cancel_request.exists() else "interrupted"
    try:
        content = job.read()
    except UsageError:
        return {"job": job.number, "name": "?", **state}
    settings = without_secrets(content["settings"])
    if "error" in state:  # The first releases stored it as it was.
        state["error"] = shown(state["error"])
    name = " ".join(str(settings[key]).partition(":")[0] for key in ("strategy", "arch", "dataset") if key in settings)
    out = (
        job.folder.joinpath(content["directory"], str(content["settings"]["out"]))
        if "out" in settings
        else job.folder / "run"
    )
    return {"job": job.number, "name": name, "submitted_at": content.get("submitted_at"), "out": str(out), **state}


def table(jobs: list[dict[str, Any]]) -> str:
    rows = [["job", "state", *(heading for heading, _, _ in FIGURES), "what"]]
    for job in jobs:
        results = job.get("results") or {}
        figures = ["-" if results.get(key) is None else format(results[key], form) for _, key, form in FIGURES]
        rows.append([str(job["job"]), job["state"], *figures, job["name"]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, *(f"Job {job['job']} failed: {job['error']}" for job in jobs if job.get("error"))])
