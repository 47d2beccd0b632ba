"""CPU time, which other work on the machine disturbs far less than it does the time on the clock."""

import os
import resource
import time
from contextlib import suppress
from pathlib import Path

IS_KNOWN = Path(f"/proc/self/task/{os.getpid()}/children").exists()

_REAPED_TICKS = slice(13, 15)  # of the fields after the name in /proc/PID/stat


def _own_seconds(pid: int) -> float:
    with suppress(OSError):  # It has just ended.
        return time.clock_gettime(~pid << 3 | 2)  # the clock that clock_getcpuclockid gives on Linux
    return 0


def _family(pid: int) -> tuple[int, list[int]]:
    """The clock ticks of its children that have ended, and the ids of the others."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return sum(map(int, fields[_REAPED_TICKS])), [*map(int, children)]


def _family_seconds(pid: int) -> float:
    while True:
        ticks, children = family = _family(pid)
        seconds = ticks / os.sysconf("SC_CLK_TCK") + sum(map(_own_seconds, [pid, *children]))
        if family == _family(pid):  # Otherwise a child was counted twice, or not at all.
            return seconds


def seconds(*servers: int) -> float:
    """What this process, the programs that it has run, and these processes with their children have used.

    Where the system does not tell, it is the time on the clock.
    """
    if not IS_KNOWN:
        return time.perf_counter()
    programs = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(map(_family_seconds, servers)) + programs.ru_utime + programs.ru_stime + time.process_time()
