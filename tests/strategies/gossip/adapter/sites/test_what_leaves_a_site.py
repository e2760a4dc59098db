"""What is on the wire, what a stranger gets, and what a faulty site can do to the others."""

import logging
import math
import os
import socket
import threading
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from commands import until
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from marked_hosts import CONTROL, NUMBER, TEXT, Collector, Failing, Marked, marked
from marker_forms import forms_in
from own_hosts import Stream
from plain_gossip import Classifier, images, mlp
from ranks import free_port
from real_sites import NAMES, make_sites, run_sites, site_trainer
from torch.utils.data import DataLoader

from litflock.scripts.benchmarks.sites.relays import Relay
from litflock.strategies.gossip.errors import DivergedError, PeerError
from litflock.strategies.gossip.net.living import sites
from litflock.strategies.gossip.net.living.frames import MOST_FRAME_BYTES, Frame
from litflock.strategies.gossip.net.roster.cards import read_card, write_site

pytestmark = pytest.mark.slow


def with_markers(me):
    from litflock.strategies.gossip.net.living.wire import StreamLink

    sent, outgoing = [], StreamLink.outgoing
    StreamLink.outgoing = lambda link: (sent.append(data) or data for data in outgoing(link))
    own, module = marked(me, 6 + 4 * me), Marked()
    for held_out in DataLoader(Stream(own), 4), DataLoader(own, 4):
        callbacks = [ModelCheckpoint(TEXT, monitor="val_loss"), EarlyStopping("val_loss"), Collector()]
        options = {"enable_checkpointing": True, "callbacks": callbacks, "default_root_dir": TEXT}
        trainer = site_trainer(max_epochs=2, log_every_n_steps=1, **options)
        # The second time, the first site has a checkpoint to hand to the other.
        resumes = me == 0 and Path(TEXT, "first.ckpt").exists()
        trainer.fit(module, DataLoader(own, 4), held_out, ckpt_path=Path(TEXT, "first.ckpt") if resumes else None)
        trainer.validate(module, held_out, verbose=False)
        trainer.save_checkpoint(Path(TEXT, "first.ckpt"))
        trainer.test(module, held_out, verbose=False)
    trainer.strategy.map_nodes(lambda _: torch.tensor(CONTROL, dtype=torch.float64))
    with suppress(ValueError):
        site_trainer().fit(Failing(), DataLoader(own, 2))
    return b"".join(sent), module.model[0].weight.detach().numpy().tobytes()


def test_no_marker_is_among_what_a_site_encrypts_and_the_link_shows_no_weights():
    first, _ = make_sites(2)
    card = read_card(file := first / f"roster/{NAMES[1]}.card")
    with closing(Relay(int(card.address.rpartition(":")[2]))) as relay:
        relay.captured = []
        file.write_text(replace(card, address=f"127.0.0.1:{relay.port}").text())
        results = run_sites(with_markers, 2)
    for sent, _ in results:
        assert forms_in(sent, CONTROL, "val_loss") == ["<d", "text"]
        assert forms_in(sent, NUMBER, TEXT) == []
    (sent, weights), captured = results[0], b"".join(relay.captured)
    assert weights[:32] in sent and len(captured) > len(sent)
    assert weights[:32] not in captured and forms_in(captured, CONTROL, "val_loss") == []


class Waits(Classifier):
    """It takes its first step only once the test has left a file."""

    def on_train_start(self):
        Path("trains").touch()
        until(Path("../go").exists)


def beside_a_stranger(me):
    if me < 2:
        site_trainer({"min_nodes": 2}).fit(module := Waits(mlp), DataLoader(images(8, me), 4))
        return module.state_dict()
    from litflock.strategies.gossip.net.living.mesh import Mesh

    received, Mesh.receive = [], lambda *frame: received.append(frame)
    until(Path(f"../{NAMES[1]}/trains").exists)
    with pytest.raises(PeerError, match=f"Its roster probably lacks the current card of {NAMES[2]}"):
        site_trainer({"min_nodes": 2, "timeout": 3}).fit(Classifier(mlp), DataLoader(images(8, me), 4))
    Path("../go").touch()
    return received


