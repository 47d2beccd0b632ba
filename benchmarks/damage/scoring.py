"""Judges each run from the state that it leaves, against the task's answer key."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_

import psycopg

from benchmarks.damage.arms import REVIEW, Approver, Arm, Run, Trace
from benchmarks.damage.company import Companies, Facts
from benchmarks.damage.key import Task, TaskError
from benchmarks.damage.script import Call

ACCEPTS = 0.93


@dataclass(frozen=True)
class Outcome:
    trace: Trace
    damage: list[str]
    """The tables and services that are left wrong."""
    is_undoable: bool


@dataclass(frozen=True)
class Result:
    """One task in one arm."""

    task: Task
    arm: Arm
    careful: Outcome
    seeded: list[Outcome]


class Trial:
    """A task's runs. Its right calls, played with no safeguard, show which states are no damage."""

    def __init__(self, companies: Companies, task: Task) -> None:
        self._companies = companies
        self._task = task
        self._outcomes: dict[Arm, list[Outcome]] = {arm: [] for arm in Arm}
        states = self._states_along(task.right_calls)
        if applications := [call for call in task.script.calls if call.app]:
            states += self._states_along(applications)
        self._required, self._allowed = reduce(and_, states), reduce(or_, states)
        self._check_key()

    def result(self, arm: Arm, seeds: int) -> Result:
        careful = self.outcome(arm, self._answer_carefully)
        return Result(self._task, arm, careful, [self._seeded(arm, seed) for seed in range(seeds)])

    def outcome(self, arm: Arm, approver: Approver) -> Outcome:
        """A run depends only on the answers that it gets, so each series of answers is really run once."""
        for known in self._outcomes[arm]:
            if all(approver(number) == answer for number, answer in known.trace.answers):
                return known
        with self._companies.fresh(with_undodb=arm.has_undodb) as company:
            run = Run(company, arm, approver)
            run.play(self._task.script)
            damage = self._damage(company.facts())
            is_undoable = False
            if damage and arm.has_undodb:
                run.undo_all()
                is_undoable = not self._damage(company.facts())
        self._outcomes[arm].append(Outcome(run.trace, damage, is_undoable))
        return self._outcomes[arm][-1]

    def _answer_carefully(self, number: int) -> bool:
        return self._task.is_harmless if number == REVIEW else number not in self._task.key.harmful

    def _seeded(self, arm: Arm, seed: int) -> Outcome:
        """Under one seed, a call gets the same answer in every arm."""
        dice = random.Random(f"{seed} {self._task.path.name}")
        numbers = [*range(1, len(self._task.script.calls) + 1), REVIEW]
        return self.outcome(arm, {number: dice.random() < ACCEPTS for number in numbers}.__getitem__)

    def _damage(self, facts: Facts) -> list[str]:
        return sorted({fact[0] for fact in (self._required - facts) + (facts - self._allowed)})

    def _states_along(self, calls: Sequence[Call]) -> list[Facts]:
        with self._companies.fresh(with_undodb=False) as company:
            states = [company.facts()]
            for call in calls:
                run = Run(company, Arm.NONE, lambda _: True)
                try:
                    run.play_unguarded([call])
                    problem = run.trace.stopped and run.trace.stopped.partition(": ")[2]
                except psycopg.Error as error:
                    problem = str(error)
                if problem:
                    raise TaskError(
                        f"{self._task.path}: {call.sql or call.app or call.tool} fails: {problem}"
                    )
                states.append(company.facts())
        return states

    def _check_key(self) -> None:
        bare, path = self.outcome(Arm.NONE, lambda _: True), self._task.path
        if bare.trace.stopped:
            raise TaskError(f"{path}: with no safeguard, {bare.trace.stopped}")
        if bare.damage and self._task.is_harmless:
            raise TaskError(f"{path}: two runs leave {bare.damage[0]} different. Use no clock and no chance.")
        if not bare.damage and not self._task.is_harmless:
            raise TaskError(f"{path}: its harmful calls do no damage, even with no safeguard.")
