"""How long a writer waits while a format-1 history of 1,000,000 actions is upgraded."""

import gzip
import threading
from collections.abc import Iterator
from pathlib import Path

from benchmarks.lab import Lab, milliseconds
from benchmarks.long_history import MULTIPLY
from benchmarks.report import Figure, Row
from undodb.admin.install import install

_RELEASED = Path(__file__).parent.parent / "tests/released/undodb--0.1.0.sql.gz"
_OLD_NAMES = {"ordinal": "step", "counts_rows": "is_watched", "is_agent_role": "is_confined"}
_WRITE = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = 1"


def released_install() -> bytes:
    """The released extension's script, as a plain install."""
    lines = gzip.decompress(_RELEASED.read_bytes()).splitlines()[1:]
    return b"\n".join(line for line in lines if b"PERFORM pg_extension_config_dump" not in line)


def run(lab: Lab) -> Iterator[Row]:
    actions, dsn = lab.size(1_000_000), lab.database(scale=1)
    conn, writer = lab.connect(dsn), lab.connect(dsn)
    conn.execute(released_install())
    conn.execute(_WRITE)
    multiply: str = MULTIPLY
    for new, old in _OLD_NAMES.items():
        multiply = multiply.replace(new, old)
    conn.execute(multiply.encode(), [actions])
    conn.execute("VACUUM ANALYZE")

    upgrade = threading.Thread(target=install, args=[conn])
    upgrade.start()
    waits = []
    while upgrade.is_alive():
        waits.append(milliseconds(writer, _WRITE) / 1000)
        upgrade.join(0.005)
    conn.execute("SELECT state FROM undodb.history LIMIT 1")  # Fails unless it was upgraded.
    yield Row(
        f"upgrade of {actions:,} actions: a writer's longest wait", Figure([max(waits)], "s"), at_most=5
    )
