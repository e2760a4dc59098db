"""No record, prediction, attribute or path leaves a process."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import marked_hosts
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from marked_hosts import CONTROL, NUMBER, TEXT, Collector, Marked, marked
from marker_forms import forms_in
from own_hosts import trainer_at
from ranks import run_ranks
from torch.utils.data import DataLoader

from litflock.common.messages import encode
from litflock.strategies.gossip.adapter.handover import left_behind, parcel_for
from litflock.strategies.gossip.net.group.end import GroupEnd
from litflock.strategies.gossip.net.sameness import all_hold

ROOT = Path(__file__).parents[5]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="preloads a library that gcc builds")
def test_no_marker_is_among_the_bytes_that_a_host_writes_to_its_sockets(tmp_path):
    script = Path(marked_hosts.__file__)
    subprocess.run(["gcc", "-shared", "-fPIC", script.with_name("sent_bytes.c"), "-o", "sent.so", "-ldl"], check=True)
    subprocess.run([sys.executable, script], env={**os.environ, "LD_PRELOAD": str(tmp_path / "sent.so")}, check=True)
    for host in range(2):
        sent = Path(f"sent{host}").read_bytes()
        assert forms_in(sent, CONTROL, "val_loss") == ["<d", "text"]
        assert forms_in(sent, NUMBER, TEXT) == []


def test_a_host_that_lacks_the_checkpoint_is_sent_nothing_that_hooks_have_stored():
    saver, stopper = ModelCheckpoint(TEXT, monitor="val_loss"), EarlyStopping("val_loss")
    trainer = trainer_at(None, enable_checkpointing=True, callbacks=[saver, stopper, Collector()])
    module, data = Marked(), DataLoader(marked(0, 8), 2)
    module.predictions.persistent(True)
    trainer.fit(module, data, data)
    whole = torch.load(saver.best_model_path, weights_only=True)
    assert forms_in(encode(whole).numpy().tobytes(), NUMBER, TEXT) == ["<d", "digits", "text"]
    assert left_behind(trainer, whole) == ["kept", "predictions.value", "Collector"]
    parcel = parcel_for([1], trainer, whole)
    assert forms_in(encode(parcel).numpy().tobytes(), NUMBER, TEXT) == []
    assert ["tensors" in record for record in parcel["gossip"]["nodes"]] == [False, True]
    assert parcel["callbacks"][stopper.state_key]["best_score"] == stopper.best_score
    assert parcel["callbacks"][saver.state_key]["best_model_path"] == Path(saver.best_model_path).name


def compare(secrets):
    torch.distributed.init_process_group("gloo")
    channel, sent = GroupEnd(torch.distributed.get_rank(), torch.arange(3).numpy(), torch.device("cpu")), []
    gather = channel.all_gather
    channel.all_gather = lambda tag, value: sent.append(repr(value)) or gather(tag, value)
    return [all_hold(hashlib.sha256(each[channel.rank].encode()).digest(), channel) for each in secrets], sent


def test_processes_learn_whether_their_data_is_the_same_and_nothing_that_a_guess_could_confirm():
    for answers, sent in run_ranks(compare, 3, ["aaa", "aaa", "aab", "baa", "abc"]):
        assert answers == [True, True, False, False, False]
        assert len(set(sent)) == len(sent)


def test_no_source_file_uses_a_collective_that_unpickles():
    folders = ("callbacks", "common", "datamodules", "litflock", "lit_models", "scripts", "strategies")
    calls = ("gather_object(", "gather_object,", "_object_list(", "_object_list,")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    assert len(files) > 300
    assert [file.name for file in files if any(call in file.read_text(encoding="utf-8") for call in calls)] == []
