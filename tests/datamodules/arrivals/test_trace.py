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
        "# sent to us by the gateway, whose p99 was 30 ms\nInter-arrival time\n0.031\n0\n1.5",
        "arrivals\n0.031\n0\n1.5",
    ],
)
def test_a_trace_as_people_save_it(text, encoding):
    assert trace_of(text, encoding) == [0.031, 0, 1.5]


@pytest.mark.parametrize(
    ("heading", "seconds"),
    [
        *((heading, 1e-3) for heading in ("gap_ms", "gap_msec", "GAP [MS]", "gapMillis", "gapms", "Gaps in mSec")),
        *((heading, 1e-6) for heading in ("interval (µs)", "gap_usec", "interarrival_microseconds")),
        ("gap_ns", 1e-9),
        ("Gap (minutes)", 60),
        ("gaps", 1),
    ],
)
def test_a_heading_gives_the_unit(heading, seconds):
    assert trace_of(f"{heading}\n12\n25\n40") == pytest.approx([12 * seconds, 25 * seconds, 40 * seconds])


@pytest.mark.parametrize(
    "text", ["arrival_time_s\n12\n12.5\n14", "Timestamp (ms)\n1766646012000\n1766646012500\n1766646014000"]
)
def test_times_of_arrival_become_gaps(text):
    assert trace_of(text) == [0.5, 1.5]


@pytest.mark.parametrize(
    "text",
    [
        ",gap_ms\n0,12\n1,5\n2,7\n",
        "id,gap_ms\n1,12\n2,5\n3,7\n",
        '"","gap_ms"\n"1",12\n"2",5\n"3",7\n',
        "gap_ms,latency_ms\n12,300\n5,31\n7,\n",
        "\tgap_ms\n0\t12\n1\t5\n2\t7\n",
        "Gap (s);p99\n0,012;1\n0,005;2\n0,007;3\n",
        "id, arrival_time_ms\n0, 100\n1, 112\n2, 117\n3, 124\n",
        ",arrival_time_ms,gap_ms\n0,100,\n1,112,12.0\n2,117,5.0\n3,124,7.0\n",
        "```csv\nOur gateway,\n,\nid,gap_ms\n1,12\n2,5\n3,7\nTotal,24\n```\n",
        "Gap, s\n0,012\n0,005\n0,007\n",
    ],
)
def test_a_table_gives_the_column_that_its_heading_names(text):
    assert trace_of(text) == pytest.approx([0.012, 0.005, 0.007])


def test_rising_gaps_need_a_heading_that_says_so():
    assert trace_of("gap\n" + "\n".join(map(str, range(10)))) == list(range(10))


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
        ("gap (ticks)\n31", "no single unit"),
        ("gap (µ)\n31", "no single unit"),
        ("arrivals per second\n31", "no single unit"),
        ("gap_ms,gap_s\n31", "no single unit"),
        ("arrival_time\n12\n25\n40", "'arrival_time', which names no single unit"),
        ("time\n12\n25", "no single unit"),
        ("# gap_ms\n31", "comment 'gap_ms' at line 1"),
        ("# gaps in milliseconds\ngap\n31", "comment 'gaps in milliseconds'"),
        ("# arrival times\n1\n2", "comment 'arrival times'"),
        ("seconds\n12\n25\n40", "only ever rises"),
        ("1\n2\n2\n3\n4\n5\n6\n7\n8", "only ever rises"),
        ("[1, 2, 3, 4, 5, 6, 7, 8]", "only ever rises"),
        ("arrival_time_s\n1\n3\n2", "go back at line 4"),
        ("arrival_time_s\n1\nsoon", "'soon' at line 3"),
        ("1,500\n2", "'1,500' at line 1"),
        ("0.1,0.2", "not a number"),
        ("0,12\n1,5\n2,7", "row numbers"),
        ("gap_ms\n1,12\n2,5\n3,7", "row numbers"),
        ("id, gap_ms\n1,12\n5,5", "may be decimal or not"),
        ("id,latency_ms\n1,12", "no single one names the gaps"),
        ("id,gap_ms\n1,\n2,\n3,", "not a number"),
        ("id,gap_ms\n1,12,5", "line 2, which does not fit"),
        ("id,gap_ms\n1,12\n2,\n3,7", "line 3, which is not a number"),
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
