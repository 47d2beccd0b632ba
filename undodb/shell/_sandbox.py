"""The two ways to run a command under bubblewrap: on an overlay, or with what a person has approved."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from undodb.errors import Refused
from undodb.files._root import Root
from undodb.files._tree_changes import TreeChange
from undodb.shell import _overlay, _process, _seccomp
from undodb.shell._process import Ended

_SCRATCH = "/dev/scratch"
_SHARED_MEMORY = "/dev/shm"
_CONFINEMENT = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
    *("--die-with-parent", "--new-session"),
    *("--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"),
)
_SECONDS_TO_START = 30


class _NotStartedError(Refused):
    """bubblewrap could not set the sandbox up, so the command did not run."""


@dataclass
class Sandbox:
    root: Root
    environment: Mapping[str, str]
    seconds: float

    @cached_property
    def why_unavailable(self) -> str | None:
        """Found by trying, since it depends on the kernel, its settings and the file systems."""
        if not shutil.which("bwrap"):
            return "bubblewrap is not installed"
        if not _seccomp.program():
            return "the sandbox supports only x86-64 and Arm64"
        try:
            with self._upper_folder() as (_, overlay):
                self._confined(":", overlay, _SECONDS_TO_START)
        except _NotStartedError as error:
            return str(error)
        return None

    def try_out(self, command: str) -> tuple[Ended, TreeChange | None]:
        """Changes nothing. What a command that ran out of time did is dropped."""
        identity = self.root.identify()
        with self._upper_folder() as (upper, overlay):
            started_ns = time.time_ns()
            ended = self._confined(command, overlay, self.seconds, check=partial(_overlay.check_size, upper))
            return ended, None if ended.timed_out else _overlay.read_change(
                self.root, identity, upper, started_ns
            )

    def run_approved(self, command: str, network: bool, paths: Sequence[Path]) -> Ended:
        if self.why_unavailable:
            return _process.run(_shell(command), self.root.path, self.environment, self.seconds)
        mounts = [part for path in (self.root.path, *paths) for part in ("--bind", str(path), str(path))]
        return self._confined(command, mounts, self.seconds, network=network)

    @contextmanager
    def _upper_folder(self) -> Iterator[tuple[Path, list[str]]]:
        """It, and the options that lay it over the root."""
        place = Path(tempfile.mkdtemp(prefix="undodb-shell-"))
        upper, work, root = place / "upper", place / "work", str(self.root.path)
        try:
            upper.mkdir()
            work.mkdir()
            with suppress(PermissionError):
                os.chown(upper, -1, self.root.path.stat().st_gid)
            shutil.copystat(root, upper)  # The overlay's own root is this folder.
            yield upper, ["--overlay-src", root, "--overlay", str(upper), str(work), root]
        finally:
            # Not shutil, which gives up on a tree that is unreadable or very deep.
            for cleaning in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
                subprocess.run([*cleaning, place], capture_output=True, check=False)

    def _confined(
        self,
        command: str,
        mounts: Sequence[str],
        seconds: float,
        *,
        network: bool = False,
        check: Callable[[], None] = lambda: None,
    ) -> Ended:
        with tempfile.TemporaryFile(buffering=0) as seccomp, tempfile.TemporaryFile() as report:
            seccomp.write(_seccomp.program() or b"")
            seccomp.seek(0)
            arguments = [
                *(shutil.which("bwrap") or "bwrap", *_CONFINEMENT, *self._scratch_space(), *mounts),
                *("--remount-ro", "/dev", "--chdir", str(self.root.path)),
                *(["--share-net"] if network else ["--seccomp", str(seccomp.fileno())]),
                *("--json-status-fd", str(report.fileno()), "--", *_shell(command)),
            ]
            descriptors = [report.fileno(), *([] if network else [seccomp.fileno()])]
            environment = {**self.environment, "TMPDIR": _SCRATCH}
            ended = _process.run(
                arguments, Path("/"), environment, seconds, descriptors=descriptors, check=check
            )
            report.seek(0)
            if not ended.timed_out and b'"exit-code"' not in report.read():
                raise _NotStartedError(
                    f"bubblewrap 0.11 or later could not be started: {ended.output.strip()[:300]}"
                )
        return ended

    def _scratch_space(self) -> list[str]:
        """In memory, and gone with the command. /tmp stays read-only: a file moved there would be lost."""
        size = ("--size", str(_overlay.MAX_BYTES))
        is_hidden = self.root.path.is_relative_to(_SHARED_MEMORY)
        shared = (
            ("--ro-bind", _SHARED_MEMORY, _SHARED_MEMORY) if is_hidden else (*size, "--tmpfs", _SHARED_MEMORY)
        )
        return [*size, "--tmpfs", _SCRATCH, *shared]


def _shell(command: str) -> list[str]:
    return [shutil.which("bash") or "/bin/sh", "-c", "--", command]
