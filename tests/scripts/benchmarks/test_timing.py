import os
import subprocess
import sys

import pytest

ON_ONE_THREAD = """
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from litflock.scripts.benchmarks.timing import bare_trainer, keep_to_one_thread

keep_to_one_thread()
bare_trainer(strategy="ddp", max_steps=1).fit(BoringModel())
print(torch.get_num_threads())
"""


@pytest.mark.slow
def test_hosts_that_share_a_machine_keep_their_one_thread_through_lightnings_launcher(tmp_path):
    env = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    done = subprocess.run([sys.executable, "-c", ON_ONE_THREAD], env=env, cwd=tmp_path, capture_output=True, timeout=90)
    assert done.stdout.split()[-1:] == [b"1"], done.stderr
