"""The private names of psycopg that this package uses, checked at import.

A hook that had been renamed would no longer be overridden, and calls would pass the gate unseen.
"""

import inspect
from importlib import import_module
from typing import Any

import psycopg

TESTED_UP_TO = "3.3"

# A function is listed with the parameters that are passed to it or taken from it.
_HOOKS = {
    "_connection_base.BaseConnection": """_start_query() _get_tx_start_command() _commit_gen() _rollback_gen()
        _check_connection_ok() _pipeline _prepared _autocommit _num_transactions""",
    "connection.Connection": "wait(gen) lock",
    "connection_async.AsyncConnection": "wait(gen) lock",
    "_cursor_base.BaseCursor": """_execute_gen(query,params,prepare,binary) _start_query(query) _reset()
        _convert_query(query,params) _set_results(results) _select_current_result(i)
        _start_copy_gen(statement)
        _stream_fetchone_gen(first) _conn _pgconn _tx _query _query_cls _last_query _rowcount
        _execmany_returning""",
    "_server_cursor_base.ServerCursorMixin": """_fetch_gen(num) _scroll_gen(value,mode)
        _make_declare_statement(query)""",
    "client_cursor.ClientCursorMixin": "_query_cls",
    "_pipeline_base.BasePipeline": "_sync_gen()",
    "_preparing.PrepareManager": """get(query,prepare) maybe_add_to_cache(query,prep,name)
        validate(key,prep,name,results) maintain_gen(conn) _names _to_flush""",
    "_preparing.Prepare": "NO YES SHOULD",
    "pq.PGconn": "_encoding",
    "generators": "send fetch fetch_many execute",
    "errors": "error_from_result(result,encoding)",
    "_encodings": "pg2pyenc",
}


def _find(path: str) -> Any:
    module, _, name = path.partition(".")
    try:
        found = import_module(f"psycopg.{module}")
    except ImportError:
        return None
    return getattr(found, name, None) if name else found


def _fault(owner: Any, hook: str) -> str | None:
    name, is_function, listed = hook.removesuffix(")").partition("(")
    if not hasattr(owner, name):
        is_set_on_instances = name in getattr(getattr(owner.__init__, "__code__", None), "co_names", ())
        return None if is_set_on_instances else f"{name} is missing"
    if is_function:
        wanted = list(filter(None, listed.split(",")))
        taken = list(inspect.signature(getattr(owner, name)).parameters.values())
        taken = [each for each in taken if each.name != "self"]
        needs_more = any(each.default is each.empty for each in taken[len(wanted) :])
        if needs_more or [each.name for each in taken[: len(wanted)]] != wanted:
            return f"{name} takes other arguments"
    return None


def check() -> None:
    faults = []
    for path, hooks in _HOOKS.items():
        if (owner := _find(path)) is None:
            faults.append(f"psycopg.{path} is missing")
        else:
            faults += [f"psycopg.{path}.{fault}" for hook in hooks.split() if (fault := _fault(owner, hook))]
    if faults:
        raise ImportError(
            f"undodb cannot guard the connections of psycopg {psycopg.__version__}: {'; '.join(faults)}. "
            f"Upgrade undodb, or run: pip install 'psycopg[binary]=={TESTED_UP_TO}.*'"
        )
