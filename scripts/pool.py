"""`litflock pool`: run queued training jobs on warm workers."""

import codecs
import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer
from litflock.config.parser import CommandParser, command_parser
from litflock.launching.processes import MAX_PROCESSES
from litflock.launching.world import current_world
from litflock.outputs.terminal import quoted, warn
from litflock.pool.jobs import new_job
from litflock.pool.queue import ENDED, JOB_VERSION, Job, Queue
from litflock.pool.status import describe, table
from litflock.runs.flags import given_settings
from litflock.scripts.recipes import TRAINING
from litflock.scripts.subcommands import choose

POLL_SECONDS = 0.1
SUBMIT_USAGE = """usage: litflock pool submit DIR [JOB.yaml] [--wait] [flags of litflock train]

Queue a job and print its number. JOB.yaml is the same as --config JOB.yaml.
With --wait, show the job's output until it ends, and exit with status 1 unless it succeeds."""


def serve(argv: list[str]) -> None:
    """Keep one warm worker per device, and run the queue's jobs in order."""
    parser = _parser(serve)
    parser.add_argument("--devices", type=int | None, help="By default one per GPU, or 1. torchrun's count overrides.")
    parser.add_switch("drain", "Stop once the queue is empty.")
    config, world = parser.parse_args(argv), current_world()
    if config.devices is not None:
        checked_integer("--devices", config.devices, 1, MAX_PROCESSES)
    if world.launcher == "slurm":
        raise UsageError("A pool on several hosts starts with torchrun. Run one torchrun per host under srun.")
    if world.launcher and config.devices not in (None, world.local_size):
        warn(f"The pool ignores --devices {config.devices}: torchrun has started {world.local_size} workers here.")
    queue = Queue(config.dir, create=True) if world.rank == 0 else None
    with queue.serving() if queue else nullcontext():
        from litflock.pool import server

        server.serve(queue, config.devices, drain=config.drain)


def submit(argv: list[str]) -> None:
    """Queue a `litflock train` configuration."""
    if {"-h", "--help"} & set(argv):
        print(SUBMIT_USAGE)
        return
    folder, *flags = [word for word in argv if word != "--wait"] or ["-"]
    if folder.startswith("-"):
        raise UsageError("Name the pool's folder first: litflock pool submit DIR [flags of litflock train].")
    if not flags:
        raise UsageError("The job is empty. Give a YAML file or the flags of `litflock train` after the folder.")
    content = new_job(given_settings(flags if flags[0].startswith("-") else ["--config", *flags], TRAINING))
    queue = Queue(folder, create=True)
    job = queue.submit(content)
    print(job.number, flush=True)
    if not queue.is_served():
        print(f"No pool is serving yet. Start one with: litflock pool serve {quoted(queue.path)}", file=sys.stderr)
    if "--wait" in argv:
        _show_log(job, lambda: job.state()["state"] in ENDED)
        print(table([describe(job, served=True)]))
        if job.state()["state"] != "done":
            raise SystemExit(1)


def status(argv: list[str]) -> None:
    """List the jobs, with their figures or their errors."""
    parser = _parser(status)
    parser.add_argument("job", type=int | None, nargs="?", help="Only this job.")
    parser.add_switch("json", "Print everything known, as JSON.")
    config = parser.parse_args(argv)
    queue = Queue(config.dir)
    served = queue.is_served()
    jobs = [describe(job, served=served) for job in (queue.jobs() if config.job is None else [queue.job(config.job)])]
    if config.json:
        print(json.dumps({"format_version": JOB_VERSION, "serving": served, "jobs": jobs}, indent=1))
    else:
        print(f"The pool is {'serving' if served else 'not running'}.\n{table(jobs) if jobs else 'It has no jobs.'}")


def logs(argv: list[str]) -> None:
    """Print a job's output."""
    parser = _parser(logs)
    parser.add_argument("job", type=int, help="The job's number.")
    parser.add_switch("follow", "Go on until the job ends or the pool stops.")
    config = parser.parse_args(argv)
    queue = Queue(config.dir)
    job = queue.job(config.job)
    _show_log(job, lambda: not config.follow or job.state()["state"] in ENDED or not queue.is_served())
    if not job.log.exists():
        state = job.state()
        print(state.get("error") or f"Job {job.number} is {state['state']} and has no output.", file=sys.stderr)


def cancel(argv: list[str]) -> None:
    """Take a job out of the queue, or stop it if it runs."""
    parser = _parser(cancel)
    parser.add_argument("job", type=int, help="The job's number.")
    config = parser.parse_args(argv)
    queue = Queue(config.dir)
    job = queue.job(config.job)
    if (state := job.state()["state"]) in ENDED:
        raise UsageError(f"Job {job.number} has already ended ({state}), so there is nothing to cancel.")
    job.cancel_request.touch()
    while job.state()["state"] == "running" and queue.is_served():
        time.sleep(POLL_SECONDS)
    print(f"Job {job.number} is {describe(job, served=False)['state']}.")


def shutdown(argv: list[str]) -> None:
    """Stop the pool after its running job, and wait for that. Queued jobs stay for the next start."""
    parser = _parser(shutdown)
    parser.add_switch("now", "Stop the running job too. It continues from its checkpoint at the next start.")
    config = parser.parse_args(argv)
    queue = Queue(config.dir)
    if queue.is_served():
        (queue.stop_request if config.now else queue.shutdown_request).touch()
        if not config.now and (job := queue.next_job()) and job.state()["state"] == "running":
            print(f"Waiting for job {job.number} to end; --now would stop it.", flush=True)
    while queue.is_served():
        time.sleep(POLL_SECONDS)
    print("The pool is not running.")


ACTIONS = {action.__name__: action for action in (serve, submit, status, logs, cancel, shutdown)}


def main(argv: list[str]) -> None:
    summaries = {name: function.__doc__ or "" for name, function in ACTIONS.items()}
    action, flags = choose("litflock pool", summaries, argv, noun="action", operands="DIR ")
    if action:
        ACTIONS[action](flags)


def _parser(action: Callable[[list[str]], None]) -> CommandParser:
    parser = command_parser(f"pool {action.__name__}", action.__doc__ or "")
    parser.add_argument("dir", type=str, help="The pool's folder.")
    return parser


def _show_log(job: Job, is_over: Callable[[], bool]) -> None:
    decoder, position = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
    while True:
        over = is_over()
        if job.log.exists():
            with job.log.open("rb") as log:
                log.seek(position)
                while chunk := log.read(2**20):
                    print(decoder.decode(chunk), end="", flush=True)
                position = log.tell()
        if over:
            return
        time.sleep(POLL_SECONDS)
