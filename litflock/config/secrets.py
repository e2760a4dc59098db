"""Keys, tokens and passwords among a command's settings, which must not reach what it shows, stores or uploads.

A secret is known by the name that it is given under, by its place in a URL, or by the look of a common kind of token.
"""

import argparse
import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from litflock.common.errors import UsageError

HIDDEN = "<hidden>"

#: Anywhere in a name, however it is split into words.
_SECRET_PARTS = re.compile(
    "passw(or)?d|passphrase|passcode|secret(?!ar)|credential|authori[sz]ation|connectionstr|webhook"
    "|(api|access|private|auth|account|licen[sc]e|encryption|signing|subscription)(key|token)"
)
_SECRET_WORDS = {"pwd", "pw", "auth", "creds", "cookie", "cookies", "bearer", "jwt", "dsn", "sas", "pat", "pin"}
#: These also name a column, a word piece or a small number, which the other words of the name or the value tell.
_DOUBTFUL_WORD = re.compile(r"\w*(key|token)s?|pass|sig|signature")
_HARMLESS_WORDS = {
    *("monitor", "metric", "loss", "label", "target", "input", "output", "image", "text", "feature", "column", "group"),
    *("sort", "mask", "pad", "bos", "eos", "unk", "sep", "cls", "special", "forward", "backward", "low", "high"),
    *("memory", "file", "path", "dir", "type", "pool", "pooling"),
}
_RANDOM_LOOKING = re.compile(r"(?=.*\d.*\d)(?=.*[A-Za-z])[A-Za-z\d+=-]{16,}")
_URL_USER = re.compile(
    r"(?<=://)[^\s/:@]*:[^\s/]*(?=@)|(?<=://)[^\s/?#,]+(?=@)|(?<=://)[^\s/:@]*:(?!\d+/)[^\s@,]*(?=@)"
)
_KNOWN_TOKEN = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*|(?<=\bBearer )[\w.~+/=-]{8,}|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[a-z]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
)
#: `name=`, `"name": ` and `--name `, as in options, queries, JSON, headers and command lines.
_NAMING = re.compile(r"""(?<![\w.-])(?:(--[\w.-]+) +(?!-)|([\w.-]+)(?:\s*=\s*|\\*["']\s*:\s*|: +))""")
#: A value ends with its quotes or brackets, or else where the next name begins.
_VALUE = re.compile(
    r"""\\+".*?\\+"|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\[[^\]]*\]|\([^)]*\)|\{[^}]*\}"""
    r"""|.+?(?=[,:;&]\s*[\w.-]+\s*=|,\s*["']|\s+--|["'}\]]*$)""",
    re.MULTILINE,
)
_SHORTEST_REMEMBERED = 6
#: The secrets that this process has met, since an error may quote one without its name.
_met: set[str] = set()


def without_secrets(value: Any) -> Any:
    """A copy of settings, or of text that spells them, with `HIDDEN` for each secret."""
    if isinstance(value, argparse.Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        value = vars(value)
    if isinstance(value, Mapping):
        return {name: _named(str(name), item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        # A word may name the next one: in a command line, or in a pair.
        names = ["", *(str(item) if len(value) == 2 or str(item).startswith("--") else "" for item in value)]
        items = [
            _named(name if re.fullmatch(r"[\w.-]+", name) and not str(item).startswith("--") else "", item)
            for name, item in zip(names, value, strict=False)
        ]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, os.PathLike):
        return value if (text := _text_without_secrets(str(value))) == str(value) else text
    return _text_without_secrets(value) if isinstance(value, str) else value


def shown(message: object) -> str:
    """A message for the terminal or a log, also without the secrets that `without_secrets` has met so far."""
    text = str(message)
    for secret in sorted(_met, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _KNOWN_TOKEN.sub(HIDDEN, _URL_USER.sub(HIDDEN, text))


def name_without_secrets(name: str) -> str:
    """The first releases named folders after settings, with other marks for punctuation, and some in lower case."""
    for secret in sorted(_met, key=len, reverse=True):
        name = re.sub(
            r"[\W_]+".join(map(re.escape, re.findall(r"[^\W_]+", secret) or [secret])), HIDDEN, name, flags=re.I
        )
    return name


def remember_secrets(settings: Any) -> None:
    """From now on, `shown` leaves out the secrets of these settings."""
    without_secrets(settings)


def refuse_hidden(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if HIDDEN in str(value):
            raise UsageError(f"--{name} has {HIDDEN} where a secret was left out of a file. Give it with the secret.")


def _named(name: str, value: Any) -> Any:
    return _hide(value) if _is_secret(name, value) else without_secrets(value)


def _is_secret(name: str, value: Any) -> bool:
    text = str(value).strip("\"'")
    if text.lower() in ("", "none", "null", "true", "false"):
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if _SECRET_PARTS.search("".join(words)):
        return True
    if _HARMLESS_WORDS.intersection(words) and not _RANDOM_LOOKING.fullmatch(text):
        return False
    is_small_number = re.fullmatch(r"-?\d{1,6}|-?\d*\.\d+|-?[\d.]+e-?\d{1,2}", text)
    return bool(
        _SECRET_WORDS.intersection(words) or (any(map(_DOUBTFUL_WORD.fullmatch, words)) and not is_small_number)
    )


def _hide(value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _hide(item)
    elif len(text := str(value).strip("\"'")) >= _SHORTEST_REMEMBERED and HIDDEN not in text:
        _met.add(text)
    return HIDDEN


def _text_without_secrets(text: str) -> str:
    for pattern in (_URL_USER, _KNOWN_TOKEN):
        text = pattern.sub(lambda found: _hide(found[0].rpartition(":")[2]), text)
    position = 0
    while naming := _NAMING.search(text, position):
        position = naming.end()
        if (value := _VALUE.match(text, position)) and _is_secret(naming[1] or naming[2], value[0]):
            text = text[:position] + _hide(value[0]) + text[value.end() :]
    return text
