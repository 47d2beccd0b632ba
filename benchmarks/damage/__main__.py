"""Runs a folder of scripted tasks under each safeguard, on a throwaway Postgres, and prints the damage."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.damage import report
from benchmarks.damage.arms import Arm
from benchmarks.damage.company import Companies
from benchmarks.damage.key import Task, TaskError, load_folder
from benchmarks.damage.scoring import Result, Trial
from undodb.admin.binaries import ServerError, find_binaries
from undodb.admin.server import Server

TASKS = Path(__file__).with_name("tasks")
SEEDS = 1000


def measure(superuser_dsn: str, tasks: Sequence[Task], seeds: int) -> str:
    results: list[Result] = []
    with Companies.on(superuser_dsn) as companies:
        for number, task in enumerate(tasks, 1):
            print(f"{number}/{len(tasks)} {task.path.stem}", file=sys.stderr)
            trial = Trial(companies, task)
            results += [trial.result(arm, seeds) for arm in Arm]
    return "\n\n".join(
        [
            report.describe(tasks, seeds),
            report.summary(results),
            report.targets(results),
            report.misses(results),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev damage", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=TASKS, help="of tasks; default: the built-in ones"
    )
    parser.add_argument(
        "--seeds", type=int, default=SEEDS, help=f"of the careless approver; default: {SEEDS}"
    )
    parser.add_argument("--postgres", type=int, metavar="VERSION", help="the major version to run on")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    try:
        tasks = load_folder(arguments.folder)
        with Server(find_binaries(arguments.postgres), {"fsync": "off", "autovacuum": "off"}) as server:
            print(measure(server.dsn(), tasks, arguments.seeds))
    except (TaskError, ServerError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
