import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.strategies.gossip.simulation.faults import LateMessages

LONGEST, ROWS = 3, 2
schedules = st.lists(st.tuples(*[st.integers(0, LONGEST)] * ROWS), min_size=1, max_size=12)


def delays(schedule, table):
    return LateMessages(lambda: table, LONGEST, LONGEST, lambda index: np.array(schedule[index]))


def numbered(round_index):
    return torch.full([ROWS, 1], round_index + 1, dtype=torch.uint8)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(schedules)
def test_each_change_arrives_once_and_in_order(schedule):
    table = {}
    late, taken, newest = delays(schedule, table), [[] for _ in range(ROWS)], [0] * ROWS
    for index, ages in enumerate(schedule):
        arrivals = late.due(numbered(index), index, torch.arange(ROWS))
        for row, age in enumerate(ages):
            taken[row] += [int(each[row]) for each in arrivals if each[row]]
            newest[row] = max(newest[row], index + 1 - age)
            assert taken[row] == list(range(1, newest[row] + 1))
    assert len(table) <= LONGEST + 1


@settings(max_examples=40, deadline=None, derandomize=True)
@given(schedules, st.integers(1, 4))
def test_a_message_is_never_older_than_its_age_however_seldom_it_is_sent(schedule, every):
    late = delays(schedule, {})
    for index, ages in list(enumerate(schedule))[::every]:
        heard = late.latest("model", numbered(index), index, None)
        assert heard.flatten().tolist() == [max(0, index - age // every * every) + 1 for age in ages]
