"""The comparison with a control database can fail. tests/benchmarks/test_faults.py runs it for real."""

import pytest

from benchmarks.faults import upkeep
from tests.support.harness import run

pytestmark = pytest.mark.any_postgres

NO_DROPS = """
    CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''not today''; END';
    CREATE EVENT TRIGGER refuse ON ddl_command_start WHEN TAG IN ('DROP INDEX') EXECUTE FUNCTION refuse()
"""


def test_an_error_that_the_control_did_not_see_is_found(new_database):
    control, meddled = new_database(), new_database()
    run(meddled, NO_DROPS)
    tallies = [upkeep.run(dsn, seed=1, rounds=1, with_undodb=False) for dsn in (control, meddled)]
    assert tallies[0].errors == {}
    assert {"an index is built: P0001, not today", "undo: never succeeded"} <= set(
        upkeep.new_errors(*tallies)
    )
