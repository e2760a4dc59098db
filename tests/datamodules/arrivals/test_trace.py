from pathlib import Path

import pytest

from litflock.common.errors import UsageError
from litflock.datamodules.arrivals import read_trace


def trace_of(text, encoding="utf-8"):
    Path("trace").write_bytes(text.encode(encoding))
    return read_trace("trace")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "[0.031, 0, 1.5]",
        "\r\n[\r\n 3.1e-2,\r\n 0,\r\n 1.5\r\n]",
        "0.031\n0\n1.5",
        "# from the gateway\r\n 0.031 \r\n\r\n0 # a burst\r\n1.5\r\n\r\n",
        'gap_seconds,\n"0.031",\n"0",\n"1.5",\n',
        "Gap (s)\n0,031\n0\n1,500\n",
    ],
)
def test_a_trace_as_people_save_it(text, encoding):
    assert trace_of(text, encoding) == [0.031, 0, 1.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[]", "is empty"),
        ("[0, 0]", "only gaps of 0"),
        ("[0.1, -0.2]", "negative gap -0.2 at entry 2"),
        ("0.1\n\n−0.2", "negative gap -0.2 at line 3"),
        ('[0.1, "soon"]', "'soon' at entry 2, which is not a number"),
        ("[true]", "not a number"),
        ("[[0.1]]", "not a number"),
        ("[NaN]", "not a number"),
        ("soon\n0.1", "'soon' at line 1"),
        ("0.1\n#DIV/0!", "'#DIV/0!' at line 2"),
        ("gap_ms\n31", "'gap_ms' at line 1"),
        ("1,500\n2", "'1,500' at line 1"),
        ("0.1,0.2", "not a number"),
        ("inf", "over a day"),
        (f"[{10**400}]", "over a day"),
        ("1766646000.5", "not timestamps"),
        ("[0.1, 0.2", "not valid JSON"),
        ('{"gaps": [1]}', "JSON object"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_trace_is_refused_with_its_place(text, message):
    with pytest.raises(UsageError, match=message):
        trace_of(text)
