import json
import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch
from virtual_time import Clock, SlowModule, quiet_trainer, slow_loader

from litflock.callbacks import LatencyProfiler, ProfilerWindow
from litflock.common.errors import UsageError


def names_in(path):
    events = json.loads(Path(path).read_text())["traceEvents"]
    return Counter(event["name"] for event in events if event.get("ph") == "X")


def test_only_the_windows_steps_are_traced_across_an_epochs_end():
    clock, window, profiler = Clock(), ProfilerWindow(3, 4, dirpath="traces"), LatencyProfiler(0)
    quiet_trainer(window, profiler, max_epochs=2).fit(SlowModule(clock), slow_loader(clock, 5))
    names = names_in("traces/trace-train-rank0.json")
    assert [names[name] for name in ("aten::linear", "forward", "backward")] == [4, 4, 4]
    assert names["data"] and names["copy"] and names["optimizer"]
    assert profiler.reports["train"]["steps"] == 10
    assert pickle.loads(pickle.dumps(window)).trace_path == Path("traces/trace-train-rank0.json")


def test_a_short_run_keeps_what_was_captured_and_says_so():
    clock, window = Clock(), ProfilerWindow(0, 10)
    with pytest.warns(UserWarning, match="captured 3 of its 10"):
        quiet_trainer(window).predict(SlowModule(clock), slow_loader(clock, 3))
    assert names_in(window.trace_path)["forward"] == 3
    with pytest.warns(UserWarning, match="captured 0 of its 10"):
        quiet_trainer(ProfilerWindow()).predict(SlowModule(clock), slow_loader(clock, 3))


def test_nvtx_ranges_lie_between_the_profilers_start_and_stop(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda.profiler, "start", lambda: calls.append("start"))
    monkeypatch.setattr(torch.cuda.profiler, "stop", lambda: calls.append("stop"))
    monkeypatch.setattr(torch.cuda.nvtx, "range_start", lambda name: calls.append(name) or name)
    monkeypatch.setattr(torch.cuda.nvtx, "range_end", lambda handle: calls.append(f"/{handle}"))

    class WithoutDeviceCheck(ProfilerWindow):
        def on_predict_start(self, trainer, module):
            self.mode = "nvtx"
            super().on_predict_start(trainer, module)

    clock = Clock()
    quiet_trainer(WithoutDeviceCheck(1, 1)).predict(SlowModule(clock), slow_loader(clock, 3))
    assert " ".join(calls) == "start data /data copy /copy copy /copy forward /forward stop"


def test_mistakes_are_named():
    clock = Clock()
    with pytest.raises(UsageError, match="steps >= 1"):
        ProfilerWindow(steps=0)
    with pytest.raises(UsageError, match="need a CUDA device"):
        quiet_trainer(ProfilerWindow(mode="nvtx")).fit(SlowModule(clock), slow_loader(clock, 3))
    with pytest.raises(UsageError, match="one profiler at a time"):
        quiet_trainer(ProfilerWindow(), profiler="pytorch").fit(SlowModule(clock), slow_loader(clock, 3))


@pytest.mark.gpu
def test_a_cuda_trace_has_kernels():
    from lightning.pytorch.demos.boring_classes import BoringModel

    window = ProfilerWindow(2, 2)
    quiet_trainer(window, accelerator="cuda", max_steps=6).fit(BoringModel())
    assert any(event.get("cat") == "kernel" for event in json.loads(window.trace_path.read_text())["traceEvents"])
    quiet_trainer(ProfilerWindow(2, 2, mode="nvtx"), accelerator="cuda", max_steps=6).fit(BoringModel())
