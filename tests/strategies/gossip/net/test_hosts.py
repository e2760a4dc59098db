"""Four hosts in network namespaces, each with its own torchrun."""

import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
from plain_gossip import assert_close, gossip, node_states

from litflock.scripts.benchmarks.hosts import can_make_hosts, hosts

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")

JOB = """
import json, os, time
from pathlib import Path
from plain_gossip import *

def module():
    return Classifier(lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 600), nn.Tanh(), nn.Linear(600, 3)))

def data():
    return DataLoader(images(16 * 60, 0), 4, shuffle=True)

class Meter(L.Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 75 and not Path("killed").exists():
            Path(f"waiting{trainer.global_rank}").touch()
            while trainer.global_rank == 2:
                time.sleep(1)
        if batch_idx == 0:
            self.before = self.sent()

    def on_train_epoch_end(self, trainer, pl_module):
        self.epoch = self.sent() - self.before

    def sent(self):
        return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())

if __name__ == "__main__":
    meter, saver = Meter(), L.pytorch.callbacks.ModelCheckpoint(".", "last", enable_version_counter=False)
    resume = "last.ckpt" if Path("last.ckpt").exists() else None
    options = dict(num_nodes=4, callbacks=[meter, saver], enable_checkpointing=True, ckpt_path=resume)
    trainer = gossip(module(), data(), strategy={"nodes": 4, "timeout": 120}, **options)
    rank = trainer.global_rank
    torch.save(node_states(trainer), f"nodes{rank}.pt")
    report = {"resumed": bool(resume), "interface": meter.epoch, "counted": trainer.strategy.bytes_sent[rank] / 2}
    Path(f"report{rank}.json").write_text(json.dumps(report))
"""


def kill_tree(process):
    if process.poll() is None:
        for member in (*process.children(recursive=True), process):
            member.kill()
        process.wait()


@pytest.mark.slow
def test_hosts_train_together_send_what_is_counted_and_recover_from_a_killed_host(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.modules["plain_gossip"].__file__).parent))
    # Else the surviving agents keep their old store's address to themselves, and the new agent waits for it.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    Path("job.py").write_text(JOB)
    with ExitStack() as stack:
        network, log = stack.enter_context(hosts(4)), stack.enter_context(Path("log").open("w"))

        def start(index):
            command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=4", "--max-restarts=3"]
            command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={network[0].address}:29400", "--rdzv-id=job"]
            command += [f"--rdzv-conf=is_host={int(index == 0)},keep_alive_interval=3,last_call_timeout=1"]
            command += [f"--local-addr={network[index].address}", "job.py"]
            agent = psutil.Popen(network[index].command(command), stdout=log, stderr=log)
            stack.callback(kill_tree, agent)
            return agent

        agents = [start(index) for index in range(4)]
        while not Path("waiting2").exists():
            assert all(agent.poll() is None for agent in agents), Path("log").read_text()
            time.sleep(0.2)
        Path("killed").touch()
        kill_tree(agents[2])
        agents[2] = start(2)
        assert [agent.wait(500) for agent in agents] == [0] * 4, Path("log").read_text()

    assert "because rank 2 (on " in Path("log").read_text()
    job = {}
    exec(JOB, job)
    unbroken = node_states(gossip(job["module"](), job["data"](), strategy={"nodes": 4}))
    for rank in range(4):
        report = json.loads(Path(f"report{rank}.json").read_text())
        assert report["resumed"]
        assert report["interface"] == pytest.approx(report["counted"], rel=0.1)
        assert_close(torch.load(f"nodes{rank}.pt", weights_only=True), unbroken)
