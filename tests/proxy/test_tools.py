"""Real migration tools under `undodb run`, for an owner whose install has no event triggers."""

import re
import shlex

import pytest

from tests.support.cli_harness import COMMAND, cli
from tests.support.harness import as_role, prepare, run, value
from tests.support.migration_tools import TOOLS, succeed
from tests.support.schemas import loose_dump

pytestmark = pytest.mark.outside_tools


def contents(server, dsn):
    """All but the positions of sequences, which neither a rollback nor an undo turns back."""
    return loose_dump(server, dsn).rpartition("\n")[0]


@pytest.mark.parametrize("name", TOOLS)
def test_one_handle_undoes_a_tools_run(name, server, new_role, new_database, tmp_path):
    tool, owner = TOOLS[name], new_role("owner")
    dsn = as_role(new_database(owner=owner), owner)
    tool.prepare(tmp_path, dsn)
    # Otherwise a person is asked about drizzle-kit's switching row security off, and rightly.
    run(dsn, "REVOKE SELECT ON account FROM PUBLIC" if name == "drizzle-kit" else "SELECT")
    prepare(dsn, "SELECT")
    assert value(dsn, "SELECT count(*) FROM pg_event_trigger") == 0
    before = contents(server, dsn)

    script = " && ".join(map(shlex.join, tool.commands))
    done = succeed(tmp_path, dsn, *COMMAND, "run", "--", "sh", "-c", script)
    assert contents(server, dsn) != before
    assert value(dsn, "SELECT count(*) FROM undodb.requests") == 0
    [handle] = re.findall(r"undodb undo (\S+)$", done.stderr)
    assert cli("undo", handle, "--dsn", dsn).text
    assert contents(server, dsn) == before
