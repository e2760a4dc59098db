import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import train_jobs
from ranks import free_port, run_ranks
from train_jobs import GOSSIP, TINY, fault, refusal, train, weights

import litflock.__main__
from litflock.launching.world import World
from litflock.runs.ordering import GlobalBatchSampler

EXACT = "--trainer.precision 64-true --epochs 2"


def assert_no_rank_lives(count):
    ids = [int(file.read_text()) for file in Path().glob("rank*.pid")]
    assert len(ids) == count
    for pid in ids:
        try:
            process = psutil.Process(pid)
            for _ in range(600):
                if process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], timeout=0.1)[1]:
                    break
            else:
                pytest.fail(f"process {pid} was left behind")
        except psutil.NoSuchProcess:
            pass


def command(*words):
    env = {**os.environ, "PYTHONPATH": str(Path(train_jobs.__file__).parent), "GLOO_SOCKET_IFNAME": "lo"}
    # The shell hands its process id on to the command.
    line = ["sh", "-c", 'JOB_PID=$$ exec "$@"', "sh", sys.executable, *words]
    return subprocess.run(line, env=env, capture_output=True, text=True, timeout=500)


@pytest.mark.parametrize("processes", [2, 3, 6])
def test_a_step_sees_the_same_samples_on_any_number_of_processes(processes):
    def batches(size, rank):
        sampler = GlobalBatchSampler(range(50), 12 // size, World(rank=rank, size=size), seed=1)
        sampler.set_epoch(2)
        return torch.tensor(list(sampler)).view(4, -1)

    assert torch.equal(torch.cat([batches(processes, rank) for rank in range(processes)], dim=1), batches(1, 0))
    assert len(batches(1, 0).unique()) == 48


@pytest.mark.parametrize("strategy", ["ddp", "burst --widths 2 1"])
def test_several_processes_train_the_model_of_one(strategy):
    alone = train(f"{TINY} {EXACT} --batch_size 14", "alone")
    together = train(f"{TINY} {EXACT} --batch_size 7 --devices 2 --strategy {strategy}")
    torch.testing.assert_close(weights("run"), weights("alone"), rtol=0, atol=1e-12)
    assert 0 < together["phase_seconds"]["communication"] < together["phase_seconds"]["training"]
    assert (together["processes"], together["consensus_accuracy"]) == (2, alone["consensus_accuracy"])


@pytest.mark.slow
def test_a_killed_rank_is_named_and_the_run_resumes_in_fewer_processes(capfd):
    flags = f"{GOSSIP} {EXACT} --algorithm qg-gutm"
    unbroken = train(flags, "unbroken")
    with pytest.raises(SystemExit) as stop:
        train(f"{flags} --devices 3 {fault(5, 'self SIGKILL', rank=1)}")
    assert stop.value.code == 1 and "Rank 1 was killed" in capfd.readouterr().err
    assert_no_rank_lives(3)
    results = train(f"{flags} --resume")
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=1e-12)
    assert (results["resumed_at_step"], results["bytes_sent"]) == (3, unbroken["bytes_sent"])


def test_a_mistake_is_told_once_however_many_ranks_find_it(capfd):
    assert refusal(capfd, f"train {GOSSIP} --devices 2 --algorithm qg-gutm --scaling 0.5").count("litflock:") == 1


def test_a_crash_is_told_with_its_ranks_traceback(capfd):
    with pytest.raises(SystemExit):
        train(f"{TINY} --devices 2 {fault(1, rank=1)}")
    said = capfd.readouterr().err
    assert "Rank 1 failed" in said and "the planned fault" in said
    assert_no_rank_lives(2)


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
@pytest.mark.parametrize("devices", [1, 2])
def test_a_signal_ends_the_job_with_its_status(monkeypatch, name, status, devices):
    monkeypatch.setenv("JOB_PID", str(os.getpid()))
    with pytest.raises(SystemExit) as stop:
        train(f"{GOSSIP} --epochs 100000 --devices {devices} {fault(1, f'job {name}')}")
    assert stop.value.code == status and not Path("run/results.json").exists()
    if devices > 1:
        assert_no_rank_lives(2)


@pytest.mark.slow
def test_ranks_end_when_the_command_is_killed():
    flags = f"{GOSSIP} --epochs 100000 --devices 2 {fault(1, 'job SIGKILL')}"
    assert command("-m", "litflock", "train", *shlex.split(flags)).returncode == -9
    assert_no_rank_lives(2)


@pytest.mark.slow
def test_torchrun_restarts_the_job_from_its_checkpoint():
    flags = f"{GOSSIP} {EXACT}"
    train(flags, "unbroken")
    # Forked from an agent that has imported everything, four workers start in the time of one.
    agent = "import litflock.runs.training, torch.distributed.run as torchrun; torchrun.main()"
    torchrun = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    job = f"train {flags} --out run {fault(5, 'self SIGKILL', rank=1)}"
    script = ["--start-method", "fork", "--run-path", litflock.__main__.__file__]
    done = command("-c", agent, *torchrun.split(), *script, *shlex.split(job))
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("run/results.json").read_text())["resumed_at_step"] == 3
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=1e-12)


def several_jobs_in_one_group(folder):
    import torch.distributed as dist

    from litflock.common.errors import UsageError
    from litflock.runs import run
    from litflock.scripts.train import parse

    os.chdir(folder)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    steps = [
        run(parse(f"{flags} --epochs 1 --out {out}".split()))["steps"] for flags, out in [(TINY, "a"), (GOSSIP, "b")]
    ]
    # Two hosts: one with two processes, and one with a single process.
    os.environ.update(
        GROUP_WORLD_SIZE="2", GROUP_RANK="001"[rank], LOCAL_RANK="010"[rank], LOCAL_WORLD_SIZE="221"[rank]
    )
    steps.append(run(parse(f"{GOSSIP} --epochs 1 --out c".split()))["steps"])
    # The second host does not see the first one's disk, and learns the rule from it.
    run(parse(f"{GOSSIP} --algorithm dsgd --schedule constant --epochs 2 --out whole".split()))
    run(parse(f"{GOSSIP} --algorithm dsgd --schedule constant --epochs 1 --out d".split()))
    longer = f"{GOSSIP} --schedule constant --epochs 2 --resume --out {'dde'[rank]}"
    steps.append(run(parse(longer.split()))["steps"])
    run(parse(longer.split()))
    with pytest.raises(UsageError, match="and says why" if rank == 2 else "was started with --lr"):
        run(parse(f"{longer} --lr 0.7".split()))
    return steps, dist.is_initialized()


@pytest.mark.slow
def test_runs_share_a_process_group_on_equal_and_unequal_hosts(tmp_path):
    assert run_ranks(several_jobs_in_one_group, 3, tmp_path) == [([4, 3, 3, 6], True)] * 3
    assert torch.equal(weights("b"), weights("c"))
    assert torch.equal(weights("d"), weights("whole"))
