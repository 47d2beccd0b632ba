"""What a run counts, and the faults that it lists."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    faults: int = 0
    _reported: Counter[str] = field(default_factory=Counter)

    def note(self, kind: str, where: str, detail: object) -> None:
        self.counts[kind] += 1
        print(f"{kind}: {' '.join(where.split())[:200]}\n    {str(detail)[:500]}", flush=True)

    def fault(self, kind: str, where: str, detail: object) -> None:
        """Something that undodb promises not to do."""
        self.faults += 1
        self.note(kind, where, detail)

    def finish(self, name: str) -> None:
        """Print what one file or application has added to the counts."""
        print(f"{name} is done: {dict(self.counts - self._reported)}", flush=True)
        self._reported = self.counts.copy()

    def table(self) -> str:
        rows = [f"| {kind} | {count:,} |" for kind, count in self.counts.items()]
        return "\n".join(["| outcome | count |", "|---|---|", *rows])


def differing(before: frozenset[str], after: frozenset[str]) -> str:
    return f"lost {sorted(before - after)[:3]}, gained {sorted(after - before)[:3]}"
