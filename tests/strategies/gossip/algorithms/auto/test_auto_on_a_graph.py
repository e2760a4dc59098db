"""On a named graph, `auto` relays where that is enough, and otherwise sums along the links."""

import logging
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from joined_batches import BATCH, GAN, ClippedBeforeStep, Polyak, ResNet, assert_is_pooled, fit_shared, skewed_sites
from plain_gossip import Classifier, mlp, node_states
from ranks import run_ranks
from torch import nn

from litflock.lit_models import LitLeNet
from litflock.strategies.gossip.graphs.sum_trees import SumTrees


class Subclass(torch.optim.AdamW):
    pass


def deep():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3), *(nn.Linear(3, 3) for _ in range(5)))


@pytest.mark.parametrize(
    ("make", "graph", "reason"),
    [
        (partial(Classifier, ResNet), "ring", "BatchNorm and other buffers must stay in step"),
        (partial(Classifier, deep), "star", "late news costs a deep network accuracy"),
        (partial(Classifier, mlp, Subclass), "ring", "relaying is not known to suit this Subclass"),
        (partial(Classifier, mlp, torch.optim.RMSprop), "ring", "relaying is not known to suit this RMSprop"),
        (partial(ClippedBeforeStep, mlp), "ring", "own code must see the pooled gradient"),
        (GAN, "ring:drop_links=0.2", "own code must see the pooled gradient"),
        (partial(Classifier, mlp), "directed-ring", "directed or changes"),
        (partial(Classifier, mlp), "one-peer-exponential", "directed or changes"),
        (partial(Classifier, mlp), "full", "all nodes are neighbours"),
    ],
)
def test_it_sums_where_relaying_is_not_known_to_do(make, graph, reason, caplog):
    with caplog.at_level(logging.INFO):
        assert assert_is_pooled(make, {"graph": graph}, max_epochs=1).algorithm.choice.rule == "sum"
    assert any("auto chose a shared gradient" in line and reason in line for line in caplog.messages)


@pytest.mark.parametrize(
    ("sizes", "rule"), [([1] * 32, "relay"), ([1] * 33, "sum"), ([4] + [1] * 7, "relay"), ([9] + [1] * 7, "sum")]
)
def test_it_relays_within_the_measured_sizes(sizes, rule):
    sites = skewed_sites([BATCH * each for each in sizes])
    trainer = fit_shared(Classifier(mlp), sites, strategy={"graph": "ring"}, max_steps=1)
    assert trainer.strategy.algorithm.choice.rule == rule


def test_a_site_that_outweighs_the_others_draws_larger_batches():
    class NotesSizes(Classifier):
        def on_train_batch_start(self, batch, index):
            self.sizes = [*getattr(self, "sizes", ()), len(batch[0])]

    # The first has 4.5 times the mean number of samples.
    sites = skewed_sites([9 * BATCH] + [BATCH] * 7)
    strategy = fit_shared(NotesSizes(mlp), sites, max_epochs=1).strategy
    assert strategy.map_nodes(lambda module: module.sizes) == [[2 * BATCH] * 9] + [[BATCH] * 9] * 7


def test_lenet_relays():
    sites = [torch.utils.data.TensorDataset(torch.randn(BATCH, 1, 28, 28), torch.arange(BATCH))] * 4
    assert (
        fit_shared(LitLeNet(), sites, strategy={"graph": "ring"}, max_steps=1).strategy.algorithm.choice.rule == "relay"
    )


def test_the_bytes_and_hops_are_those_of_a_path_there_and_back():
    graph = nx.path_graph(5)
    strategy = fit_shared(Classifier(deep), skewed_sites([BATCH] * 5), strategy={"graph": graph}, max_steps=1).strategy
    parameters = list(deep().parameters())
    gradient, check = sum(map(torch.numel, parameters)) + len(parameters) + 1, 3
    assert strategy.bytes_sent == [(gradient + check) * 8 * degree for _, degree in graph.degree]
    assert strategy.traffic.hops == 2 * 4


def test_a_resume_keeps_to_the_stored_graph(tmp_path):
    on_star = partial(fit_shared, strategy={"graph": "star"})
    whole = on_star(Classifier(ResNet))
    on_star(Classifier(ResNet), max_epochs=1).save_checkpoint(tmp_path / "first.ckpt")
    resumed = fit_shared(Classifier(ResNet), ckpt_path=tmp_path / "first.ckpt")
    torch.testing.assert_close(node_states(resumed), node_states(whole), rtol=0, atol=0)
    assert resumed.strategy.bytes_sent == whole.strategy.bytes_sent


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(2, 12), st.integers(0, 1000))
def test_every_part_reaches_every_node_over_links_that_exist(nodes, seed):
    graph = nx.gnp_random_graph(nodes, 0.2, seed, directed=True)
    nx.add_cycle(graph, np.random.default_rng(seed).permutation(nodes).tolist())
    trees = SumTrees(nx.to_scipy_sparse_array(graph).T.tocsr())
    up = nx.DiGraph((node, to) for node, to in enumerate(trees.up.tolist()) if to >= 0)
    down = nx.DiGraph((source, node) for node, source in enumerate(trees.down.tolist()) if source >= 0)
    assert {*up.edges, *down.edges} <= set(graph.edges)
    assert nx.ancestors(up, trees.root) == nx.descendants(down, trees.root) == graph.nodes - {trees.root}
    assert trees.hops == nx.dag_longest_path_length(up) + nx.dag_longest_path_length(down)


def peers_on(graph):
    """Whom this process sends to in the middle of a step."""
    peers, module = set(), Classifier(ResNet, Polyak)

    def noting(send, peer_of):
        def call(*args, **kwargs):
            if (fit := module.trainer.strategy._fit) and fit.round.is_mid_step:
                peers.add(peer_of(args))
            return send(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "isend", noting(dist.isend, lambda args: args[1]))
        patch.setattr(dist, "all_reduce", noting(dist.all_reduce, lambda args: -1))
        modules = [module, Classifier(ResNet, Polyak)]
        assert_is_pooled(modules.pop, {"graph": graph}, devices=4, max_epochs=1)
    return sorted(peers)


def peers_on_two_graphs():
    return peers_on(nx.path_graph(4)), peers_on("directed-ring")


@pytest.mark.slow
def test_processes_talk_only_along_the_links():
    on_path, on_ring = zip(*run_ranks(peers_on_two_graphs, 4), strict=True)
    assert on_path == ([1], [0, 2], [1, 3], [2])
    assert on_ring in (([1], [2], [3], [0]), ([3], [0], [1], [2]))
