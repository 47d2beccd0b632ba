"""Undos that once misreported (truthful.toml), and getting back after later writes (live.toml)."""

import pytest

from tests.support import recoveries

CASES = recoveries.cases("truthful.toml") | recoveries.cases("live.toml")


@pytest.fixture
def _roles(server):
    recoveries.ensure_roles(server)
    yield
    recoveries.drop_roles(server)


@pytest.mark.parametrize("name", CASES)
def test_case(_roles, server, installed, name):  # noqa: PT019  # The roles must outlast the databases.
    recoveries.check(server, installed, CASES[name])
