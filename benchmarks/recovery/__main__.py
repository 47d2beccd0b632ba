"""Plays each disaster on a throwaway Postgres, and prints how much each way of getting back repairs."""

import argparse
import sys
from collections.abc import Iterable, Sequence

from benchmarks.recovery import trial
from benchmarks.recovery.states import Outcome
from benchmarks.recovery.trial import BY_ROW, ONE_COMMAND, PLAIN_MODES, RESTORE, Result
from undodb.admin.binaries import ServerError, find_binaries
from undodb.admin.server import Server

WAYS = (ONE_COMMAND, BY_ROW, *PLAIN_MODES, RESTORE)
LEAST_SHARE_REPAIRED = 0.9


def _table(heading: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [heading, ["---"] * len(heading), *lines])


def _summary(way: str, outcomes: Sequence[Outcome]) -> list[str]:
    repaired = sum(not outcome.wrong for outcome in outcomes)
    return [
        way,
        f"{repaired} of {len(outcomes)} ({repaired / len(outcomes):.0%})",
        str(sum(outcome.error is not None for outcome in outcomes)),
        f"{sum(outcome.wrong for outcome in outcomes):,}",
        f"{sum(outcome.lost for outcome in outcomes):,}",
    ]


def _cell(outcome: Outcome) -> str:
    if outcome.error:
        return "refused"
    return f"{outcome.wrong:,}" + (f" ({outcome.lost:,} lost)" if outcome.lost else "")


def holds(results: Sequence[Result]) -> bool:
    outcomes = [result.outcomes[ONE_COMMAND] for result in results]
    repaired = sum(not outcome.wrong for outcome in outcomes)
    return repaired >= LEAST_SHARE_REPAIRED * len(outcomes) and not any(outcome.lost for outcome in outcomes)


def report(results: Sequence[Result]) -> str:
    summary = _table(
        ["way", "wholly repaired", "refused", "rows left wrong", "rows that lost a later write"],
        (_summary(way, [result.outcomes[way] for result in results]) for way in WAYS),
    )
    each = _table(
        ["disaster", "later transactions", "rows wrong before", *WAYS],
        (
            [r.disaster.name, str(r.later_writes), f"{r.damage:,}", *(_cell(r.outcomes[way]) for way in WAYS)]
            for r in results
        ),
    )
    refusals = [f"{r.disaster.name}: {error}" for r in results if (error := r.outcomes[ONE_COMMAND].error)]
    target = f"Target, {LEAST_SHARE_REPAIRED:.0%} wholly repaired by one command and no later write lost"
    return "\n\n".join([summary, each, *refusals, f"{target}: {'held' if holds(results) else '**missed**'}."])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev recovery", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="of disasters; default: all")
    parser.add_argument("--seed", type=int, default=1, help="of the application's requests")
    parser.add_argument("--postgres", type=int, metavar="VERSION", help="the major version to run on")
    arguments = parser.parse_args()
    disasters = {disaster.name: disaster for disaster in trial.load()}
    if unknown := sorted(set(arguments.names) - disasters.keys()):
        parser.error(f"there is no disaster {unknown[0]!r}; choose from {', '.join(disasters)}")

    results = []
    with Server(find_binaries(arguments.postgres), {"fsync": "off"}) as server:
        trial.set_up(server.dsn())
        for name in arguments.names or disasters:
            results.append(trial.play(server.dsn(), disasters[name], arguments.seed))
            print(f"{name}: {', '.join(_cell(results[-1].outcomes[way]) for way in WAYS)}", file=sys.stderr)
    print(report(results))
    sys.exit(0 if holds(results) else 1)


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