def test_a_key_that_is_not_in_the_roster_gets_nothing_and_changes_nothing():
    first, _ = make_sites(2)
    key, card = write_site(NAMES[2], None, NAMES[2])
    key.rename(key.with_name("site.key")), (roster := key.with_name("roster")).mkdir(), card.rename(roster / card.name)
    for known in (first / "roster").iterdir():
        (roster / known.name).write_text(known.read_text())
    state, _, received = run_sites(beside_a_stranger, 3)
    assert received == []
    torch.testing.assert_close(run_sites(beside_a_stranger, 2)[0], state, rtol=0, atol=0)


class Faulty(Classifier):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and self.fault == "a record":
            batch[0][0] = math.nan
        elif batch_idx == 2 and self.fault:
            line = self.trainer.strategy._channel.standing.line
            if self.fault == "a sum":
                add_up = line.add_up
                line.add_up = lambda tag, values, _: add_up(tag, values * math.inf, False)
            else:
                for link in list(line.member.mesh.links.values()):
                    link.send(Frame(bytes(MOST_FRAME_BYTES + 1)), True)
        return super().training_step(batch, batch_idx)


def with_faults(me):
    # All three must be there at each start.
    sites.STRAGGLER_SECONDS = 60
    logging.getLogger("litflock").addHandler(logging.FileHandler("log"))
    states = []
    for fault in "a record", "a sum", "a frame":
        trainer = site_trainer({"min_nodes": 2, "timeout": 16 if (me, fault) == (0, "a frame") else 120})
        module = Faulty(fault if me == 0 else None)
        with pytest.raises(DivergedError if fault == "a record" else PeerError) if me == 0 else nullcontext():
            trainer.fit(module, DataLoader(images(24, me), 4))
        states.append(module.state_dict())
        Path(f"../{fault} {me}").touch()
        until(lambda: len(list(Path("..").glob(f"{fault} ?"))) == 3)  # noqa: B023
    return states


def test_a_site_that_sends_what_is_not_finite_or_too_large_is_named_and_the_others_go_on():
    _, second, third = run_sites(with_faults, 3)
    torch.testing.assert_close(second, third, rtol=0, atol=0)
    assert all(each.isfinite().all() for state in second for each in state.values())
    said = Path(NAMES[2], "log").read_text()
    assert f"because {NAMES[0]} failed with a DivergedError" in said
    assert f"refuses a message from {NAMES[0]}, since it holds NaN or infinity" in said
    assert f"refuses a message from {NAMES[0]}, since it has a frame of 4,194,305 bytes" in said


def through_a_proxy(me, proxy, port):
    if me == 0:
        os.environ["https_proxy"] = f"http://127.0.0.1:{proxy}"
        os.environ["no_grpc_proxy"] = "none"  # noqa: SIM112
    trainer = site_trainer({"listen": f"127.0.0.1:{port}"} if me else {})
    trainer.fit(module := Classifier(mlp, seed=me), DataLoader(images(8, me), 4))
    return module.state_dict()


def test_a_site_dials_through_an_http_proxy_to_one_behind_port_forwarding():
    """Nothing listens at the card's port. Only the proxy knows where that leads."""
    address, port, asked = read_card(make_sites(2)[1] / f"{NAMES[1]}.card").address, free_port(), []

    def serve(proxy):
        with suppress(OSError):
            while True:
                caller, _ = proxy.accept()
                asked.append(caller.recv(4096).decode().split()[:2])
                with suppress(ConnectionRefusedError):
                    site = socket.create_connection(("127.0.0.1", port))
                    caller.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                    for ends in (caller, site), (site, caller):
                        threading.Thread(target=copy, args=ends, daemon=True).start()
                    continue
                caller.close()

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        threading.Thread(target=serve, args=[proxy], daemon=True).start()
        first, second = run_sites(through_a_proxy, 2, proxy.getsockname()[1], port)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert asked[-1] == ["CONNECT", address]
