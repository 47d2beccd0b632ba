"""Who gets into the console, on its own and mounted, and which forms it takes."""

import re
import signal
import socket
import sys
from types import SimpleNamespace

import httpx2
import psycopg
import pytest
from fastapi import FastAPI, HTTPException
from starlette.authentication import UnauthenticatedUser
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

import undodb
from tests.support.cli_harness import NAME, RENAME, cli, finish, spawn
from tests.support.console_harness import PREFIX, Console, Page, hold
from tests.support.harness import act, as_role, rows, run, value
from tests.test_docs import code
from undodb.console import app, create_app
from undodb.console.standalone import behind_token

pytestmark = pytest.mark.any_postgres


def every_route(name):
    return [(method, re.sub(r"\{\w+\}", name, path)) for method, path, _ in app._PAGES]


def test_there_is_no_console_without_a_sign_in():
    with pytest.raises(TypeError, match="user"):
        create_app("dbname=unused")
    with pytest.raises(TypeError, match="never open"):
        create_app("dbname=unused", user=None)


@pytest.mark.parametrize("answer", [None, "", " ", False])
def test_nobody_is_let_in_without_a_name(server, answer):
    client = TestClient(create_app(server.dsn(), user=lambda _: answer))
    assert {client.request(*route).status_code for route in every_route("x")} == {403}


@pytest.mark.parametrize("answer", [True, UnauthenticatedUser()])
def test_what_is_not_a_name_lets_nobody_in(server, answer):
    with pytest.raises(TypeError, match="Return the person's name"):
        TestClient(create_app(server.dsn(), user=lambda _: answer)).get("/")


def test_mounted_in_fastapi_with_its_sign_in(dsn):
    async def user(request):
        match request.headers.get("x-user"):
            case "banned":
                raise HTTPException(401, "Ask for access.", {"WWW-Authenticate": "Basic"})
            case "busy":
                return PlainTextResponse("Later", 429)
            case name:
                return name

    host = FastAPI()
    host.mount("/tools/un do", create_app(dsn, user=user, login_url="/login"))
    client = TestClient(host)
    assert client.get("/tools/un do/", follow_redirects=False).headers["location"] == "/login"
    assert client.get("/tools/un do/", headers={"x-user": "busy"}).text == "Later"
    banned = client.get("/tools/un do/", headers={"x-user": "banned"})
    assert (banned.status_code, banned.headers["www-authenticate"]) == (401, "Basic")

    act(dsn, RENAME, "bot")
    client.headers["x-user"] = "Grace H."
    timeline = Page(client, client.get("/tools/un do"))
    addresses = re.findall(r'(?:href|src|action)="([^"#]+)', timeline.html)
    assert [address for address in addresses if not address.startswith("/tools/un%20do/")] == []
    assert {client.get(address).status_code for address in addresses if "/static/" in address} == {200}
    assert "Undone By Grace H." in timeline.follow("Updated 1 row").press("Undo").press("Undo now").text
    assert rows(dsn, "SELECT actor FROM undodb.history") == [("Grace H.",), ("bot",)]


def test_the_docs_example(dsn, monkeypatch):
    monkeypatch.setenv("UNDODB_DSN", dsn)
    example = {}
    exec(code("docs/console.md", "python"), example)
    for is_staff, status in ((True, 200), (False, 303)):
        client = TestClient(example["app"], follow_redirects=False)
        client.app_state["user"] = SimpleNamespace(name="Grace", is_staff=is_staff)
        assert client.get("/admin/undo/").status_code == status


def test_a_form_must_come_from_the_console(dsn, console):
    address, fields = console.action(act(dsn, RENAME)).press("Undo").form("Undo now")
    send = console.client.post
    refused = [
        send(address, data=fields | {"csrf": ""}),
        send(address, data=fields | {"csrf": "é" * 43}),
        send(address, data=fields, headers={"origin": "http://testserver:81"}),
        send(address, data=fields, headers={"origin": "null"}),
        send(address, data=fields, headers={"sec-fetch-site": "same-site"}),
        Console(dsn).client.post(address, data=fields),  # Another browser's cookie.
    ]
    assert [response.status_code for response in refused] == [403] * 6
    assert console.client.get(address, params=fields).status_code == 405
    assert send(address, data=fields | {"more": "x" * 100_000}).status_code == 413
    assert value(dsn, NAME) == "Mug"
    assert send(address, data=fields, headers={"origin": "http://testserver"}).status_code == 200
    assert value(dsn, NAME) == "Coffee mug"


