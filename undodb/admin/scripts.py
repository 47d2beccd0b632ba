"""Builds the install script and the extension's files from `sql/` and `migrations/`."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

from psycopg import sql

from undodb.admin.overlay import overlaid

VERSION = version("undodb")
# The releases from which ALTER EXTENSION can update, with their formats.
_RELEASES = {"0.1.0": 1}
# The folders of `sql/`. Each calls only itself and those before it.
LAYERS = ("catalog", "log", "capture", "read", "revert", "gate", "tasks", "api")
# The same within `sql/cluster/`, which is installed only beside Citus.
CLUSTER_LAYERS = ("node", "coordinator")

# Every setting that changes a value's text form. The others are pinned where they matter.
_PINNED_SETTINGS = (
    "SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' SET IntervalStyle = 'postgres' "
    "SET extra_float_digits = 3 SET bytea_output = 'hex' SET lc_monetary = 'C' "
    "SET quote_all_identifiers = off"
)
# An event trigger must not run while its functions are half replaced.
_PAUSE_EVENTS = (
    "IF to_regproc('undodb._drop_event_triggers') IS NOT NULL THEN "
    "PERFORM undodb._drop_event_triggers(); END IF;"
)
_ON_THIS_NODE = "SET LOCAL citus.enable_ddl_propagation = off;"
_FINISH = (
    "DO $$ BEGIN PERFORM undodb._set_privileges(), undodb._guard_own_tables(); "
    "PERFORM undodb._create_event_triggers() WHERE undodb._event_triggers_are_wanted(); END $$;"
)


def packaged_folder(name: str) -> Path:
    """The wheel holds the SQL and the C inside the package; a checkout holds them beside it."""
    package = Path(__file__).parent.parent
    return packed if (packed := package / f"_{name}").is_dir() else package.parent / name


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _read_pinned(path: Path) -> str:
    return _read(path).replace("/* pinned settings */", _PINNED_SETTINGS)


def _step(name: str) -> str:
    return _read(packaged_folder("sql") / "install" / f"{name}.sql").replace(
        "/* format */", str(format_version())
    )


@cache
def _migrations() -> list[Path]:
    return sorted(packaged_folder("migrations").glob("*.sql"))


def _format_of(migration: Path) -> int:
    """A format's migration may be several files, which share their number."""
    return int(migration.name[:4])


def format_version() -> int:
    """The version of the stored format, which is the number of the last migration."""
    return _format_of(_migrations()[-1])


def _definitions() -> list[str]:
    """Every function and view. Views need the functions, so they come last."""
    paths = [path for layer in LAYERS for path in sorted((packaged_folder("sql") / layer).rglob("*.sql"))]
    constant = "CREATE OR REPLACE FUNCTION undodb.{}() RETURNS {} LANGUAGE sql STABLE AS $$ SELECT {} $$;"
    return [
        constant.format("_format_version", "int", format_version()),
        constant.format("_version", "text", f"'{VERSION}'"),
        *map(_read_pinned, sorted(paths, key=lambda path: path.name == "views.sql")),
    ]


def _only_if(condition: str, parts: Sequence[str]) -> str:
    return "\n\n".join([f"IF {condition} THEN", *parts, "END IF;"])


def _dollar_quoted(text: str, tag: str) -> str:
    while f"${tag}$" in text:  # The text may hold names that the user chose.
        tag += "_"
    return f"${tag}${text}${tag}$"


def _executed(script: str) -> str:
    """A block keeps a plan for each statement of its own, and every new function makes it check them all."""
    return "EXECUTE " + _dollar_quoted(f"\n{script}\n", "file") + ";"


def _as_one_statement(parts: Sequence[str]) -> str:
    return "DO " + _dollar_quoted("\n\n".join([" BEGIN", *parts, "END "]), "install") + ";\n"


