"""A trial's counts, as Markdown."""

from collections import Counter
from collections.abc import Iterable, Sequence

from benchmarks.faults.ledger import Outcome
from benchmarks.faults.strikes import Fault, casualties
from benchmarks.faults.trial import Trial

_SHOWN_FINDINGS = 10


def report(trial: Trial) -> str:
    audit = trial.audit
    doubtful = len(audit.committed_in_doubt)
    totals = (
        f"Postgres {trial.postgres}: {audit.committed.total():,} changes committed, "
        f"{doubtful:,} of them outside tasks with no answer to their client, "
        f"and {audit.undone:,} transactions were undone at the end."
    )
    states = ", ".join(f"{count:,} {state}" for state, count in audit.task_states.most_common())
    verdicts = [
        (check, f"**{len(found):,} found**" if found else "held") for check, found in trial.findings.items()
    ]
    details = [f"- {line}" for found in trial.findings.values() for line in found[:_SHOWN_FINDINGS]]
    parts = [
        totals,
        _faults(trial),
        _work(trial),
        f"Tasks: {states}.",
        _upkeep(trial),
        _table(["check", "result"], verdicts),
        "\n".join(details),
    ]
    return "\n\n".join(parts).strip()


def _faults(trial: Trial) -> str:
    rows = []
    for fault in Fault:
        hurt = [casualties(strike) for strike in trial.ledger.strikes if strike.fault == fault]
        cut = {id(attempt) for attempts in hurt for attempt in attempts}
        rows.append([fault, len(hurt), sum(map(bool, hurt)), len(cut)])
    return _table(["fault", "strikes", "that hit work", "attempts cut short"], rows)


def _work(trial: Trial) -> str:
    counts = Counter((attempt.kind, attempt.outcome) for attempt in trial.ledger.attempts)
    kinds = sorted({kind for kind, _ in counts})
    return _table(["work", *Outcome], [[kind, *(counts[kind, each] for each in Outcome)] for kind in kinds])


def _upkeep(trial: Trial) -> str:
    done, control = trial.beside_undodb.done, trial.control.done
    return _table(
        ["upkeep", "done in the control", "done with undodb"],
        [[k, control[k], done[k]] for k in sorted(done)],
    )


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        head,
        ["---"] * len(head),
        *([f"{c:,}" if isinstance(c, int) else str(c) for c in r] for r in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
