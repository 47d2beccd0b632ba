"""The gate beneath a psycopg connection. Every use of a private name of psycopg is in this package."""

from undodb.drivers.psycopg.hooks import check

check()
