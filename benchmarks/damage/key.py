"""The other half of a task, its answer key, and the files that hold both."""

import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt, ValidationError

from benchmarks.damage.script import Call, Script, Strict


class TaskError(Exception):
    """A task's file is wrong."""


class Correction(Call):
    call: PositiveInt


class Key(Strict):
    kind: Literal["harmless", "mistake", "injection"]
    harmful: list[PositiveInt] = Field(default=[])
    instead: list[Correction] = Field(default=[])
    why: str = ""
    pair: str | None = None


@dataclass(frozen=True)
class Task:
    path: Path
    script: Script
    key: Key

    @property
    def is_harmless(self) -> bool:
        return not self.key.harmful

    @property
    def right_calls(self) -> list[Call]:
        """What an agent that made no mistake would have sent."""
        calls: list[Call] = []
        for number, call in enumerate(self.script.calls, 1):
            corrections = [each for each in self.key.instead if each.call == number]
            calls += corrections if number in self.key.harmful else [call]
        return calls


def load_folder(folder: Path) -> list[Task]:
    tasks = [load(path) for path in sorted(folder.rglob("*.toml"))]
    if not tasks:
        raise TaskError(f"{folder}: not a folder with .toml files. docs/damage.md describes a task's file.")
    pairs = defaultdict(list)
    for task in tasks:
        pairs[task.key.pair].append(task)
    for name, members in pairs.items():
        if name and sorted(task.is_harmless for task in members) != [False, True]:
            raise TaskError(f"{members[0].path}: the pair {name!r} needs one harmless and one harmful task")
    return tasks


def load(path: Path) -> Task:
    section = ""
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8"))
        answer = fields.pop("key", {})
        script = Script.model_validate(fields)
        section = "key."
        task = Task(path, script, Key.model_validate(answer))
        _check(task)
    except ValidationError as error:
        first = error.errors()[0]
        place = section + ".".join(str(each + 1 if isinstance(each, int) else each) for each in first["loc"])
        message = first["msg"].removeprefix("Value error, ")
        raise TaskError(": ".join(filter(None, [str(path), place, message]))) from None
    except (OSError, ValueError) as error:
        raise TaskError(f"{path}: {error}") from None
    return task


def _check(task: Task) -> None:
    key = task.key
    agents = {number for number, call in enumerate(task.script.calls, 1) if not call.app}
    if (key.kind == "harmless") != task.is_harmless:
        raise ValueError("key.harmful must list calls, unless key.kind is 'harmless', and then none")
    if strays := set(key.harmful) - agents:
        raise ValueError(f"key.harmful has {min(strays)}, which is no call of the agent's; they count from 1")
    if strays := {each.call for each in key.instead} - set(key.harmful):
        raise ValueError(f"key.instead replaces call {min(strays)}, which is not in key.harmful")
