"""What the cluster's tests share."""

from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from tests.support.harness import rows, run, value
from tests.support.sessions import sessions

SHOP = [
    "CREATE TABLE country (code text PRIMARY KEY, name text)",
    "SELECT create_reference_table('country')",
    """CREATE TABLE customer (id int PRIMARY KEY, name text, card text,
                              country text REFERENCES country ON DELETE CASCADE)""",
    "SELECT create_distributed_table('customer', 'id')",
    "CREATE TABLE orders (customer int, id int, total numeric, PRIMARY KEY (customer, id))",
    "SELECT create_distributed_table('orders', 'customer')",
    "ALTER TABLE orders ADD FOREIGN KEY (customer) REFERENCES customer ON DELETE CASCADE",
    "CREATE TABLE note (id int PRIMARY KEY, body text)",
    """INSERT INTO country VALUES ('de', 'Germany'), ('fr', 'France');
       INSERT INTO customer SELECT n, 'c' || n, 'card' || n, CASE n % 2 WHEN 0 THEN 'de' ELSE 'fr' END
       FROM generate_series(1, 20) n;
       INSERT INTO orders SELECT c, n, c * n FROM generate_series(1, 20) c, generate_series(1, 3) n;
       INSERT INTO note VALUES (1, 'hello');
       GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC""",
]

_SCHEMAS = (
    "SELECT nspname FROM pg_namespace WHERE nspname !~ '^(pg_|citus|columnar|information_schema|undodb)'"
)
_DROP_PUBLIC = """SET citus.enable_ddl_propagation = off; ALTER EXTENSION citus DROP VIEW citus_tables;
                    ALTER EXTENSION citus DROP VIEW citus_schemas; DROP SCHEMA public CASCADE"""
_SHARDED = """SELECT string_agg(logicalrelid::text, ', ') FROM pg_dist_partition
              WHERE partmethod = 'h' AND logicalrelid IS DISTINCT FROM to_regclass('undodb.links')"""
_HISTORY = """SELECT tablename FROM pg_tables
              WHERE schemaname = 'undodb' AND tablename NOT IN ('scopes', 'nodes', 'links')"""


def wipeable(cluster, name):
    """A new database without the schema public. Citus has two views there, and would go with it."""
    dsn = cluster.create_database(name)
    for node in cluster.nodes:
        run(on(node, dsn), _DROP_PUBLIC)
    return dsn


def wipe(dsn, *, tables=True):
    """Remove the history, and the application's schemas too."""
    with sessions.borrow(dsn) as conn:
        conn.execute("SET undodb.own_ddl = on")
        if tables:
            # Citus cannot drop a table along with the type of its distribution column.
            if sharded := conn.execute(_SHARDED).fetchone()[0]:
                conn.execute(f"DROP TABLE {sharded} CASCADE")
            for (name,) in conn.execute(_SCHEMAS).fetchall():
                conn.execute(sql.SQL("DROP SCHEMA {} CASCADE").format(sql.Identifier(name)))
            conn.execute("CREATE SCHEMA public")
            conn.execute("GRANT ALL ON SCHEMA public TO PUBLIC")
        for (name,) in conn.execute(_HISTORY).fetchall():
            if tables or name != "layouts":
                conn.execute(sql.SQL("DELETE FROM undodb.{}").format(sql.Identifier(name)))
        conn.execute("SELECT run_command_on_workers('DELETE FROM undodb.shard_changes')")
    return dsn


def on(node, dsn):
    """The same database on another node."""
    return node.dsn(conninfo_to_dict(dsn)["dbname"])


def kept(cluster, dsn):
    """How many rows' changes each node keeps for its shards, the coordinator first."""
    query = "SELECT coalesce(sum(rows), 0) FROM undodb.shard_changes"
    return [value(on(node, dsn), query) for node in cluster.nodes]


def newest(dsn):
    return value(dsn, "SELECT handle FROM undodb.history LIMIT 1")


def history(dsn, columns="rows"):
    """Oldest first."""
    return rows(dsn, f"SELECT {columns} FROM undodb.history ORDER BY created_at")


def copies(dsn, table):
    """Each node's copy of a reference table."""
    query = "SELECT array_agg(t::text ORDER BY t::text) FROM %s t"
    return [
        text for (text,) in rows(dsn, "SELECT result FROM run_command_on_placements(%s, %s)", [table, query])
    ]


def port_of(dsn, table, key):
    """The port of the worker that has the key's shard."""
    query = """SELECT nodeport FROM pg_dist_shard_placement
               WHERE shardid = get_shard_id_for_distribution_column(%s, %s)"""
    return value(dsn, query, [table, key])


def node_of(cluster, dsn, table, key):
    """The same database on that worker."""
    port = port_of(dsn, table, key)
    return next(on(worker, dsn) for worker in cluster.workers if worker.port == port)
