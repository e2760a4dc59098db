"""The limit that was there before always comes back."""

import ctypes
import io
import os
import signal
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import nvml_stand_in
import pytest
from energy_jobs import Job, fit, plugged_in
from ranks import run_ranks, start_ranks, stop_ranks

from litflock.callbacks import PowerLimitOptimizer
from litflock.scripts.cli import main
from litflock.strategies import PeerError

BEFORE, LOWERED = 260, 150


@pytest.fixture
def machine(tmp_path):
    return nvml_stand_in.create(tmp_path, {}, {"limit": 240})


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def limits(machine):
    return [gpu.limit for gpu in nvml_stand_in.gpus(machine)]


@contextmanager
def running_job(machine, ranks=1, then=lambda module: time.sleep(0.05), name="job"):
    """A job that has lowered its GPUs' limits, and trains until the file `NAME.stop` appears."""

    def at_step(module):
        Path(f"{name}.{module.global_rank}").touch()
        module.trainer.should_stop = Path(f"{name}.stop").exists()
        then(module)

    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job lacks
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup takes away
        options = {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "max_epochs": -1}
        trainer = fit([PowerLimitOptimizer(power_limits=[LOWERED])], Job(at_step=at_step), **options)
        Path(f"{name}.said").write_text("\n".join(trainer.said))

    started = start_ranks(plugged_in(Path.cwd(), job), ranks, env=machine)
    try:
        wait_for(lambda: all(Path(f"{name}.{rank}").exists() for rank in range(ranks)))
        yield [process for process, _ in started]
    finally:
        stop_ranks(started)


def finish(process, name):
    Path(f"{name}.stop").touch()
    process.join(200)
    return Path(f"{name}.said").read_text()


def restore(machine):
    def job():
        with redirect_stdout(io.StringIO()) as said, redirect_stderr(said), suppress(SystemExit):
            main(["power", "restore"])
        return said.getvalue()

    # The command looks at all GPUs, whichever are visible.
    return run_ranks(plugged_in(Path.cwd(), job), 1, env={**machine, "CUDA_VISIBLE_DEVICES": "1"})[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_after_a_signal(machine, number):
    with running_job(machine) as (process,):
        assert limits(machine) == [LOWERED, 240]
        os.kill(process.pid, number)
        process.join(200)
        assert process.exitcode is not None
    assert limits(machine) == [BEFORE, 240] and not list(Path("state").rglob("*.json"))


def test_sigterm_does_not_wait_for_the_end_of_a_long_step(machine):
    with running_job(machine, then=lambda module: time.sleep(500)) as (process,):
        process.terminate()
        wait_for(lambda: limits(machine)[0] == BEFORE)


def test_sigterm_reaches_a_rank_that_waits_in_c_for_a_lost_peer(machine):
    def wait_for_ever(module):
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        Path("waiting").touch()
        libc.pthread_mutex_lock(mutex)  # like a wait on a CUDA stream, no signal ends this

    with running_job(machine, then=wait_for_ever) as (process,):
        wait_for(Path("waiting").exists)
        time.sleep(0.2)
        process.terminate()
        wait_for(lambda: limits(machine)[0] == BEFORE)


def test_a_forked_workers_sigterm_leaves_the_limit(machine):
    def end_a_worker(module):
        if (worker := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        os.waitpid(worker, 0)
        Path(f"step{module.global_step}").touch()

    with running_job(machine, then=end_a_worker):
        wait_for(Path("step3").exists)
        assert limits(machine)[0] == LOWERED


@pytest.mark.slow
def test_under_gossip_a_rank_that_loses_its_peer_gives_its_card_back(machine):
    def job():
        def at_step(module):
            if module.global_rank == 1 and module.global_step == 3:
                os.kill(os.getpid(), signal.SIGKILL)

        with pytest.raises(PeerError):
            fit([PowerLimitOptimizer(power_limits=[LOWERED])], Job(at_step=at_step), devices=2, strategy="gossip")
        os._exit(0)  # so that nothing at exit can have done it

    started = start_ranks(plugged_in(Path.cwd(), job), 2, env=machine)
    try:
        started[0][0].join(200)
        assert started[0][0].exitcode == 0
    finally:
        stop_ranks(started)
    assert limits(machine) == [BEFORE, 240] and all(gpu.changes for gpu in nvml_stand_in.gpus(machine))


def test_a_rank_that_fails_restores_the_gpu_of_one_that_hangs(machine):
    def fail_or_hang(module):
        wait_for(Path("fail").exists)
        assert module.global_rank == 0
        time.sleep(500)

    with running_job(machine, ranks=2, then=fail_or_hang) as processes:
        assert limits(machine) == [LOWERED, LOWERED]
        Path("fail").touch()
        processes[1].join(200)
    assert limits(machine) == [BEFORE, 240]


def test_after_sigkill_the_command_restores_it(machine):
    with running_job(machine):
        assert "running job" in restore(machine)
    assert limits(machine)[0] == LOWERED
    assert "restored 260 W" in restore(machine) and limits(machine) == [BEFORE, 240]
    assert "Nothing to restore" in restore(machine)


def test_after_sigkill_the_next_run_restores_it(machine):
    with running_job(machine):
        pass
    with running_job(machine, name="next") as (process,):
        assert finish(process, "next") == ""
    assert limits(machine)[0] == BEFORE


def test_a_limit_set_since_the_kill_stands_and_a_broken_record_is_reported(machine):
    with running_job(machine):
        (record,) = Path("state").rglob("*.json")
    text = record.read_text()
    record.write_text(text[:20])
    assert record.name in restore(machine) and record.exists()
    record.write_text(text)
    nvml_stand_in.gpus(machine)[0].limit = 222
    assert "left at 222 W" in restore(machine) and limits(machine)[0] == 222 and not record.exists()


def test_a_second_job_leaves_the_limit_and_the_record_of_the_first(machine):
    with running_job(machine, name="first"):
        with running_job(machine, name="second") as (second,):
            assert "Another running job" in finish(second, "second")
        assert limits(machine)[0] == LOWERED
    restore(machine)
    assert limits(machine)[0] == BEFORE


def test_a_second_job_that_ends_last_does_not_bring_the_lowered_limit_back(machine):
    with running_job(machine, name="first") as (first,), running_job(machine, name="second") as (second,):
        finish(first, "first")
        finish(second, "second")
    assert limits(machine)[0] == BEFORE


def test_no_limit_is_changed_where_no_record_can_be_kept(machine):
    Path("state").write_text("a file where the folder belongs")
    with running_job(machine) as (process,):
        assert "LITFLOCK_STATE_DIR" in finish(process, "job")
    assert nvml_stand_in.gpus(machine)[0].changes == 0
