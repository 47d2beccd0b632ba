"""`undodb mcp --http`, on loopback."""

# ruff: noqa: F811  # The fixtures are imported.

import socket
import ssl
import subprocess
from contextlib import asynccontextmanager, contextmanager

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.cli_harness import NAME, RENAME, cli, finish, wait_until
from tests.support.harness import rows, snapshot, value
from tests.support.mcp_harness import Agent, dsn, listening  # noqa: F401
from undodb.mcp import callers
from undodb.mcp.settings import Settings

pytestmark = pytest.mark.any_postgres

TOKEN = "a-token-of-our-own"
TASKS = "SELECT state, reasons FROM undodb.tasks ORDER BY created_at"
ADD = "INSERT INTO notes DEFAULT VALUES"
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@contextmanager
def agent_at(url, token, mode="auto", verify=True):
    @asynccontextmanager
    async def opened():
        async with (
            httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {token}"}, timeout=60, verify=verify
            ) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            yield client

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(opened()) as client:
        yield Agent(portal, client)


def test_who_is_let_in(dsn):
    flags = ["--allow-origin", "https://app.example.com/", "--allow-host", "mcp.example.com"]
    with listening(dsn, *flags, UNDODB_MCP_TOKEN=f"{TOKEN}\r\n") as server, httpx2.Client() as http:
        assert server.token is None

        def status(**headers):
            usual = {"Authorization": f"Bearer {TOKEN}", "Accept": "application/json, text/event-stream"}
            message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
            return http.post(server.url, json=message, headers=usual | headers).status_code

        for wrong in ("", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, b"Bearer \xe9"):
            assert status(Authorization=wrong) == 401
        for method in ("GET", "DELETE"):
            assert http.request(method, f"{server.url}?token={TOKEN}").headers["WWW-Authenticate"] == "Bearer"
        for origin in (
            "https://evil.example",
            "null",
            "http://localhost.evil.example",
            "http://app.example.com",
        ):
            assert status(Origin=origin) == status(Origin=origin, Authorization="") == 403
        assert status(Host="evil.example") == 421
        assert status() == status(Origin="http://localhost:6274") == status(Host="mcp.example.com") == 200
        assert status(Origin="https://app.example.com", Authorization=f"bearer  {TOKEN}") == 200
        asking = {"Origin": "https://app.example.com", "Access-Control-Request-Method": "POST"}
        assert (
            http.options(server.url, headers=asking).headers["Access-Control-Allow-Origin"]
            == asking["Origin"]
        )


def test_each_client_has_its_own_task(dsn):
    before = snapshot(dsn)
    with listening(dsn) as server:
        for mode, urls in (("legacy", ["", ""]), ("auto", ["?client=a", "?client=b"])):
            with (
                agent_at(server.url + urls[0], server.token, mode) as one,
                agent_at(server.url + urls[1], server.token, mode) as other,
            ):
                task = one("begin_task", goal="Rename")["handle"]
                assert one("execute", sql=RENAME)["task"] == task
                added = other("execute", sql=ADD)
                assert "No task is open" in other.error("finish_task")
                one("finish_task", keep=False)
                assert (added["task"], other.value(NAME), value(dsn, "SELECT count(*) FROM notes")) == (
                    None,
                    "Coffee mug",
                    1,
                )
                other("undo", handle=added["handle"])

        with agent_at(server.url, server.token, "legacy") as leaving:
            leaving("begin_task", goal="Rename")
            leaving("execute", sql=RENAME)
        assert rows(dsn, TASKS)[-1] == ("rolled_back", ["its client went away"])

        with agent_at(server.url, server.token) as staying:
            staying("begin_task", goal="Rename")
            staying("execute", sql=RENAME)
        server.terminate()
        ended = finish(server)
    assert (ended.status, ended.err, snapshot(dsn)) == (0, "", before)
    assert rows(dsn, TASKS)[3] == ("rolled_back", ["its client went away"])


def test_a_silent_clients_task_is_rolled_back_over_tls(dsn, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    making = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with (
        listening(dsn, "--idle-timeout", "1", "--tls-cert", cert, "--tls-key", key) as server,
        agent_at(server.url, server.token, verify=ssl.create_default_context(cafile=cert)) as agent,
    ):
        assert server.url.startswith("https://127.0.0.1:")
        agent("begin_task", goal="Rename")
        wait_until(lambda: rows(dsn, TASKS) == [("rolled_back", ["its client sent nothing for 1 seconds"])])
        assert "the task ended with it" in agent.error("execute", sql=RENAME)
        assert "rolled_back" in agent.error("finish_task")
        assert agent("execute", sql=RENAME)["task"] is None


def test_connections_are_bounded(dsn, monkeypatch):
    monkeypatch.setattr(callers, "MAX_WRITERS", 2)
    monkeypatch.setattr(callers, "_name", lambda name: name)
    known = callers.Callers(Settings(dsn))
    with start_blocking_portal() as portal:
        links = [portal.call(known.run, name, lambda conn, _: conn) for name in "abc"]
        assert [conn.closed for conn in links] == [True, False, False]
        for name in "ab":
            portal.call(known.run, name, lambda conn, tasks: tasks.begin(conn, "Stay", None))
        with pytest.raises(callers.Problem, match="2 other clients"):
            portal.call(known.run, "c", lambda *_: None)
        portal.call(known.close)
    assert [state for state, _ in rows(dsn, TASKS)] == ["rolled_back"] * 2


def test_wrong_options(dsn, tmp_path):
    def failure(*flags, status=2):
        return cli("mcp", "--dsn", dsn, "--http", "--port", "0", *flags).failure(status)

    assert "goes with --http" in cli("mcp", "--dsn", dsn, "--port", "0").failure(2)
    assert "in the clear" in failure("--host", "db.invalid")
    assert "16 or more" in failure("--token", "short")
    assert "one origin" in failure("--allow-origin", "*")
    assert "certificate cannot be used" in failure("--tls-cert", tmp_path / "none.pem")
    assert "not a folder" in failure("--shell", tmp_path / "none", status=1)
    assert "No such file" in failure("--gateway", tmp_path / "none.toml", status=1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure("--port", taken.getsockname()[1], status=1)
