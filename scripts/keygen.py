"""`litflock keygen`."""

from litflock.config.parser import read_config
from litflock.runs.keys_and_pings import KeygenConfig, keygen


def main(argv: list[str]) -> None:
    keygen(read_config(KeygenConfig, "keygen", argv))
