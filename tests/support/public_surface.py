"""Describe what the manual shows to programs, and tell where one description breaks another.

Run in a release's checkout, with that release importable, this module prints the JSON for `tests/released/`.
"""

import ast
import contextlib
import functools
import inspect
import io
import json
import os
import pkgutil
import re
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
REQUIRED = "(required)"


def describe(thing):
    """A function's arguments, a class's bases and members, or a registry's entries."""
    if inspect.isclass(thing):
        bases = [_base_name(base) for base in thing.__mro__[1:]]
        return {"bases": bases, "arguments": _arguments(thing), "members": _members(thing)}
    if callable(thing):
        return {"arguments": _arguments(thing)}
    if isinstance(thing, Mapping):
        return {
            "members": {key: {"arguments": _arguments(each)} if callable(each) else {} for key, each in thing.items()}
        }
    return {}


def _is_ours(cls):
    return cls.__module__.split(".")[0] == "litflock"


def _base_name(cls):
    # Without the module, since a class may move behind its public path.
    return f"{cls.__module__.split('.')[0]}:{cls.__name__}"


def _arguments(function):
    """Each argument as "name KIND default"."""
    if inspect.isclass(function):
        makers = [base for base in function.__mro__ if "__init__" in vars(base) or "__new__" in vars(base)]
        if getattr(function, "_is_protocol", False) or not _is_ours(makers[0]):
            return []
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    return [f"{each.name} {each.kind.name} {_default(each)}" for each in parameters]


def _default(parameter):
    if parameter.default is parameter.empty:
        return REQUIRED
    return getattr(parameter.default, "__name__", None) or re.sub(r" at 0x\w+", "", repr(parameter.default))


def _members(cls):
    members = {}
    for name in sorted({*dir(cls), *(name for base in cls.__mro__ for name in _instance_attributes(base))}):
        if name.startswith("_"):
            continue
        member = inspect.getattr_static(cls, name, None)
        is_inherited = any(hasattr(base, name) for base in cls.__mro__ if not _is_ours(base))
        if is_inherited:
            # Lightning and torch decide how their hooks are called.
            members[name] = {"inherited": True}
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            members[name] = {"arguments": _arguments(getattr(cls, name))}
        else:
            members[name] = {"writable": not isinstance(member, property) or member.fset is not None}
    return members


@functools.cache
def _instance_attributes(cls):
    """The names that a class annotates, or that its methods assign on `self`."""
    if not _is_ours(cls):
        return set()
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {*inspect.get_annotations(cls), *(node.attr for node in stores if ast.unparse(node.value) == "self")}


def breaks(old, new, where=""):
    """Why a program written against the description `old` may fail against `new`. Additions are no break."""
    found = [f"{where} is no longer a {base}" for base in old.get("bases", []) if base not in new.get("bases", [])]
    if "arguments" in old:
        found += (
            _argument_breaks(old["arguments"], new["arguments"], where)
            if "arguments" in new
            else [f"{where} is no longer called"]
        )
    if "writable" in old and "arguments" in new:
        found.append(f"{where} has become a method")
    if old.get("writable") and not new.get("writable", True):
        found.append(f"{where} can no longer be set")
    for name, member in old.get("members", {}).items():
        now = new.get("members", {}).get(name)
        found += [f"{where}.{name} is gone"] if now is None else breaks(member, now, f"{where}.{name}")
    return found


def _argument_breaks(old, new, where):
    old, new = ([line.split(" ", 2) for line in lines] for lines in (old, new))
    found, now = [], {name: (kind, default) for name, kind, default in new}
    before, after = ([name for name, kind, _ in each if kind in POSITIONAL] for each in (old, new))
    takes_more = any(kind == "VAR_POSITIONAL" for _, kind, _ in old)
    if before != (after if takes_more else after[: len(before)]):
        found.append(f"{where} took {before} by position, and now takes {after}")
    for name, kind, default in old:
        if kind in VARIADIC:
            found += [] if any(kind == each[1] for each in new) else [f"{where} no longer takes *{name}"]
        elif name not in now or (now[name][0] == "POSITIONAL_ONLY" != kind):
            found.append(f"{where} no longer takes {name} by name")
        elif default not in (REQUIRED, now[name][1]):
            found.append(f"{where}: the default of {name} was {default}, and is {now[name][1]}")
    known = {name for name, _, _ in old}
    needed = [name for name, kind, default in new if name not in known and kind not in VARIADIC and default == REQUIRED]
    return found + [f"{where} now requires {name}" for name in needed]


def help_text(command):
    from litflock.scripts.cli import main

    text = io.StringIO()
    with mock.patch.dict(os.environ, COLUMNS="2000"), contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    return text.getvalue()


