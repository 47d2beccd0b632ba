"""The steps that an install takes on a Citus cluster. It reaches the workers through the coordinator."""

from typing import Any

import psycopg
from psycopg.rows import scalar_row, tuple_row

from undodb.admin.scripts import worker_script
from undodb.errors import Refused

_Connection = psycopg.Connection[Any]

# Citus lets only a superuser run commands on its nodes, and an extension's objects cannot be replaced.
_IS_CLUSTER = """
    SELECT pg_catalog.array_agg(extname::pg_catalog.text) = '{citus}'
           AND pg_catalog.current_setting('is_superuser')::boolean
    FROM pg_catalog.pg_extension WHERE extname IN ('citus', 'undodb')
"""
_PLACE = """
    SELECT groupid = 0, EXISTS (SELECT FROM pg_catalog.pg_dist_node WHERE groupid = 0)
                        OR NOT EXISTS (SELECT FROM pg_catalog.pg_dist_node)
    FROM pg_catalog.pg_dist_local_group
"""
_WORKERS = """
    SELECT groupid, nodename, nodeport FROM pg_catalog.pg_dist_node
    WHERE groupid <> 0 AND noderole = 'primary' ORDER BY groupid
"""
_RUN = """
    SELECT success, result
    FROM pg_catalog.master_run_on_worker(ARRAY[%s::text], ARRAY[%s::int], ARRAY[%s::text], false)
"""
_IS_BARE = "SELECT pg_catalog.to_regclass('undodb.shard_changes') IS NULL"


def _row(conn: _Connection, query: str, *params: object) -> tuple[Any, ...]:
    with conn.transaction():
        [row] = conn.cursor(row_factory=tuple_row).execute(query, params or None, prepare=False).fetchall()
    return row


def is_cluster(conn: _Connection) -> bool:
    """Whether an install on this connection is one for a cluster."""
    with conn.transaction():
        return bool(conn.cursor(row_factory=scalar_row).execute(_IS_CLUSTER, prepare=False).fetchone())


def _workers(conn: _Connection) -> list[tuple[Any, ...]]:
    return conn.cursor(row_factory=tuple_row).execute(_WORKERS, prepare=False).fetchall()


def _run_on(conn: _Connection, host: str, port: int, script: str) -> str:
    succeeded, result = _row(conn, _RUN, host, port, script)
    if not succeeded:
        raise Refused(f"The worker {host}:{port} failed: {result}. Mend that, then run the install again.")
    return str(result)


def install_on_workers(conn: _Connection) -> list[int]:
    """Install or upgrade each worker, and return the groups of those that had no undodb."""
    is_coordinator, knows_itself = _row(conn, _PLACE)
    if not is_coordinator:
        raise Refused("This is a worker of a Citus cluster. Run the install on the coordinator.")
    if not knows_itself:
        raise Refused(
            "The workers do not know the coordinator's address, so it has no copy of the reference tables. "
            "Run SELECT citus_set_coordinator_host('HOST', PORT), then install again."
        )
    with conn.transaction():
        conn.execute("SELECT pg_catalog.replicate_reference_tables('block_writes')", prepare=False)
        workers = _workers(conn)
    bare = [group for group, host, port in workers if _run_on(conn, host, port, _IS_BARE) == "t"]
    script = worker_script()
    known = (
        [] if _row(conn, _IS_BARE)[0] else _row(conn, "SELECT ARRAY(SELECT group_id FROM undodb.nodes)")[0]
    )
    for group, host, port in workers:
        _run_on(conn, host, port, script)
        if group not in known:  # A worker that was cloned from another has a copy of that one's history.
            _run_on(conn, host, port, "DELETE FROM undodb.shard_changes WHERE true")
    return bare


def link_workers(conn: _Connection) -> None:
    """Make every worker reachable, and take over the history of those that have been drained."""
    _row(conn, "SELECT undodb._link_workers(undodb._workers_to_link(true))")
    while _row(conn, "SELECT undodb._empty_drained_workers()") == (True,):
        pass
    _row(conn, "SELECT undodb._link_workers(undodb._workers_to_link(false))")
    _row(conn, "SELECT undodb._copy_pauses()")
    for table in _row(conn, "SELECT ARRAY(SELECT logicalrelid::oid FROM pg_catalog.pg_dist_partition)")[0]:
        _row(conn, "SELECT undodb._fit_shards(%s::oid)", table)


def admit_owners(conn: _Connection) -> None:
    """Let Citus make shards of the tracked tables, which it does as their owners."""
    [grant] = _row(conn, "SELECT undodb._recorder_grant_sql()")
    if grant:
        with conn.transaction():
            conn.execute(grant, prepare=False)
            workers = _workers(conn)
        for _, host, port in workers:
            _run_on(conn, host, port, grant)
