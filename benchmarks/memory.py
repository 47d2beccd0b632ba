"""The peak private memory of a backend, which leaves out shared buffers."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INTERVAL_SECONDS = 0.01


@contextmanager
def sampling(pid: int) -> Iterator[list[float]]:
    """Yield a list that fills with megabytes while the block runs. It stays empty where there is no /proc."""
    status = Path(f"/proc/{pid}/status")
    samples: list[float] = []
    done = threading.Event()

    # The kernel's own high-water mark counts shared memory too.
    def sample() -> None:
        while status.exists() and not done.wait(_INTERVAL_SECONDS):
            samples.extend(
                int(size) * 1024 / 1e6 for size in re.findall(r"RssAnon:\s*(\d+)", status.read_text())
            )

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
