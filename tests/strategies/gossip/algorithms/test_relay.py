import torch
from rule_fixtures import Quadratic, fit_quadratic, problem, weights_of

from litflock.strategies.gossip.algorithms import relay


def test_long_rows_give_the_same_bits_as_short_ones(monkeypatch):
    h, c, x0 = problem(7)
    short = weights_of(fit_quadratic(h, c, Quadratic(x0, [0.1] * 6), algorithm="relay", graph="tree"))
    monkeypatch.setattr(relay, "_LONG_ROW", 1)
    long = weights_of(fit_quadratic(h, c, Quadratic(x0, [0.1] * 6), algorithm="relay", graph="tree"))
    torch.testing.assert_close(long, short, rtol=0, atol=0)
