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
        trial = Trial(empty, conn, seed)
        for turn in range(3):
            trial.mark_time()
            for _ in range(5):
                trial.transaction(trial.rng.choice(["bot", "bot", "app"]))
                trial.mark_time()
            if turn == 1:
                trial.task()
            moves = [trial.undo_handle, trial.undo_period, trial.undo_part, trial.cascade]
            for move in trial.rng.choices(moves, [3, 4, 2, 1], k=4) if trial.world.actions else []:
                move()
