"""1,000,000 rows, recorded and undone: whether time grows linearly and memory stays bounded."""

from collections.abc import Iterator

from benchmarks import memory
from benchmarks.bulk import undo_latest, update
from benchmarks.lab import Lab
from benchmarks.recorders import UNDODB, databases
from benchmarks.report import Figure, Row

# Linear growth gives 1 and quadratic growth 10. The margin is for work that spills to disk.
LINEAR = 1.5


def run(lab: Lab) -> Iterator[Row]:
    small, large = lab.size(100_000), lab.size(1_000_000)
    dsns = {rows: databases(lab, max(rows // 100_000, 1), UNDODB)[UNDODB] for rows in (small, large)}
    steps = {"recorded": update, "undone": undo_latest}
    per_row: dict[tuple[str, int], list[float]] = {(step, rows): [] for step in steps for rows in dsns}
    peaks: dict[str, list[float]] = {step: [] for step in steps}
    for _ in range(1 if lab.quick else 2):
        for rows, dsn in dsns.items():
            for step, measure in steps.items():
                # A new backend each time, since one keeps the memory that it has once used.
                with lab.connect(dsn) as conn, memory.sampling(conn.info.backend_pid) as megabytes:
                    per_row[step, rows].append(measure(lab, conn, rows) * 1000 / rows)
                if rows == large and megabytes:
                    peaks[step].append(max(megabytes))

    for step in steps:
        title = f"{large:,} rows {step}"
        cost = Figure(per_row[step, large], "µs")
        yield Row(f"{title}: time per row", cost)
        yield Row(
            f"{title}: the same / that at {small:,}", cost / Figure(per_row[step, small]), at_most=LINEAR
        )
        peak = Figure([max(peaks[step])], "MB") if peaks[step] else None
        yield Row(f"{title}: peak private memory", peak, at_most=150)
