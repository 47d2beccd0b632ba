"""Real clients work through the proxy, and all that they write can be taken back."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import pytest

from tests.support.harness import lacks, run, snapshot, value
from tests.support.migration_tools import node_modules
from tests.support.schemas import exact_dump

PROGRAMS = Path(__file__).parent / "programs"
JDBC_DRIVER = Path("/usr/share/java/postgresql.jar")


def output_of(*command, **options):
    if not shutil.which(command[0]):
        lacks(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def check_undone(dsn):
    """`check_undone(n)` finds n products, and then takes back all that the proxy's clients did."""
    before = snapshot(dsn)

    def check(products):
        assert value(dsn, "SELECT count(*) FROM products") == products
        run(dsn, "SELECT undodb.undo_since('bot', now() - interval '1 hour')")
        assert snapshot(dsn) == before

    return check


def test_psql(server, url, check_undone):
    script = r"""
        \d+ products
        \dt
        \df
        COPY products FROM STDIN;
4	Jug
\.
        SELECT 5 AS id \gset
        INSERT INTO products VALUES (:id, 'Pot') \; SELECT count(*) AS counted FROM products;
        \set FETCH_COUNT 2
        SELECT name || '!' FROM products;
        \copy products TO STDOUT CSV
    """
    shown = output_of(server.binaries / "psql", "-X", "-v", "ON_ERROR_STOP=1", url, input=script)
    assert [part for part in ("products_pkey", "undodb handle", "Pot!", "4,Jug") if part not in shown] == []
    check_undone(5)


@pytest.mark.outside_tools
def test_pg_dump(server, url, dsn, tmp_path):
    assert exact_dump(server, url) == exact_dump(server, dsn)
    output_of(
        server.binaries / "pg_dump", "--format=directory", "--jobs=2", "--file", tmp_path / "whole", url
    )
    listed = output_of(server.binaries / "pg_restore", "--list", tmp_path / "whole")
    assert "TABLE DATA public products" in listed
    assert "TABLE DATA undodb actions" in listed


@pytest.mark.outside_tools
def test_pgbench(server, url, check_undone):
    pgbench = server.binaries / "pgbench"
    output_of(pgbench, "--initialize", "--init-steps=dtgv", "--quiet", url)
    for mode in ("simple", "extended", "prepared"):
        shown = output_of(pgbench, "--no-vacuum", f"--protocol={mode}", "--client=2", "--transactions=2", url)
        assert "processed: 4/4" in shown
    check_undone(3)


@pytest.mark.any_postgres
def test_asyncpg(url, check_undone):
    async def work():
        conn = await asyncpg.connect(url)
        add = "INSERT INTO products VALUES ($1, $2)"
        assert await conn.fetchval(f"{add} RETURNING id", 10, "one") == 10
        await conn.executemany(add, [(11, "many"), (12, "many")])
        with pytest.raises(asyncpg.UniqueViolationError):
            await conn.executemany(add, [(13, "lost"), (13, "lost")])
        with pytest.raises(asyncpg.PostgresError) as held:
            await conn.execute("DELETE FROM loose WHERE id = $1", 1)
        assert held.value.sqlstate == "UD004"
        await conn.copy_records_to_table("products", records=[(14, "copied")])
        async with conn.transaction():
            ids = [row["id"] async for row in conn.cursor("SELECT * FROM products ORDER BY id", prefetch=2)]
        assert ids == [1, 2, 3, 10, 11, 12, 14]
        assert await conn.fetchval("SELECT array_agg(p ORDER BY id) FROM products p WHERE id < 2") == [
            (1, "Cup")
        ]
        with pytest.raises(TimeoutError):
            await conn.execute("SELECT pg_sleep(600)", timeout=0.2)
        await conn.reset()
        await conn.close()

    asyncio.run(work())
    check_undone(7)


@pytest.mark.outside_tools
def test_node_postgres_and_postgres_js(url, check_undone, tmp_path):
    (tmp_path / "node_modules").symlink_to(node_modules("pg@8", "pg-cursor@2", "postgres@3"))
    output_of("node", shutil.copy(PROGRAMS / "node.mjs", tmp_path), env={**os.environ, "DATABASE_URL": url})
    check_undone(7)


@pytest.mark.outside_tools
def test_jdbc(url, check_undone):
    if not JDBC_DRIVER.exists():
        lacks("libpostgresql-jdbc-java is not installed")
    parts = urlsplit(url)
    jdbc = f"jdbc:postgresql://{parts.hostname}:{parts.port}{parts.path}?user={parts.username}&password={parts.password}"
    output_of("java", "-ea", "-cp", JDBC_DRIVER, PROGRAMS / "Jdbc.java", jdbc)
    check_undone(14)
