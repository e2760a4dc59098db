"""`litflock ping`."""

from litflock.config.parser import read_config
from litflock.runs.keys_and_pings import PingConfig, ping


def main(argv: list[str]) -> None:
    if not ping(read_config(PingConfig, "ping", argv)):
        raise SystemExit(1)
