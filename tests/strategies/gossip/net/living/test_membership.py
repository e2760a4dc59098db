"""The protocol with no sockets: who is dropped, who goes on, and that all who do have the same sums."""

import itertools
import random
import threading
import time
from functools import partial

import pytest
import torch
from memory_network import SECONDS, Network, sum_of, until

from litflock.strategies.gossip.errors import LeftBehindError, PeerError
from litflock.strategies.gossip.net.living.checks import anything
from litflock.strategies.gossip.net.living.notices import Notice
from litflock.strategies.gossip.net.living.quorum import Quorum, strangers

STAR = ["ab", "ac", "ad", "ae"]
#: Of floats. It goes in several pieces.
LONG = 300_000


def bytes_of(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(("links", "listeners"), [(None, "abcde"), (STAR, "a"), (["ab", "bc", "cd", "de"], "bd")])
def test_sums_and_messages_find_their_way_along_any_links(links, listeners):
    def work(name, line):
        tokens = list(line.gather("user", None, anything))
        line.send(tokens[(ord(name) - ord("a") + 1) % 5], ("test", 0, 0, 0), bytes_of(name).repeat(3 * 2**20), "user")
        passed = line.receive(tokens[ord(name) - ord("a") - 1], ("test", 0, 0, 0))
        heard = line.gather("user", bytes_of(name * ord(name)), anything)
        return sum_of(name, line, LONG), [len(each) for each in heard.values()], len(passed), passed.unique().tolist()

    with Network("abcde", links, listeners=listeners) as network:
        for name, result in network.each(work).items():
            assert result == ("abcde", [97, 98, 99, 100, 101], 3 * 2**20, [ord("eabcd"["abcde".index(name)])])


def test_where_all_listen_each_sends_what_it_would_in_a_ring_all_reduce():
    with Network("abcd") as network:
        network.each(partial(sum_of, length=2**20))
        sent = [line.member.mesh.sent["exchange"] for line in network.lines.values()]
    assert sent == pytest.approx([2 * 3 / 4 * 2**22] * 4, rel=0.01)


def test_a_member_with_bad_links_drops_nobody_and_is_dropped_only_once_it_has_none():
    with Network("abcd") as network:
        network.cut("a", "b"), network.cut("a", "c")
        assert set(network.each(sum_of).values()) == {"abcd"}
        network.cut("a", "d")
        assert set(network.each(sum_of, "bcd").values()) == {"bcd"}
        assert network.members_at("a") == "abcd"
        network.link("a", "d")
        with pytest.raises(LeftBehindError):
            network.each(sum_of, "a")


def test_a_link_that_comes_back_loses_no_message():
    with Network("abc", ["ab", "ac"], least=3, listeners="a") as network:
        lost = threading.Event()
        network.meddle = lambda sender, _, data: lost.set() if sender == "c" and b'"part"' in data[:200] else data
        sums = network.begin(partial(sum_of, length=LONG))
        assert lost.wait(SECONDS)
        network.cut("a", "c")
        network.meddle = lambda *frame: frame[-1]
        network.link("a", "c")
        assert [each.result(SECONDS) for each in sums.values()] == ["abc"] * 3


@pytest.mark.parametrize(("reaches", "expected"), [("b", "abcde"), ("e", "abcde"), ("", "bcde")])
def test_a_sum_that_only_some_have_got_is_the_same_at_all(reaches, expected):
    with Network("abcde", listeners="a") as network:
        results = []

        def cut_off(sender, receiver, data):
            if sender != "a" or b'"result"' not in data[:200]:
                return data
            results.append(receiver)
            return data if receiver in reaches else None

        network.meddle, sums = cut_off, network.begin(sum_of)
        until(lambda: len(results) == 4)
        assert [sums[name].result(SECONDS) for name in reaches] == ["abcde"] * len(reaches)
        network.kill("a")
        assert {sums[name].result(SECONDS) for name in "bcde"} == {expected}
        assert set(network.each(sum_of, "bcde").values()) == {"bcde"}


@pytest.mark.parametrize(
    ("names", "least", "apart", "goes_on"),
    [("abcde", 3, "ab", "cde"), ("abcd", 2, "cd", "ab"), ("abcde", 1, "ab", "cde"), ("abcd", 3, "ab", "")],
)
def test_at_most_one_half_of_a_split_goes_on_and_the_other_says_why(names, least, apart, goes_on):
    with Network(names, least=least, patience=0.3) as network:
        with network.lines["a"].member.changed, network.lines["c"].member.changed:
            network.isolate(*apart)
        for name, future in network.begin(sum_of).items():
            if name in goes_on:
                assert future.result(SECONDS) == goes_on
            else:
                with pytest.raises(PeerError, match=r"died or cannot be reached\. That leaves \d of \d sites"):
                    future.result(SECONDS)


def test_a_run_that_needs_few_may_shrink_step_by_step():
    with Network("abcde", least=1) as network:
        for lost, left in ("ab", "cde"), ("e", "cd"), ("d", "c"):
            for name in lost:
                network.kill(name)
            assert set(network.each(sum_of, left).values()) == {left}


def test_a_member_that_is_too_few_alone_waits_for_another_to_come_back():
    def stay(name, line):
        sums = [sum_of(name, line)]
        while not (applicants := line.reach_boundary(False)):
            sums.append(sum_of(name, line))
        ((token, joiner, offer),) = applicants
        line.end_meeting({token: joiner})
        line.welcome(token, line.member.token, offer, bytes_of("state"))
        return [*sums, sum_of(name, line)]

    def come_back(name, line):
        assert line.start()[1] is None
        news, parcel = line.join({"samples": 3})
        return news, bytes(parcel.tolist()), sum_of(name, line)

    with Network("ab") as network:
        network.kill("a")
        staying = network.begin(stay, "b")["b"]
        time.sleep(0.3)
        assert network.members_at("b") == "ab" and not staying.done()
        network.revive("a"), network.link("a", "b")
        assert network.each(come_back, "a")["a"] == ({"samples": 3}, b"state", "ab")
        assert staying.result(SECONDS)[-2:] == ["b", "ab"]


def test_a_member_that_waits_for_a_majority_can_be_told_to_end():
    with Network("ab") as network:
        network.kill("a")
        network.lines["b"].end_waits_if(lambda: True)
        with pytest.raises(PeerError, match="was told to end"):
            network.each(sum_of, "b")


def test_a_member_that_stalls_drops_itself():
    with Network("abc", timeout=0.3) as network:
        network.lines["a"].member.timeout = network.lines["b"].member.timeout = 0.5
        assert set(network.each(sum_of, "ab").values()) == {"ab"}
        assert network.lines["a"].why_gone(network.lines["c"].member.token) == "made no progress for 0.3 seconds"


@pytest.mark.parametrize("seed", range(8))
def test_whatever_links_fail_no_two_members_go_on_from_different_sums(seed):
    dice, names, is_over = random.Random(seed), "abcde", threading.Event()
    histories = {name: [] for name in names}

    def work(name, line):
        while True:
            histories[name].append(sum_of(name, line, LONG // 4))
            votes = line.gather("control", bytes_of("x" * is_over.is_set()), anything)
            if any(len(each) for each in votes.values()):
                return name

    with Network(names, least=dice.choice([1, 2, 3]), listeners=dice.sample(names, dice.randint(1, 5))) as network:
        futures, cut = network.begin(work), set()
        for _ in range(25):
            time.sleep(dice.random() / 25)
            pair = dice.choice(list(itertools.combinations(names, 2)))
            for each in (
                [pair] if dice.random() < 0.8 else [(one, two) for one in pair for two in names if two not in pair]
            ):
                each = tuple(sorted(each))
                network.link(*each) if each in cut else network.cut(*each)
                cut ^= {each}
        for pair in cut:
            network.link(*pair)
        is_over.set()
        errors = {name: future.exception(SECONDS) for name, future in futures.items()}
    assert {type(error) for error in errors.values()} <= {type(None), LeftBehindError}
    longest, *_ = finished = [histories[name] for name, error in errors.items() if error is None]
    assert all(each == longest for each in finished)
    assert all(each[:-1] == longest[: len(each) - 1] for each in histories.values() if each)


@pytest.mark.parametrize(("size", "needed", "witnesses"), [*itertools.product(range(2, 6), (1, 2, 3), ([], ["store"]))])
def test_two_sets_that_may_both_go_on_overlap(size, needed, witnesses):
    names = list("abcde"[:size])
    quorum = Quorum(nodes=dict.fromkeys(names, 1), least=needed, least_to_start=size, witnesses=witnesses)
    sets = [set(each) for count in range(size + 2) for each in itertools.combinations(names + witnesses, count)]
    allowed = [each for each in sets if quorum.allows(each, needed, [names])]
    assert bool(allowed) == (needed <= size) and all(one & other for one in allowed for other in allowed)


@pytest.mark.parametrize(
    ("lacks", "members", "out"),
    [
        ({"a": "c"}, "abc", "c"),
        ({"a": "c", "b": "c"}, "abc", "c"),
        ({"a": "bc"}, "abcd", "a"),
        ({"d": "a"}, "abc", "d"),
    ],
)
def test_who_stays_out_where_the_rosters_differ(lacks, members, out):
    known = {name: sorted(set("abcd") - set(lacks.get(name, ""))) for name in "abcd"}
    notices = {name: Notice(token=name, name=name, card=name, knows=known[name]) for name in "abcd"}
    assert list(strangers(notices, members)) == [out]
