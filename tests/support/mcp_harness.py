"""The SDK's own client, used without await, on a server in this process or in its own."""

import json
import os
import sys
from contextlib import ExitStack, contextmanager

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from tests.support.cli_harness import SHOP, spawn, wait_until
from tests.support.harness import value
from undodb.mcp.server import build
from undodb.mcp.settings import Settings
from undodb.mcp.tools import Tools

EXTRAS = """
    CREATE SEQUENCE tickets;
    CREATE TYPE mood AS ENUM ('glad', 'sad');
    CREATE TABLE notes (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body text DEFAULT '', mood mood);
    CREATE INDEX by_mood ON notes (mood);
    COMMENT ON COLUMN notes.body IS 'Markdown';
    CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM orders RETURNING 1';
    CREATE FUNCTION run(text) RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE $1; RETURN 1; END';
    CREATE FUNCTION rewind() RETURNS bigint STABLE LANGUAGE sql AS $$SELECT setval('tickets', 99)$$;
    CREATE FUNCTION twice(int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 2 * $1; END';
    CREATE VIEW innocent AS SELECT rewind();
"""


class Agent:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def start(self, tool, **arguments):
        """A future of the tool's whole result."""
        return self.portal.start_task_soon(self.client.call_tool, tool, arguments)

    def send(self, tool, **arguments):
        return self.start(tool, **arguments).result(timeout=60)

    def __call__(self, tool, **arguments):
        """The answer of a call that must succeed."""
        result = self.send(tool, **arguments)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    def error(self, tool, **arguments):
        result = self.send(tool, **arguments)
        assert result.is_error, result.content[0].text
        return result.content[0].text

    def held(self, sql, **arguments):
        answer = json.loads(self.error("execute", sql=sql, **arguments))
        assert (answer["status"], answer["handle"]) == ("held", None)
        return answer

    def value(self, sql):
        [[only]] = self("query", sql=sql)["rows"]
        return only


@contextmanager
def listening(dsn, *flags, **environment):
    """`undodb mcp --http` on a free loopback port. Gives its process, with `url` and `token` on it."""
    arguments = ["mcp", "--dsn", dsn, "--http", "--host", "127.0.0.1", "--port", "0", "--json", *flags]
    with spawn(*arguments, env=os.environ | environment) as process:
        try:
            announced = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read().decode()))
            process.url, process.token = announced["url"], announced["token"]
            yield process
        finally:
            process.terminate()


@pytest.fixture
def dsn(installed):
    return installed(SHOP + EXTRAS, exclude=("events",))


@pytest.fixture
def serve(dsn):
    """`serve(**settings)` serves in this process, and `serve(flags=[...])` over stdio."""
    with start_blocking_portal() as portal, ExitStack() as stack:

        def connect(flags=None, client=None, **settings):
            if flags is None:
                tools = portal.call(Tools, Settings(**{"dsn": dsn, "actor": "bot"} | settings))
                if tools.settings.has_outside_tools:
                    stack.enter_context(portal.wrap_async_context_manager(tools.opened()))
                else:
                    stack.callback(portal.call, tools.close)
                server = build(tools)
            else:
                arguments = ["-m", "undodb", "mcp", *flags]
                environment = os.environ | {"UNDODB_DSN": dsn}
                server = StdioServerParameters(command=sys.executable, args=arguments, env=environment)
            opened = portal.wrap_async_context_manager(Client(server, **client or {}))
            return Agent(portal, stack.enter_context(opened))

        yield connect


def wait_for_blocked(dsn, count):
    blocked = """SELECT count(*) FROM pg_stat_activity
                 WHERE datname = current_database() AND wait_event_type = 'Lock'"""
    wait_until(lambda: value(dsn, blocked) == count)