def _upgrade(definitions: Sequence[str]) -> list[str]:
    migrations = [
        _only_if(f"current_setting('undodb.found_format')::int < {_format_of(path)}", [_read(path)])
        for path in _migrations()
    ]
    return [_PAUSE_EVENTS, *migrations, *map(_executed, definitions), _step("prune")]


def _defining() -> str:
    return _only_if(
        "NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'undodb')",
        [_step("no_cluster"), *_upgrade(_definitions()), _FINISH],
    )


def _set_up(schemas: Sequence[str], exclude: Sequence[str]) -> str:
    call = sql.SQL("PERFORM undodb._set_up({}, {}, current_setting('undodb.path')::name[]);")
    return call.format(sql.Literal(list(schemas)), sql.Literal(list(exclude))).as_string()


def install_script(
    schemas: Sequence[str] = (), exclude: Sequence[str] = (), *, define: bool = True, cover: bool = True
) -> str:
    """SQL that installs or upgrades undodb, and is safe to repeat.

    It is one statement, so it is atomic whether or not the client opens a transaction. Without `define`, or
    where undodb is an extension, it only brings the tracked tables up to date. Without `cover` it leaves the
    tables' triggers to `install`, which adds them in short transactions.
    """
    covering = "PERFORM undodb._cover_all();" if cover else ""
    return _as_one_statement(
        [
            _step("begin"),
            _step("no_old_extension"),
            _defining() if define else "",
            _set_up(schemas, exclude),
            covering,
            _step("end"),
        ]
    )


def _cluster_definitions() -> list[str]:
    folder = packaged_folder("sql") / "cluster"
    paths = [
        folder / "tables.sql",
        *(path for layer in CLUSTER_LAYERS for path in sorted((folder / layer).glob("*.sql"))),
        folder / "views.sql",
    ]
    return overlaid(_definitions(), [*map(_read_pinned, paths)], _read(folder / "recorder_start.sql"))


def coordinator_script(schemas: Sequence[str], exclude: Sequence[str], bare_workers: Sequence[int]) -> str:
    """`install_script` for a Citus coordinator, whose workers have been installed. It covers no table."""
    register = sql.SQL("PERFORM undodb._register_workers({});").format(sql.Literal(list(bare_workers)))
    return _as_one_statement(
        [
            _ON_THIS_NODE,
            _step("begin"),
            *_upgrade(_cluster_definitions()),
            _FINISH,
            register.as_string(),
            _set_up(schemas, exclude),
            _step("end"),
        ]
    )


def worker_script() -> str:
    """The same for a worker, which tracks no table of its own and follows no schema change."""
    return _as_one_statement(
        [
            _ON_THIS_NODE,
            _step("worker"),
            _step("begin"),
            *_upgrade(_cluster_definitions()),
            "PERFORM undodb._set_privileges();",
            _step("end"),
        ]
    )


def extension_files() -> dict[str, str]:
    """The files that `CREATE EXTENSION undodb` and `ALTER EXTENSION undodb UPDATE` need, by name."""
    control = (
        f"comment = 'Undo for what AI agents write'\ndefault_version = '{VERSION}'\n"
        "schema = undodb\nsuperuser = false\nencoding = 'UTF8'\n"
    )
    scripts = {
        VERSION: [_step("no_plain_install"), *map(_read, _migrations()), *_definitions()],
        **{
            f"{release}--{VERSION}": [
                f"DO $$ BEGIN {_PAUSE_EVENTS} END $$;",
                *(_read(path) for path in _migrations() if _format_of(path) > its_format),
                *_definitions(),
                _step("prune"),
            ]
            for release, its_format in _RELEASES.items()
        },
    }
    guard = (
        '\\echo Use "CREATE EXTENSION undodb" or "ALTER EXTENSION undodb UPDATE" to load this file. \\quit'
    )
    return {"undodb.control": control} | {
        f"undodb--{name}.sql": "\n\n".join(
            [guard, _step("begin"), *parts, _FINISH, _step("extension"), _step("end")]
        )
        for name, parts in scripts.items()
    }
