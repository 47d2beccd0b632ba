"""Every public name, one to a line. `python -m tests.released.names` adds the new ones to names.txt."""

import asyncio
import enum
import importlib
import inspect
import re
from pathlib import Path

import psycopg
import pydantic
import typer

from tests.support.harness import prepare, rows
from undodb.admin.binaries import find_binaries
from undodb.admin.server import Server
from undodb.cli.app import _app
from undodb.console import create_app
from undodb.mcp.server import build
from undodb.mcp.settings import Settings
from undodb.mcp.tools import Tools

PINNED = Path(__file__).with_suffix(".txt")
MODULES = (
    "undodb",
    "undodb.rules",
    "undodb.files",
    "undodb.judge",
    "undodb.sqlalchemy",
    "undodb.console",
    "undodb.shell",
)

_SQL = """
    SELECT format('sql %s.%s(%s) -> %s', pronamespace::regnamespace, proname, pg_get_function_arguments(oid),
                  pg_get_function_result(oid))
    FROM pg_proc WHERE pronamespace IN ('undodb'::regnamespace, 'public'::regnamespace) AND proname !~ '^_'
    UNION ALL
    SELECT format('sql %s column %s: %s %s', attrelid::regclass, attnum, attname, atttypid::regtype)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE relnamespace = 'undodb'::regnamespace AND relkind = 'v' AND attnum > 0
    UNION ALL
    SELECT 'sql policy ' || name FROM undodb.policy()
    UNION ALL
    SELECT 'sql status ' || jsonb_object_keys(undodb.status())
"""


def _parameters(place, function):
    """A line each, so that a new optional one changes no other line."""
    yield f"python {place}()"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        is_placed = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        name = {each.POSITIONAL_ONLY: "_", each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(
            each.kind, each.name
        )
        is_required = each.default is each.empty and "*" not in name
        lead = f"{position}: " if is_placed else ""
        yield f"python {place}({lead}{name}{' required' * is_required})"


def _members(place, kind):
    yield f"python {place}"
    ours = [base for base in kind.__mro__ if base.__module__.startswith("undodb")]
    if issubclass(kind, enum.Enum):
        yield from (f"python {place}.{member.name} = {member.value}" for member in kind)
        return
    if issubclass(kind, psycopg.Error):
        yield f"python {place} sqlstate {kind.sqlstate}"
    if issubclass(kind, pydantic.BaseModel):
        yield from (f"python {place}.{field}" for field in kind.model_fields)
        return
    assigned = re.findall(r"self\.(\w+)[^=\n.(]* = ", "".join(map(inspect.getsource, ours)))
    for name in {
        *assigned,
        *(name for base in ours for name in (*vars(base), *inspect.get_annotations(base))),
    }:
        member = getattr(kind, name, None)
        if name in ("__init__", "__call__") and not issubclass(kind, psycopg.Error) and "Task" not in place:
            yield from _parameters(f"{place}.{name}", member)
        elif not name.startswith("_"):
            yield from (
                _parameters(f"{place}.{name}", member)
                if inspect.isroutine(member)
                else [f"python {place}.{name}"]
            )


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found, place = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(found):
                yield from _members(place, found)
            else:
                yield from _parameters(place, found) if inspect.isroutine(found) else [f"python {place}"]


def command_names(command=None, place="undodb"):
    command = command or typer.main.get_command(_app())
    yield f"cli {place}"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, each in enumerate(arguments):
        yield f"cli {place} argument {position}{' required' if each.required else ''}"
    for each in command.params:
        if each not in arguments:
            yield from (f"cli {place} {flag}" for flag in (*each.opts, *each.secondary_opts))
        if isinstance(choices := each.type_descriptor.annotation, enum.EnumType):
            yield from (f"cli {place} {each.name} = {choice.value}" for choice in choices)
    for name, below in getattr(command, "commands", {}).items():
        yield from command_names(below, f"{place} {name}")


def served_names():
    for tool in asyncio.run(build(Tools(Settings())).list_tools()):
        yield f"mcp {tool.name}"
        for name in tool.input_schema["properties"]:
            is_required = name in tool.input_schema.get("required", ())
            yield f"mcp {tool.name} takes {name}{' required' * is_required}"
        yield from (
            f"mcp {tool.name} gives {name}" for name in (tool.output_schema or {}).get("properties", ())
        )
    for route in create_app(user=lambda _: None).routes:
        yield from (
            f"console {method} {route.path}" for method in getattr(route, "methods", set()) - {"HEAD"}
        )


def public_names(dsn):
    return {*python_names(), *command_names(), *served_names(), *(line for (line,) in rows(dsn, _SQL))}


def pinned_names():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    with Server(find_binaries(None), {}, trust=True) as server:
        names = pinned_names() | public_names(prepare(server.dsn(), "SELECT"))
    PINNED.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")
