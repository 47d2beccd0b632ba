"""The oracle test on distributed tables, without rewinds, which a cluster refuses."""

import pytest

from tests.sql.revert.test_oracle import FIRST, KINDS, LAST, SCHEMA, Trial
from tests.support.harness import connect, run


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_every_undo_equals_taking_the_changes_back_one_by_one(empty, seed):
    run(empty, SCHEMA)
    run(empty, "SELECT create_distributed_table('item', 'id')")
    run(empty, "SELECT create_distributed_table('tag', 'name')")
    with connect(empty) as conn:
        conn.execute(KINDS)
        # The trial reads the history of actions that it has not committed, which takes their own connection.
        conn.execute("SET citus.multi_shard_modify_mode = sequential")
        Trial(empty, conn, seed).play(rewinds=False)
