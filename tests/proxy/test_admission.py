"""Who gets in, with which settings and within which limits, and how the proxy itself logs in."""

import os
import socket
import ssl
import struct
import subprocess
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support.cli_harness import cli, wait_until
from tests.support.harness import connect, prepare, run, value
from tests.support.protocol import Wire, message, query, sqlstates
from undodb.admin.server import Server
from undodb.drivers.proxy.server import Proxy, Settings

pytestmark = pytest.mark.any_postgres


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """For localhost, with its key in the same file."""
    path = tmp_path_factory.mktemp("tls") / "localhost.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-sha384"]
    name = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run(
        ["openssl", "req", "-x509", *key, *name, "-keyout", path, "-out", path],
        check=True,
        capture_output=True,
    )
    return path


def test_only_the_right_login_with_harmless_settings_gets_in(url):
    for options, refusal in [
        ({"password": "wrong"}, "password authentication failed"),
        ({"user": "other"}, "serves only the role"),
        ({"dbname": "postgres"}, "serves only the database"),
        ({"replication": "database"}, "replication connection"),
        ({"options": "-c session_replication_role=replica"}, "switches off triggers"),
        ({"options": "--Session-Replication-Role=replica"}, "switches off triggers"),
        ({"options": r"-c work_mem=1MB -cundodb.action=\(0,1\)"}, "belongs to undodb"),
        ({"options": "-c session_preload_libraries=auto_explain"}, "may not set"),
        ({"options": "-c replication=database"}, "may not set"),
        ({"options": "-P"}, "only settings"),
        ({"options": "-c work_mem=much"}, "invalid value"),
    ]:
        with pytest.raises(psycopg.OperationalError, match=refusal):
            connect(url, **options)
    with connect(
        url, options=r"-c search_path=a,\ b", application_name="tool", max_protocol_version="3.2"
    ) as conn:
        shown = conn.execute("SELECT current_setting('search_path'), current_setting('application_name')")
        assert shown.fetchone() == ("a, b", "tool")


def test_limits_get_a_clear_refusal(serve, dsn):
    url = serve(dsn, max_connections=1, max_message_bytes=1000)
    with Wire(url) as wire:
        with pytest.raises(psycopg.OperationalError, match="limit of 1 connections"):
            connect(url)
        wire.ask(query("COPY orders FROM STDIN"), until="G")
        assert ("C", b"COPY 600\0") in wire.ask(message("d", b"1\n" * 600), message("c"))
        [(_, error)] = wire.ask(b"Q\x7f\xff\xff\xff", until=None)
        assert (error["C"], "limit of 1,000" in error["M"]) == ("54000", True)
    with Wire(serve(dsn, idle_seconds=1)) as wire:
        assert sqlstates(wire.ask(query("BEGIN; DELETE FROM orders"), until=None)) == ["57P05"]
    assert value(dsn, "SELECT count(*) FROM orders") == 600


def test_stopping_ends_busy_and_idle_sessions_and_keeps_nothing_of_them(dsn):
    sleeping = (
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    )
    with Proxy(dsn, Settings(host="127.0.0.1", port=0)) as proxy:
        idle, busy = Wire(proxy.url), Wire(proxy.url)
        idle.ask(query("BEGIN; DELETE FROM products WHERE id = 1"))
        busy.send(query("DELETE FROM products WHERE id = 2; SELECT pg_sleep(600)"))
        wait_until(lambda: value(dsn, sleeping))
    with idle, busy:
        assert (sqlstates(idle.replies()), sqlstates(busy.replies())) == (["57P01"], ["57014", "57P01"])
    assert value(dsn, "SELECT count(*) FROM (SELECT FROM products FOR UPDATE NOWAIT) free") == 3


def test_another_address_than_loopback_needs_tls(dsn):
    assert "needs TLS" in cli("proxy", "--host", "0.0.0.0", "--port", "0", "--dsn", dsn).failure(2)
    missing = ["--host", "127.0.0.1", "--port", "0", "--tls-cert", "missing.pem"]
    assert "Cannot load" in cli("proxy", *missing, "--dsn", dsn).failure()


def test_clients_may_use_tls_and_can_be_made_to(dsn, certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate)
    with Proxy(dsn, Settings(host="127.0.0.1", port=0, tls=context)) as proxy:
        url, proxy._is_exposed = proxy.url, True  # as on a public address
        secure = {"host": "localhost", "hostaddr": "127.0.0.1", "sslrootcert": str(certificate)}
        with connect(url, sslmode="verify-full", **secure) as conn:
            assert (
                conn.execute("SELECT length(%s), repeat('x', 3000000)", ["y" * 3_000_000]).fetchone()[0]
                == 3e6
            )
        with pytest.raises(psycopg.OperationalError, match="only TLS"):
            connect(url, sslmode="disable")
        with socket.create_connection(("127.0.0.1", proxy.port), 60) as sock:
            sock.sendall(struct.pack("!II", 8, 80877103) + query("smuggled"))
            assert b"unencrypted data" in sock.makefile("rb").read()


def test_the_proxy_logs_in_as_libpq_would(server, serve, certificate, tmp_path):
    with Server(server.binaries, {"fsync": "off"}) as secured:
        dsn = prepare(secured.dsn(), "SELECT")
        folder = Path(value(dsn, "SHOW data_directory"))
        owner = folder.stat()
        rules = [
            "host all by_md5 all md5",
            "host all in_clear all password",
            "host all all all scram-sha-256",
        ]
        for name, text in {"tls.pem": certificate.read_text(), "pg_hba.conf": "\n".join(rules)}.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o600)
            os.chown(folder / name, owner.st_uid, owner.st_gid)
        for setting in ("ssl = on", "ssl_cert_file = 'tls.pem'", "ssl_key_file = 'tls.pem'"):
            run(dsn, f"ALTER SYSTEM SET {setting}")
        run(
            dsn,
            """CREATE ROLE by_scram SUPERUSER LOGIN PASSWORD 'ﬁne wörd'; SET password_encryption = md5;
               CREATE ROLE by_md5 SUPERUSER LOGIN PASSWORD 'ﬁne wörd';
               CREATE ROLE in_clear SUPERUSER LOGIN PASSWORD 'ﬁne wörd'; SELECT pg_reload_conf()""",
        )
        wait_until(lambda: value(dsn, "SHOW ssl") == "on")
        (passwords := tmp_path / "pgpass").write_text("*:*:*:*:ﬁne wörd", encoding="utf-8")
        passwords.chmod(0o600)
        where = {name: conninfo_to_dict(dsn)[name] for name in ("port", "dbname")}
        common = {"host": "localhost", "hostaddr": "127.0.0.1", "passfile": str(passwords), **where}
        verified = {"sslmode": "verify-full", "sslrootcert": str(certificate), "channel_binding": "require"}
        for user, options, is_encrypted in [
            ("by_scram", verified, True),
            ("by_scram", {"sslmode": "disable", "require_auth": "scram-sha-256"}, False),
            ("by_md5", {"sslmode": "require"}, True),
            ("in_clear", {}, True),
        ]:
            with connect(serve(make_conninfo(user=user, **common, **options))) as conn:
                found = conn.execute("SELECT session_user, ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
                assert found.fetchone() == (user, is_encrypted)
