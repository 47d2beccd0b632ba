"""plpgsql_check on the functions as a cluster has them."""

import re

from tests.lint_sql import TABLES, findings
from tests.support.harness import prepare, run

ACCEPTED = re.compile(
    r"cannot determinate a result of dynamic SQL|^_run_on,.*\"answer\"|composite OUT variable"
)


def test_the_sql_has_no_findings(own_database):
    dsn = own_database()
    for statement in filter(str.strip, TABLES.split(";")):
        run(dsn, statement)
    found = findings(prepare(dsn, ""), "SET citus.enable_ddl_propagation = off")
    assert [each for each in found if not ACCEPTED.search(each)] == []
