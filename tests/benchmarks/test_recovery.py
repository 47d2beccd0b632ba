"""The recovery benchmark tells a repair from a loss."""

import pytest

from benchmarks.recovery import states, trial
from benchmarks.recovery.__main__ import holds, report
from tests.support.harness import run

pytestmark = pytest.mark.any_postgres


def test_there_are_enough_disasters():
    assert len({tuple(disaster.mistake) for disaster in trial.load()}) >= 25


def test_a_value_that_the_repair_takes_from_the_application_is_lost():
    def state(*values):
        return {("t", str(key), "n"): item for key, item in enumerate(values)}

    start, damaged, twin = state(1, 1, 1), state(0, 5, 9), state(1, 5, 2)
    assert states.score(start, (damaged, twin), (damaged, twin), None) == states.Outcome(wrong=2, lost=0)
    assert states.score(start, (damaged, twin), (start, twin), None) == states.Outcome(wrong=2, lost=2)
    assert states.score(start, (damaged, twin), (twin, twin), None) == states.Outcome(wrong=0, lost=0)


def test_one_disaster(server):
    [disaster] = [each for each in trial.load() if each.name == "update-without-where"]
    trial.set_up(server.dsn())
    try:
        result = trial.play(server.dsn(), disaster, seed=1)
    finally:
        for name in ("DATABASE twin_template", "DATABASE damaged_template", "ROLE shop"):
            run(server.dsn(), f"DROP {name}")
    assert result.outcomes["merge"].error
    assert 0 < result.outcomes["skip"].wrong < result.damage
    assert result.outcomes[trial.RESTORE].lost > 100
    assert holds([result])
    assert "| one command | 1 of 1 (100%) |" in report([result])
