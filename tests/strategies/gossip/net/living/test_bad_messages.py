"""A member that sends something wrong is named and left out, and the others go on."""

import json
import math
import random
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_network import SECONDS, Network, sum_of

from litflock.common.errors import UsageError
from litflock.common.messages import MalformedMessageError, decode, encode
from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.net.living import checks
from litflock.strategies.gossip.net.living.frames import CHUNK_BYTES, MOST_FRAME_BYTES, Frame, chunks_of, typed, unpack
from litflock.strategies.gossip.net.living.mail import BASE_LIMIT_BYTES, Mail
from litflock.strategies.gossip.net.living.mesh import Mesh
from litflock.strategies.gossip.net.living.notices import Notice, View

TOPIC = (1, 0)
QUICK = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def small_sum(name, line, part=None):
    own = torch.ones(3)
    message = encode((TOPIC, own)) if part is None else part
    heard = line.gather("exchange", message, checks.part_like(TOPIC, own, True))
    return "".join(token[0] for token in heard)


WRONG = {
    "NaN": (sum_of, lambda line: line.add_up("exchange", torch.full([4], math.nan), False), "NaN or infinity"),
    "infinity": (sum_of, lambda line: line.add_up("exchange", torch.full([4], math.inf), False), "NaN or infinity"),
    "another length": (
        sum_of,
        lambda line: line.add_up("exchange", torch.ones(5), True),
        "not the sum of 4 of float32",
    ),
    "another call": (sum_of, lambda line: line.gather("user", None, checks.anything), "not the sum"),
    "a NaN part": (small_sum, lambda line: small_sum("", line, encode((TOPIC, torch.full([3], math.nan)))), "NaN"),
    "another shape": (small_sum, lambda line: small_sum("", line, encode((TOPIC, torch.ones(2)))), "the shape [2]"),
    "junk": (small_sum, lambda line: small_sum("", line, torch.full([40], 7, dtype=torch.uint8)), "not made of"),
}


@pytest.mark.parametrize("culprit", "ad")
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_part_is_refused_by_name_whether_or_not_its_sender_serves_the_sum(fault, culprit, caplog):
    right, wrong, reason = WRONG[fault]
    others = "abcd".replace(culprit, "")
    with Network("abcd", listeners="a") as network:
        faulty = network.begin(lambda _, line: [wrong(line) for _ in range(3)], culprit)[culprit]
        assert set(network.each(right, others).values()) == {others}
        with pytest.raises(PeerError, match="is left out of the run, because it sent a message that was refused"):
            faulty.result(SECONDS)
    assert any(f"refuses a message from {culprit}, since" in line and reason in line for line in caplog.messages)


def mail_frame(sender, size, payload=b""):
    return Frame.of(["mail", [], sender, [], [99, ["part", 1, 1, 0], None, 0, size]], [payload]).packed()


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (lambda _: b"\x80\x04pickle", "not in litflock's format"),
        (lambda _: b'["mail",1,2]\n', "in the place of"),
        (lambda _: b'["other"]\n', "no known kind"),
        (lambda _: bytes(MOST_FRAME_BYTES + 1), "the limit is"),
        (lambda token: mail_frame(token, 2**40, bytes(CHUNK_BYTES)), "the limit is"),
        (lambda token: mail_frame(token, 16, b"short"), "not what its header says"),
    ],
)
def test_a_malformed_or_oversized_frame_costs_its_sender_the_link(frame, reason, caplog):
    with Network("abc", ["ab", "ac"], listeners="a") as network:
        token = network.lines["c"].member.token
        network.meddle = lambda sender, _, data: frame(token) if sender == "c" else data
        network.begin(sum_of, "c")
        assert set(network.each(sum_of, "ab").values()) == {"ab"}
        assert network.lines["a"].why_gone(token) == "was left out for a malformed message"
    assert any("a refuses a message from c, since" in line and reason in line for line in caplog.messages)


def test_one_members_complaint_drops_nobody():
    with Network("abcd") as network:
        for name in "bcd":
            network.lines["a"].complain(network.lines[name].member.token, "it seems wrong")
        assert [set(network.each(sum_of).values()) for _ in range(3)] == [{"abcd"}] * 3


