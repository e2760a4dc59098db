"""What a trace's heading says about its numbers: their unit, and whether they are gaps or times of arrival."""

import re
from dataclasses import dataclass

_SECONDS_PER_UNIT = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|mseconds?|milli\w*": 1e-3,
    r"[uµμ](s|secs?|seconds?)|micro(s|secs?|seconds?)?": 1e-6,
    r"ns|nsecs?|nano(s|secs?|seconds?)?": 1e-9,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
}
_NO_UNIT_OF_TIME = r"ticks?|cycles?|frames?|days?|hz|rps|qps|rates?|counts?|cs|ds|ps|(centi|deci|pico)\w+"
_GAP = r"gaps?|intervals?|inter|between|deltas?"
_TIME = r"times?|timestamps?"
_STEMS = re.compile(r"((?:gap|interval|arrival|timestamp|time)(?:s\b)?)")


@dataclass(frozen=True, kw_only=True)
class Heading:
    #: Seconds per unit, for each unit that it names.
    units: frozenset[float] = frozenset()
    #: A word for something that is no time, such as "ticks".
    foreign_unit: str | None = None
    names_gaps: bool = False
    names_times: bool = False


def read_heading(text: str) -> Heading | None:
    """None for text that says nothing about a trace."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|_", " ", text).lower()
    words = re.findall(r"[^\W\d]+", _STEMS.sub(r" \1 ", spaced))

    def first(pattern: str) -> str | None:
        return next((word for word in words if re.fullmatch(pattern, word)), None)

    if re.search(r"\d", text) or not (
        first(f"{_GAP}|{_TIME}|arrivals?|{'|'.join(_SECONDS_PER_UNIT)}") or "sec" in spaced
    ):
        return None
    rate = re.search(r"(\bper |/ ?)(s|secs?|seconds?|mins?|minutes?|h|hours?)\b", spaced)
    names_gaps = bool(first(_GAP))
    return Heading(
        units=frozenset(seconds for pattern, seconds in _SECONDS_PER_UNIT.items() if first(pattern)),
        foreign_unit=rate[0] if rate else first(_NO_UNIT_OF_TIME),
        names_gaps=names_gaps,
        names_times=not names_gaps and bool(first("timestamps?") or (first(_TIME) and first("arrivals?|arrived"))),
    )


def is_unit(text: str) -> bool:
    return any(re.fullmatch(f"(in )?({pattern})", text.strip().lower()) for pattern in _SECONDS_PER_UNIT)
