"""The small jobs that wrote the folders `tests/data/format_N`. Each writes into the working folder.

Run in an empty folder with a release importable, this module writes that release's files for the jobs that it is given.
"""

import shlex
import shutil
import sys
import time
from pathlib import Path

import lightning as L
import stored_gossip
import stored_gossip_2
import torch
from lightning_utilities import apply_to_collection
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.callbacks import EnergyMonitor, IdleHarvester, LatencyProfiler, PowerLimitOptimizer
from litflock.lit_models import ImageClassifier
from litflock.scripts.cli import main

DATA = "--dataset synthetic:train_size=32,val_size=8,image_size=4,num_classes=3"
TRAIN = f"{DATA} --arch stored_jobs.Net --batch_size 8 --accelerator cpu --quiet"
SWEEP = f"sweep {TRAIN} --epochs 2 --threads 1 --grid lr=0.01,0.1 --out sweep"
#: Runs of `litflock train` that name no rule, or that fill the newer fields of `results.json`.
GOSSIP_RUNS = {
    "run": "",
    "sharded-run": "--devices 2 --sharded_checkpoints true --optimizer adam",
    "federated-run": "--algorithm fedavg --local_steps 2 --participation 0.5 --target_accuracy 0.1 --delay_ms 5",
}
GOSSIP = f"{TRAIN} --batch_size 2 --nodes 4 --alpha 0.5 --schedule constant --trainer.precision 64-true"
CURVES = """dataset,network,batch_size,optimizer,power_limit,time_per_epoch,average_power
mnist,net,32,sgd,300,100,280
mnist,net,32,sgd,200,105,195
mnist,net,32,sgd,100,250,99
"""
CLIENTS = """format_version: 1
description: One client trains, and one serves
clients:
  - {arch: stored_jobs.Net, image_size: 4, warmup_steps: 2, mode: train}
  - {arch: stored_jobs.Net, image_size: 4, warmup_steps: 2, rps: 50, arrivals: uniform, requests: 6}
"""


class Net(nn.Sequential):
    def __init__(self, num_classes, in_channels, image_size):
        super().__init__(nn.Flatten(), nn.Linear(in_channels * image_size**2, 4), nn.Tanh(), nn.Linear(4, num_classes))


def litflock(line):
    main(shlex.split(line))


def key_paths(content, above=""):
    """Every key of nested dicts and lists, as a path. A list's items share one path."""
    if isinstance(content, dict):
        paths = {f"{above}/{key}": value for key, value in content.items()}
        return {*paths, *(each for path, value in paths.items() for each in key_paths(value, path))}
    return {each for item in content for each in key_paths(item, above)} if isinstance(content, list | tuple) else set()


def images():
    inputs = torch.arange(24 * 16.0).sin().view(24, 1, 4, 4)
    return DataLoader(TensorDataset(inputs, torch.arange(24) % 3), 4)


def fit_classifier(callbacks=(), epochs=1, ckpt_path=None):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), logger=False, **quiet)
    module = ImageClassifier(Net(3, 1, 4), num_classes=3, lr=0.05)
    trainer.fit(module, images(), ckpt_path=ckpt_path)
    return trainer


def write_gossip(names=stored_gossip.RUNS):
    for name in names:
        stored_gossip.fit(name, 1, save_as=name)
    stored_gossip.fit("adamw", 1, save_as="weights-only", save_weights_only=True)


def write_gossip_2():
    from ranks import run_ranks

    outcomes = {}
    for name, run in stored_gossip_2.RUNS.items():
        stored_gossip_2.write(name) if run.devices == 1 else run_ranks(stored_gossip_2.write, run.devices, name)
        outcomes[name] = stored_gossip.outcome(stored_gossip_2.fit(name, ckpt_path=f"gossip/{name}.ckpt"))
    for name, flags in GOSSIP_RUNS.items():
        litflock(f"train {GOSSIP} {flags} --epochs 1 --out {name}")
        shutil.copytree(name, "longer")
        litflock("train --resume --epochs 2 --devices 1 --out longer")
        outcomes[name] = torch.load("longer/last.ckpt", weights_only=True)["state_dict"]
        shutil.rmtree("longer")
    torch.save(outcomes, "gossip/resumed.pt")


def write_classifier():
    fit_classifier().save_checkpoint("classifier.ckpt")


def write_partition():
    litflock(f"partition {DATA} --nodes 2 --alpha 0.5 --out split")


def write_replay():
    Path("curves.csv").write_text(CURVES)
    litflock("power replay curves.csv --out replay")


def write_split():
    litflock("power split gpu/profile/profile.json gpu/profile/profile.json --batch_size 3 --out power-split")