def describe_command(command):
    """The operands in order, and each spelling of each flag with its default, as `--help` shows them."""
    text = help_text(command)
    flags = dict.fromkeys(re.findall(r"\[(--\w+)", text.split("\n\n")[0]))
    for entry in re.findall(r"^  (-.*(?:\n {6,}.*)*)", text, re.MULTILINE):
        spellings = re.split(r"\s{2,}", entry)[0]
        default = re.search(r"default: ([^\n]*)\)\s*$", entry)
        value = REQUIRED if "(required" in entry else default and default[1]
        flags |= dict.fromkeys(re.findall(r"(?:^|, )(--?\w[\w.]*)", spellings), value)
    section = re.search(r"^positional arguments:\n((?:.+\n)+)", text, re.MULTILINE)
    return {"operands": len(re.findall(r"^  \S", section[1], re.MULTILINE)) if section else 0, "flags": flags}


def command_breaks(old, new):
    found = ["it takes fewer operands"] if new["operands"] < old["operands"] else []
    for flag, default in old["flags"].items():
        if flag not in new["flags"]:
            found.append(f"{flag} is gone")
        elif default not in (None, REQUIRED, new["flags"][flag]):
            found.append(f"the default of {flag} was {default}, and is {new['flags'][flag]}")
    added = {flag: default for flag, default in new["flags"].items() if flag not in old["flags"]}
    return found + [f"{flag} is required now" for flag, default in added.items() if default == REQUIRED]


def _commands(command=""):
    text = help_text(command)
    if "lists its flags" not in text:
        return [command]
    words = re.findall(r"^  (\w+) ", text, re.MULTILINE)
    return [each for word in words for each in _commands(f"{command} {word}".strip())]


def _manual(root):
    """The text of each page for users."""
    files = [root / "README.md", *root.glob("docs/*.md")]
    return {file.name: file.read_text() for file in files if file.name != "architecture.md"}


def _shown_paths(manual):
    """The names that a page imports, gives by their dotted path, or lists in the API reference."""
    paths = {"litflock.__version__"}
    for text in manual.values():
        for module, names in re.findall(r"from (litflock[\w.]*) import (\([^)]*\)|.*)", text):
            paths |= {f"{module}.{name}" for name in re.findall(r"(?<!as )\b(?!as\b)\w+", names.split("#")[0])}
        paths |= {path for path in re.findall(r"litflock(?:\.\w+)+", text) if not path.endswith(".NAME")}
        for module, names in re.findall(r"From `(.*)`:\n\n((?:.+\n)+)", text):
            paths |= {f"{module}.{name}" for name in re.findall(r"^- `(\w+)", names, re.MULTILINE)}
    return sorted(paths)


def _with_shown_members(description, name, manual):
    """Keeps the members that the name's entry in the API reference lists, or that another page about it shows."""
    entry = re.findall(rf"^- `{name}\b[^`]*`(.*(?:\n  - .*)*)", manual["api.md"], re.MULTILINE)
    pages = [text for page, text in manual.items() if page != "api.md" and re.search(rf"\b{name}\b", text)]
    shown = set(re.findall(r"(?:\w\.|`)([\w-]+)", "\n".join([*entry, *pages])))
    if "registry of" in "".join(entry):
        shown |= set(re.findall(r"[\w-]+", "".join(entry)))
    if "members" not in description:
        return description
    members = {key: each for key, each in description["members"].items() if key in shown and "inherited" not in each}
    return {**description, "members": members}


def _runnable_modules(manual):
    """What the pages run with `python -m`."""
    names = re.findall(r"python -m (litflock[\w.]*\w)", "".join(manual.values()))
    return sorted({name for name in names if not name.endswith(".NAME")} | {"litflock"})


def snapshot(root):
    manual = _manual(root)
    things = {path: pkgutil.resolve_name(path) for path in _shown_paths(manual)}
    names = {
        path: _with_shown_members(describe(thing), path.rpartition(".")[2], manual) for path, thing in things.items()
    }
    public = {_base_name(thing) for thing in things.values() if inspect.isclass(thing)}
    for description in names.values():
        if "bases" in description:
            # What callers test with `isinstance` or catch: a public class of ours, or a library's main classes.
            kinds = ["Error", "Exception", "Callback", "Strategy", "Module", "Dataset", "Loader"]
            description["bases"] = [
                base
                for base in description["bases"]
                if base in public or (base.endswith(tuple(kinds)) and not base.startswith("litflock"))
            ]
    return {
        "names": names,
        "commands": {command: describe_command(command) for command in _commands()},
        "runnable": _runnable_modules(manual),
    }


if __name__ == "__main__":
    # One line an entry keeps the file short enough to read.
    parts = []
    for title, part in snapshot(Path.cwd()).items():
        if isinstance(part, dict):
            lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
            parts.append(f'  "{title}": {{\n{lines}\n  }}')
        else:
            parts.append(f'  "{title}": {json.dumps(part)}')
    sys.stdout.write("{\n" + ",\n".join(parts) + "\n}\n")
