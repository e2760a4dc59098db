"""`litflock keygen`."""

from litflock.config.parser import read_config
from litflock.launching.sites import KeygenConfig, keygen


def main(argv: list[str]) -> None:
    keygen(read_config(KeygenConfig, "keygen", argv))
