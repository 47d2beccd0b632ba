"""The table of commands."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import typer

from undodb.admin.scripts import VERSION
from undodb.cli.commands import (
    approvals,
    columns,
    console,
    demo,
    execute,
    history,
    install,
    mcp,
    past,
    proxy,
    roles,
    salvage,
    settings,
    tasks,
    undo,
    worker,
)
from undodb.cli.commands import run as running
from undodb.cli.terminal import say

_Command = Callable[..., None]

_PANELS: dict[str, Sequence[_Command]] = {
    "Start": (demo.demo, install.install, install.status, install.extension, install.uninstall),
    "Write and undo": (
        execute.exec_,
        execute.preview,
        history.history,
        history.show,
        undo.undo,
        mcp.mcp,
    ),
    "Get data back": (past.as_of, undo.rewind, salvage.salvage, columns.column),
    "Any client": (running.run, proxy.proxy),
    "Supervise": (
        console.console,
        approvals.pending,
        approvals.approve,
        approvals.deny,
        roles.pause,
        roles.resume,
    ),
    "Tasks and effects": (worker.worker,),
    "Configure": (settings.policy, settings.track, settings.untrack, settings.allow, settings.event_triggers),
    "History and privacy": (settings.mask, settings.unmask, history.forget, history.purge),
    "Roles": (roles.exempt, roles.unexempt),
}


class _Group(NamedTuple):
    panel: str
    summary: str
    verbs: dict[str, _Command]


_GROUPS = {
    "task": _Group(
        "Tasks and effects",
        "Agents' tasks.",
        {
            "list": tasks.list_tasks,
            "show": tasks.show_task,
            "keep": tasks.keep_task,
            "roll-back": tasks.roll_back_task,
            "resolve": tasks.resolve_task,
        },
    ),
    "effect": _Group(
        "Tasks and effects",
        "Tool calls with effects outside the database.",
        {"list": tasks.list_effects, "resolve": tasks.resolve_effect},
    ),
    "agent": _Group(
        "Roles",
        "Roles that the database itself confines.",
        {"add": roles.add_agent, "remove": roles.remove_agent},
    ),
    "operator": _Group(
        "Roles",
        "Roles that may see, undo and approve.",
        {"add": roles.add_operator, "remove": roles.remove_operator},
    ),
}


def run(args: Sequence[str]) -> int:
    # Not app(): typer's own loop swallows Ctrl-C and a closed pipe, and prints errors as panels.
    command = typer.main.get_command(_app())
    try:
        with command.make_context("undodb", list(args or ["--help"])) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    return 0


def _app() -> typer.Typer:
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["--help", "-h"]})
    app.callback()(_root)
    for panel, commands in _PANELS.items():
        for command in commands:
            # SQL may start with a comment, which looks like an option.
            takes_sql = command.__module__ == execute.__name__
            app.command(
                command.__name__.rstrip("_").replace("_", "-"),
                rich_help_panel=panel,
                context_settings={
                    "ignore_unknown_options": takes_sql,
                    # The options after a program's name are that program's.
                    "allow_interspersed_args": command is not running.run,
                },
            )(command)
    for name, (panel, summary, verbs) in _GROUPS.items():
        group = typer.Typer(help=summary)
        for verb, command in verbs.items():
            group.command(verb)(command)
        app.add_typer(group, name=name, rich_help_panel=panel)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"undodb {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Undo for what AI agents write to Postgres. To see it work, run: undodb demo"""
