"""Small transactions: pgbench's TPC-B with prepared statements."""

import re
from collections.abc import Iterator
from functools import partial

from benchmarks.lab import Lab
from benchmarks.recorders import AUDIT, BARE, BARE_EXEMPT, EXEMPT, PEERS, UNDODB, UNTRACKED, databases
from benchmarks.report import Row

SCALE = 4  # One branch for each client.
RECORDERS = (UNDODB, EXEMPT, *PEERS, BARE, BARE_EXEMPT)


def _throughput(lab: Lab, dsn: str, clients: int) -> float:
    # Many short rounds, since a shared machine's speed drifts from one second to the next.
    transactions = 1000 // clients
    # pgbench first vacuums its small tables, so every round starts alike.
    output = lab.pgbench(dsn, "--protocol=prepared", f"--client={clients}", f"--transactions={transactions}")
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


def run(lab: Lab) -> Iterator[Row]:
    dsns = databases(lab, SCALE, UNTRACKED, *RECORDERS)
    for clients, rounds, targets in ((1, 61, {UNDODB: 0.60, EXEMPT: 0.93}), (4, 7, {})):
        title = f"TPC-B, {clients} client{'s' * (clients > 1)}"
        variants = {name: partial(_throughput, lab, dsn, clients) for name, dsn in dsns.items()}
        rates = lab.interleave(variants, rounds, "tps", fewer={AUDIT: 5})
        yield Row(f"{title}: untracked", rates[UNTRACKED])
        for name in RECORDERS:
            share = rates[name] / rates[UNTRACKED] if name in rates else None
            yield Row(f"{title}: {name} / untracked", share, at_least=targets.get(name))
        for peer in PEERS:
            lead = rates[UNDODB] / rates[peer] if peer in rates else None
            yield Row(f"{title}: undodb / {peer}", lead, at_least=1 if targets else None)