def test_a_message_over_the_limit_is_refused_before_it_is_sent():
    with pytest.raises(UsageError, match="more than the 268,435,456"):
        Mail(Mesh(Notice(token="a", name="a"))).send(
            "b", ("x", 0, 0, 0), None, [bytes(BASE_LIMIT_BYTES // 4)] * 5, "user"
        )


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 2**21) | st.floats() | st.sampled_from(["", "a", "b", "mail", "\x1b"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("abc"), inner, max_size=2),
    max_leaves=6,
)


def damaged(tree, dice, replacement):
    """With one of its parts replaced."""
    if not (isinstance(tree, list | dict) and tree) or dice.random() < 0.1:
        return replacement
    key = dice.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    tree[key] = damaged(tree[key], dice, replacement)
    return tree


class Silent:
    id, peer, name = "1", "b", "b"

    def send(self, *_):
        pass

    def close(self):
        pass


@QUICK
@given(st.integers(0, 2**30), JSON, st.binary(max_size=20))
def test_a_frame_is_read_or_refused_and_never_raises(seed, replacement, payload):
    dice, mesh = random.Random(seed), Mesh(Notice(token="a", name="a"))
    Mail(mesh), mesh.attach(link := Silent())
    view = View(run="r", ballot=(1, "b"), members={"a": "a", "b": "b"}, hubs=["b"])
    notice = json.loads(json.dumps(Notice(token="b", name="b", links={"1": "a"}, view=view), default=vars))
    raw = json.dumps(damaged(notice, dice, replacement)).encode()
    mesh.receive(link, Frame.of(["news", ["b", 1, len(raw)]], [raw]).packed())
    assert ("b" in mesh.refused) == ("b" not in mesh.notices)
    mesh.paths(), mesh.spread_news(), mesh.refused.clear(), mesh.attach(link)
    header = damaged(["mail", [], "b", [0], [0, ["part", 1, 1, 0], None, 0, len(payload)]], dice, replacement)
    mesh.receive(link, json.dumps(header).encode() + b"\n" + payload)
    mesh.receive(link, payload)


@QUICK
@given(st.integers(0, 2**30), JSON)
def test_a_damaged_value_is_decoded_or_refused_and_never_raises_another_error(seed, replacement):
    dice = random.Random(seed)
    whole = encode({"a": (TOPIC, torch.ones(2, 3)), 4: [b"x", {1.5}, torch.float32, torch.arange(3).numpy()]})
    start = 8 + int.from_bytes(bytes(whole[:8].tolist()), "little")
    header = json.dumps(damaged(json.loads(bytes(whole[8:start].tolist())), dice, replacement)).encode()
    header += b" " * (-(8 + len(header)) % 16)
    rewritten = torch.cat(
        [torch.tensor(list(len(header).to_bytes(8, "little") + header), dtype=torch.uint8), whole[start:]]
    )
    flipped = whole.clone()
    flipped[dice.randrange(len(whole))] = dice.randrange(256)
    for message in rewritten, flipped, whole[: dice.randrange(len(whole))]:
        with suppress(MalformedMessageError):
            decode(message)


@settings(QUICK, max_examples=20)
@given(st.lists(st.sampled_from([0, 1, 17, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 5]), max_size=4))
def test_chunks_hold_the_buffers_bytes_in_order(sizes):
    buffers = [bytes([index + 1]) * size for index, size in enumerate(sizes)]
    frames = [unpack(Frame.of(["mail"], parts).packed())[1] for parts in chunks_of(buffers)]
    assert b"".join(frames) == b"".join(buffers) and {len(each) for each in frames[:-1]} <= {CHUNK_BYTES}


def test_a_notice_comes_back_as_it_was_sent():
    view = View(run="r", ballot=(1, "b"), members={"b": "Bodø"}, hubs=["b"])
    notice = Notice(token="b", name="Bodø", view=view, complaints={"c": (1, "why")}, facts={"x": [1]})
    assert typed(Notice, json.loads(json.dumps(notice, default=vars))) == notice
