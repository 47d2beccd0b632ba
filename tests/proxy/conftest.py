"""A proxy in the test's own process, in front of a small shop."""

import logging
from contextlib import ExitStack

import pytest

from undodb.drivers.proxy.server import Proxy, Settings

SHOP = """
    CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL);
    INSERT INTO products VALUES (1, 'Cup'), (2, 'Pan'), (3, 'Lid');
    CREATE TABLE orders (product int REFERENCES products DEFERRABLE INITIALLY DEFERRED);
    CREATE TABLE loose (id int); INSERT INTO loose VALUES (1);
    CREATE FUNCTION loud(int) RETURNS int LANGUAGE plpgsql
    AS $$ BEGIN RAISE NOTICE 'at %', $1; RETURN $1; END $$;
"""
HELD = "DELETE FROM loose"


@pytest.fixture
def dsn(installed):
    return installed(SHOP, exclude=("loose",))


@pytest.fixture
def serve(new_database, caplog):
    """`serve(dsn, **settings)` starts a proxy and returns its URL. A session that crashes fails the test."""
    with ExitStack() as stack:

        def start(dsn, **settings):
            settings = {"host": "127.0.0.1", "port": 0, "actor": "bot"} | settings
            return stack.enter_context(Proxy(dsn, Settings(**settings))).url

        yield start
    assert [each.exc_text for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


@pytest.fixture
def url(serve, dsn):
    return serve(dsn)
