"""`litflock power`: profile, replay, split and restore GPU power limits."""

import importlib

from litflock.common.errors import UsageError

COMMANDS = {
    "profile": "Measure one GPU's time and energy by batch size and power limit",
    "replay": "Run the power-limit search over recorded curves",
    "split": "Choose batch shares and power limits for unequal GPUs",
    "restore": "Put back the power limits that a killed job left behind",
}


def main(argv: list[str]) -> None:
    command, *flags = argv or ["--help"]
    if command in ("-h", "--help"):
        rows = "\n".join(f"  {name:<8} {summary}" for name, summary in COMMANDS.items())
        print(f"usage: litflock power COMMAND [flags]\n\n{rows}\n\n`litflock power COMMAND --help` lists its flags.")
    elif command in COMMANDS:
        importlib.import_module(f"litflock.scripts.power_commands.{command}").main(flags)
    else:
        raise UsageError(f"Unknown power command {command!r}. Put one of these first: {', '.join(COMMANDS)}.")
