"""A throwaway Postgres cluster on loopback, for the demo, the tests and the benchmarks."""

from __future__ import annotations

import atexit
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Self
from urllib.parse import quote

from undodb.admin.binaries import ServerError, find_binaries, unprivileged

__all__ = ["Server", "ServerError"]

HOST = "127.0.0.1"
SUPERUSER = "postgres"

_START_SECONDS = 120
_STOP_SECONDS = 10
_PORT_ATTEMPTS = 5

# Cleans up when the owner could not, as after SIGKILL. It is told the id of each process as it starts
# (and an empty line when it has ended), and its input closes when the owner dies.
_WATCHDOG = """
while read -r line; do pid=$line; done
if [ -n "$pid" ] && kill -QUIT "$pid"; then
    for second in 1 2 3 4 5 6 7 8 9 10; do kill -0 "$pid" && sleep 1; done
fi
rm -rf -- "$1"
"""


class Server:
    """A cluster in a temporary folder, removed by `close`, at the end of a `with` block, or at exit.

    `stop` and `kill` keep the data and the port, so `start` brings the same server back. The superuser has
    a random password, which `dsn` includes; `trust=True` lets any local user in as any role instead.
    With `standby_of`, it starts as a copy of that running server, and follows it. The temporary folder is
    made in `parent`, if one is given.
    """

    def __init__(
        self,
        binaries: Path | None = None,
        settings: Mapping[str, str] = {},
        *,
        trust: bool = False,
        standby_of: Server | None = None,
        parent: Path | None = None,
    ) -> None:
        self.binaries = (binaries or find_binaries()).absolute()
        self.port = 0
        self._settings = dict(settings)
        self._password = None if trust else secrets.token_hex(16)
        self._parent = parent
        self._primary = standby_of
        if standby_of:
            self._password = standby_of._password
        self._directory: Path | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._killed = False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def directory(self) -> Path:
        """The temporary folder, which holds the cluster in `data` and its log in `server.log`."""
        if self._directory is None:
            raise ServerError("The server has no folder yet. Call start() first.")
        return self._directory

    def dsn(self, dbname: str = "postgres", user: str = SUPERUSER) -> str:
        """Return a connection URL."""
        login = quote(user, safe="")
        if self._password and user == SUPERUSER:
            login += f":{self._password}"
        return f"postgresql://{login}@{HOST}:{self.port}/{quote(dbname, safe='')}"

    def start(self) -> None:
        """Create the cluster if there is none, start it, and wait until it takes connections."""
        if self._poll() is None:
            return
        _close_on_termination()
        is_new = self._directory is None
        try:
            if is_new:
                self._make_directory()
                self._initialize()
                self._launch_on_free_port()
            else:
                self._launch()
        except BaseException:
            if is_new:
                self.close()
            else:
                self.stop()
            raise

    def stop(self) -> None:
        """Shut down, ending every session, and keep the data."""
        self._shut_down(signal.SIGINT)

    def kill(self) -> None:
        """End the server and all its processes with SIGKILL, as a crash would."""
        with _signals_deferred():
            if self._poll() is None and self._process is not None:
                _kill_family(self._process)
                self._killed = True
            self._watch(None)

    def close(self) -> None:
        """Shut down and remove the cluster."""
        with _signals_deferred():
            if self._killed:
                # Only Postgres itself frees the shared memory that a killed server leaves behind.
                with suppress(ServerError):
                    self._launch()
                self._killed = False
            self._shut_down(signal.SIGQUIT)
            if self._directory is not None:
                shutil.rmtree(self._directory, ignore_errors=True)
            if self._watchdog is not None:
                self._watchdog.kill()
                self._watchdog.communicate()
            self._directory = self._watchdog = None
            self.port = 0
            _open.discard(self)

    def _make_directory(self) -> None:
        account = unprivileged()
        with _signals_deferred():
            self._directory = Path(tempfile.mkdtemp(prefix="undodb-", dir=self._parent or temporary_root()))
            _open.add(self)
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "undodb-watchdog", self._directory],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        password_file = self.directory / "password"
        password_file.write_text(self._password or secrets.token_hex(16))
        if account:
            for path in (password_file, self.directory):
                os.chown(path, account["user"], account["group"])

    def _initialize(self) -> None:
        if self._primary:
            copying = ("--write-recovery-conf", "--checkpoint=fast", "--no-manifest", "--no-sync")
            self._spawn("pg_basebackup", "--pgdata=data", f"--dbname={self._primary.dsn()}", *copying)
        else:
            self._spawn(
                "initdb",
                "--pgdata=data",
                f"--username={SUPERUSER}",
                "--pwfile=password",
                f"--auth={'scram-sha-256' if self._password else 'trust'}",
                "--encoding=UTF8",
                "--locale=C",  # The one locale that every machine has.
                "--no-sync",
            )
        if not _wait_until(lambda: self._poll() is not None, _START_SECONDS) or self._poll() != 0:
            raise self._failure("create its cluster")
        (self.directory / "password").unlink()

    def _launch_on_free_port(self) -> None:
        # Another program can take the port between our finding it and Postgres binding it.
        for attempt in range(1, _PORT_ATTEMPTS + 1):
            self.port = free_port()
            try:
                self._launch()
            except ServerError as error:
                if attempt == _PORT_ATTEMPTS or "could not bind" not in str(error):
                    raise
            else:
                return

    def _launch(self) -> None:
        settings = {
            "unix_socket_directories": "",
            **self._settings,
            "listen_addresses": HOST,
            "port": str(self.port),
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        self._spawn("postgres", "-D", str(self.directory / "data"), *options)
        self._killed = False
        _wait_until(lambda: self._poll() is not None or self._is_ready(), _START_SECONDS)
        if not self._is_ready():
            raise self._failure("start")

    def _is_ready(self) -> bool:
        try:
            lines = (self.directory / "data" / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        # The first line is the server's id, which tells its file from a killed predecessor's.
        is_current = self._process is not None and lines[:1] == [str(self._process.pid)]
        return is_current and lines[-1].strip() == "ready"

    def _spawn(self, program: str, *arguments: str) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        # Another user may own the folder, so root must not write through a link in it.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_NOFOLLOW
        with (
            _signals_deferred(),
            os.fdopen(os.open(self.directory / "server.log", flags, 0o600), "ab") as log,
        ):
            try:
                process = subprocess.Popen(
                    [self.binaries / program, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self.directory,
                    env={**environment, "LC_ALL": "C"},
                    start_new_session=True,  # Ctrl-C reaches only us, and we shut down in order.
                    **unprivileged(),
                )
            except OSError as error:
                raise ServerError(
                    f"Cannot run {self.binaries / program}: {error.strerror}. "
                    "Set UNDODB_PG_BIN to a folder where any user can run initdb and postgres."
                ) from error
            self._watch(process)

    def _watch(self, process: subprocess.Popen[bytes] | None) -> None:
        self._process = process
        if self._watchdog is not None and self._watchdog.stdin is not None:
            with suppress(BrokenPipeError):
                self._watchdog.stdin.write(f"{process.pid if process else ''}\n".encode())

    def _poll(self) -> int | None:
        # Popen holds a lock while it polls, and a signal handler that closes the server needs that lock.
        with _signals_deferred():
            return self._process.poll() if self._process else 0

    def _shut_down(self, how: signal.Signals) -> None:
        with _signals_deferred():
            if self._poll() is None and self._process is not None:
                # Not the whole group: initdb's child has to finish its step to free its shared memory.
                self._process.send_signal(how)
                if not _wait_until(lambda: self._poll() is not None, _STOP_SECONDS):
                    _kill_family(self._process)
            self._watch(None)

    def _failure(self, step: str) -> ServerError:
        log = (self.directory / "server.log").read_text(errors="replace")
        match = re.search(r"could not bind.*|(?:(?<=FATAL: )|(?<=PANIC: )|(?<=error:)).*", log)
        reason = match[0].strip() if match else log.strip().rpartition("\n")[2] or "it gave no reason"
        return ServerError(
            f"Postgres could not {step}: {reason}. Correct that, or set UNDODB_PG_BIN to another install."
        )


def temporary_root() -> Path:
    folder = Path(tempfile.gettempdir()).resolve()
    # Root's own temporary folder may be closed to the user who runs the server.
    if os.geteuid() == 0 and not all(path.stat().st_mode & 0o001 for path in (folder, *folder.parents)):
        return Path("/tmp")
    return folder


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _kill_family(process: subprocess.Popen[bytes]) -> None:
    # Each Postgres process leads its own group, so they go one by one. Frozen, their parent starts no more.
    process.send_signal(signal.SIGSTOP)
    children = {pid for pid, parent in _running_processes().items() if parent == process.pid}
    for pid in children:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.kill()
    process.wait()
    # Postgres refuses to start while one of them still holds the shared memory.
    _wait_until(lambda: children.isdisjoint(_running_processes()), _STOP_SECONDS)


def _running_processes() -> dict[int, int]:
    """Map the id of each live process to its parent's."""
    rows = []
    if Path("/proc/self/stat").exists():  # Small Linux images have no ps.
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, ValueError):
                state, parent = (folder / "stat").read_text().rpartition(")")[2].split()[:2]
                rows.append([folder.name, state, parent])
    else:
        listing = subprocess.check_output(
            ["ps", "-A", "-o", "pid=", "-o", "state=", "-o", "ppid="], text=True
        )
        rows = [line.split() for line in listing.splitlines()]
    return {int(pid): int(parent) for pid, state, parent in rows if not state.startswith("Z")}


_open: set[Server] = set()

# A forked child must not remove its parent's servers when it exits.
os.register_at_fork(after_in_child=_open.clear)


@atexit.register
def _close_all() -> None:
    for server in list(_open):
        server.close()


def _close_on_termination() -> None:
    """Handle the signals that would end the program without running `atexit`, unless it handles them."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, _close_all_and_die)


def _close_all_and_die(number: int, _frame: FrameType | None) -> None:
    try:
        _close_all()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and termination until the block ends, so that no process or folder is half known."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            signal.raise_signal(caught)
