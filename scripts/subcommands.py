"""The word that picks a command. It imports nothing heavy, so that `--help` answers at once."""

from collections.abc import Mapping, Sequence

from litflock.common.errors import UsageError


def choose(
    program: str, summaries: Mapping[str, str], argv: Sequence[str], noun: str = "command", operands: str = ""
) -> tuple[str | None, list[str]]:
    """The first word and the flags after it. If that asks for help, it is printed, and the word is None."""
    word, *flags = argv or ["--help"]
    if word in ("-h", "--help"):
        width = max(map(len, summaries)) + 1
        rows = "\n".join(f"  {name:<{width}} {summary}" for name, summary in summaries.items())
        call = f"{program} {noun.upper()}"
        print(f"usage: {call} {operands}[flags]\n\n{rows}\n\n`{call} --help` lists its flags.")
        return None, flags
    if word not in summaries:
        raise UsageError(f"Unknown {noun} {word!r}. Follow `{program}` with one of: {', '.join(summaries)}.")
    return word, flags
