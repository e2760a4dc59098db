"""A process that holds one node is a real site."""

import sys

import pytest
from plain_gossip import Classifier, PlainGossip, assert_close, gossip, node_states, train_loader, val_loader
from ranks import run_ranks

from litflock.datamodules import SyntheticDataModule
from litflock.lit_models import LitLeNet

SITES = 3


def fit(**strategy):
    data = train_loader(nodes=SITES), val_loader()
    return gossip(module := Classifier(), *data, devices=SITES, strategy={"nodes": SITES, **strategy}), module


def live_as_a_site(on_failure):
    trainer, module = fit(on_failure=on_failure)
    states, sent, of_rule = node_states(trainer), trainer.strategy.bytes_by_tag, trainer.strategy.bytes_sent
    trainer.save_checkpoint("last.ckpt")
    trainer.test(module, val_loader(), ckpt_path="last.ckpt", verbose=False)
    fit(algorithm="auto", on_failure=on_failure, final_rounds=1)
    images = SyntheticDataModule(batch_size=32, channels=1, image_size=28, train_size=96, val_size=4)
    tuned = gossip(LitLeNet(), images, devices=SITES, strategy={"nodes": SITES, "on_failure": on_failure})
    assert tuned.strategy.fused
    return states, sent, of_rule, [name for name in sys.modules if ".gossip.simulation" in name]


@pytest.mark.slow
@pytest.mark.parametrize("on_failure", ["stop", "continue"])
def test_it_trains_as_a_plain_model_would_counts_its_bytes_and_never_imports_the_simulation(on_failure):
    plain = PlainGossip(Classifier(), train_loader(nodes=SITES), SITES).run()
    model_bytes = sum(each.nbytes for each in Classifier().parameters())
    for rank, (states, sent, of_rule, imported) in enumerate(run_ranks(live_as_a_site, SITES, on_failure)):
        assert imported == []
        assert_close(states, plain.states)
        assert sent["exchange"] == of_rule[rank] == 6 * 2 * model_bytes
        # The average is made for each of two validations, and all get each other's weights at the end.
        # Hosts that may fail send those once, to the one that passes them on.
        receivers = 2 if on_failure == "stop" else 1
        assert sent["average"] > 2 * model_bytes and sent["outcome"] > receivers * model_bytes and sent["logs"]