def write_profiler():
    fit_classifier([LatencyProfiler(warmup_steps=1, dirpath="profiler")])


def write_latency():
    network = "--arch stored_jobs.Net --image_size 4 --channels 1 --classes 3"
    litflock(f"latency {network} --requests 12 --warmup_steps 2 --slo_ms 50 --rates 200 400 --out latency")


def write_colocation():
    Path("clients.yaml").write_text(CLIENTS)
    litflock("colocate clients.yaml --policy priority --idle_priority false --out colocation")


def harvester():
    return IdleHarvester(Net(3, 1, 4), warmup_steps=1, measure_steps=2, max_slowdown=100, dirpath="harvest")


def write_harvest():
    from litflock.common.ddp_events import events_of

    class Gap(L.Callback):
        def on_before_backward(self, trainer, *_):
            with events_of(trainer).idle("gap"):
                time.sleep(0.05)

    fit_classifier([Gap(), harvester()]).save_checkpoint("harvest/foreground.ckpt")


def write_sweep():
    litflock(SWEEP)


def write_tracked_run():
    litflock(f"train {TRAIN} --epochs 1 --latency --latency_warmup_steps 1 --logger wandb --out tracked")


def write_report():
    litflock("report tracked --out summary")


def write_pool():
    litflock(f"pool submit served {TRAIN} --epochs 1 --out served-run")
    litflock(f"pool submit served {TRAIN} --epochs 1 --arch stored_jobs.Absent")
    litflock("pool serve served --devices 1 --drain")
    shutil.rmtree("served-run")


def power_callbacks():
    return [EnergyMonitor(), PowerLimitOptimizer(power_limits=[300, 200])]


def write_gpu():
    """On a stand-in GPU: a checkpoint with the energy callbacks, a profile, and what a killed job leaves."""
    from types import SimpleNamespace

    import nvml_stand_in
    from energy_jobs import Job, fit, on_stand_in, slowdown, spend

    def job():
        from litflock.power import measuring

        def keep_record(module):
            if nvml_stand_in.gpus()[0].limit == 200:
                shutil.copy("state/power/GPU-0abc-def.json", ".")

        fit(power_callbacks(), Job(at_step=keep_record)).save_checkpoint("energy.ckpt")
        shutil.copy("GPU-0abc-def.json", "state/power")
        nvml_stand_in.gpus()[0].limit = 200
        litflock("power restore --out restore")

        def step(self, trainer, module, batch, batch_idx):
            spend([0], 0.02 * len(batch[0]) * slowdown(nvml_stand_in.gpus()[0].limit), 280)

        measuring._StopAfterSearch.on_train_batch_start = step
        measuring.time = SimpleNamespace(sleep=lambda seconds: spend([0], seconds, 55))
        steps = "--batch_sizes 2,4 --pl_step 100 --warmup_steps 1 --profile_steps 5"
        litflock(f"power profile --arch stored_jobs.Net {DATA} {steps} --out profile")

    Path("gpu").mkdir()
    on_stand_in(Path("gpu").absolute(), job)
    shutil.rmtree("gpu/state")
    Path("gpu/gpus").unlink()


def write_resumed_weights():
    outcomes = {
        name: stored_gossip.outcome(stored_gossip.fit(name, 3, ckpt_path=f"gossip/{name}.ckpt"))
        for name in stored_gossip.RUNS
    }
    shutil.copytree(Path(__file__).parents[1] / "data/format_1/run", "run")
    litflock("train --resume --epochs 2 --out run")
    outcomes["run"] = torch.load("run/last.ckpt", weights_only=True)["state_dict"]
    shutil.rmtree("run")
    torch.save(outcomes, "gossip/resumed.pt")


def tidy():
    """Drop the pictures, and call the working folder /project."""

    def moved(text):
        return text.replace(str(Path.cwd()), "/project")

    for folder in list(Path().rglob("wandb")):
        shutil.rmtree(folder, ignore_errors=True)
    for file in [path for path in Path().rglob("*") if path.is_file()]:
        if file.suffix in (".png", ".html") or file.name.endswith(".lock"):
            file.unlink()
        elif file.suffix not in (".ckpt", ".pt"):
            file.write_bytes(moved(file.read_bytes().decode()).encode())
        elif str(Path.cwd()).encode() in file.read_bytes():
            torch.save(apply_to_collection(torch.load(file, weights_only=True), str, moved), file)


if __name__ == "__main__":
    import stored_jobs

    for name in sys.argv[1:]:
        getattr(stored_jobs, f"write_{name}")()
    tidy()
