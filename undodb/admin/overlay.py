"""Lays `sql/cluster/` over the usual SQL, so that a database without Citus has none of it.

A cluster function with the name and arguments of a usual one takes its place. Where it calls `_core_NAME`,
the usual one is kept under that name.
"""

import re
from collections.abc import Sequence

_HEAD = re.compile(
    r"CREATE OR REPLACE FUNCTION undodb\.(?P<name>\w+)\((?P<arguments>.*?)\)\s+(?:RETURNS|LANGUAGE)",
    re.DOTALL,
)
_RECORDERS = ("_record_insert", "_record_update", "_record_delete", "_record_truncate", "_watch_moves")


def _signature(head: re.Match[str]) -> tuple[str, ...]:
    return head["name"], *head["arguments"].split()


def _core_name(name: str) -> str:
    return f"_core_{name.removeprefix('_')}"


def _kept(script: str, signatures: set[tuple[str, ...]]) -> str:
    for head in reversed(list(_HEAD.finditer(script))):
        if _signature(head) in signatures:
            name, start = head["name"], head.start("name")
            end = script.index("$$;\n", start)
            # A body may qualify an argument with the function's name.
            body = re.sub(rf"(?<![\w.]){name}\.", f"{_core_name(name)}.", script[head.end("name") : end])
            script = script[:start] + _core_name(name) + body + script[end:]
    return script


def _with_start(script: str, recorder_start: str) -> str:
    for name in _RECORDERS:
        if (place := script.find(f"FUNCTION undodb.{name}()")) >= 0:
            head, body, rest = script[place:].split("$$", 2)
            script = f"{script[:place]}{head}$$\nBEGIN\n{recorder_start}{body};\nEND $${rest}"
    return script


def overlaid(usual: Sequence[str], cluster: Sequence[str], recorder_start: str) -> list[str]:
    """The scripts that define a cluster's functions. Raises if the two no longer fit together."""
    everything = "".join(cluster)
    known = {_signature(head) for script in usual for head in _HEAD.finditer(script)}
    names = {name for name, *_ in known}
    defined = {_signature(head) for head in _HEAD.finditer(everything)}
    wrappers = {each for each in defined if each[0] in names or f".{_core_name(each[0])}(" in everything}
    if strays := sorted(name for name, *_ in wrappers - known):
        raise ValueError(f"sql/cluster/ replaces {', '.join(strays)}. Give it the usual name and arguments.")
    kept = {each for each in wrappers if f".{_core_name(each[0])}(" in everything}
    return [*(_with_start(_kept(script, kept), recorder_start) for script in usual), *cluster]