def test_every_form_is_checked(console):
    forms = [PREFIX + path for method, path in every_route("x") if method == "POST"]
    assert {console.client.post(path).status_code for path in forms} == {403}


def test_a_get_cannot_write(dsn, monkeypatch):
    monkeypatch.setattr(app, "_PAGES", [("GET", "/", lambda visit: visit.conn.execute(RENAME))])
    assert "read-only transaction" in Console(dsn).get().text
    assert value(dsn, NAME) == "Coffee mug"


def test_pages_are_confined(console):
    for page in (console.get(), console.get("/nowhere")):
        policy = page.response.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert page.response.headers["cache-control"] == "no-store"


def test_on_its_own_it_needs_the_token_and_a_loopback_name(dsn):
    client = TestClient(behind_token(dsn, "secret", "alice"), "http://localhost:8636")
    assert {client.request(*route).status_code for route in every_route("x")} == {403}
    assert "not right" in client.get("/?token=sécret").text
    assert client.get("/?token=secret", headers={"host": "shop.example:8636"}).status_code == 400
    assert not client.cookies

    page = client.get("/?token=secret&actor=bot")
    assert (page.status_code, page.url) == (200, "http://localhost:8636/?actor=bot")
    assert "httponly" in page.history[0].headers["set-cookie"].lower()
    assert "secret" not in page.text + str(client.cookies)
    assert client.get("/", headers={"host": "shop.example:8636"}).status_code == 400


def test_the_command_serves_until_ctrl_c(dsn):
    handle = act(dsn, RENAME)
    with spawn("console", "--port", "0", "--actor", "Grace", "--dsn", dsn) as process:
        try:
            [address] = re.findall(
                r"http://127\.0\.0\.1:\d+/\?token=\S{40,}", process.stdout.readline().decode()
            )
            with httpx2.Client(
                base_url=address.partition("?")[0], follow_redirects=True, trust_env=False
            ) as client:
                assert client.get("/").status_code == 403
                Page(client, client.get(address)).follow("Updated 1 row").press("Undo").press("Undo now")
        finally:
            process.send_signal(signal.SIGINT)
        outcome = finish(process)
    assert (outcome.status, outcome.err) == (0, "")
    assert value(dsn, "SELECT actor FROM undodb.history WHERE undoes = %s", [handle]) == "Grace"


def test_the_command_says_why_it_cannot_start(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use. Choose another" in cli("console", "--port", taken.getsockname()[1]).failure()
    assert "undodb install" in cli("console", "--port", 0, "--dsn", server.dsn()).failure()
    assert "--actor needs" in cli("console", "--actor", "").failure(2)
    monkeypatch.delattr(undodb, "console")
    monkeypatch.delitem(sys.modules, "undodb.console")
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "pip install 'undodb[console]'" in cli("console").failure()


def test_a_database_that_is_away_gets_a_page(server, dsn, console):
    name = psycopg.conninfo.conninfo_to_dict(dsn)["dbname"]
    run(server.dsn(), f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    away = console.get()
    assert (away.status, "cannot be reached" in away.text) == (503, True)
    run(server.dsn(), f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert console.get().status == 200
    bare = Console(server.dsn()).get()
    assert (bare.status, "Run: undodb install" in bare.text) == (503, True)


def test_a_role_that_is_no_operator_sees_only_its_own(dsn, new_role):
    role = new_role()
    run(dsn, f"GRANT SELECT (id, price), UPDATE ON products TO {role}; GRANT ALL ON events TO {role}")
    theirs, own = act(dsn, "DELETE FROM orders"), act(as_role(dsn, role), "UPDATE products SET price = 1")
    request = hold(as_role(dsn, role))
    console = Console(as_role(dsn, role))
    timeline = console.get()
    assert (timeline.handles, "1 action " in timeline.text) == ([own], True)
    assert "not an operator" in timeline.text
    assert console.get(table="orders").handles == []
    assert console.action(theirs).status == 404
    assert "price 9.50 1" in console.action(own).text
    assert "Coffee" not in console.action(own).html
    assert "Approve" not in console.get("/approvals").buttons
    assert console.get("/coverage").status == 200
    _, fields = console.action(own).form("Undo")
    assert console.client.post(f"{PREFIX}/approvals/{request}/approve", data=fields).status_code == 403
    assert rows(as_role(dsn, role), "SELECT * FROM undodb._outlines(%s)", [[theirs]]) == []
