"""PgBouncer, by default in transaction mode."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.faults.waiting import wait_for
from undodb.admin.binaries import ServerError, unprivileged
from undodb.admin.server import HOST, free_port, temporary_root

# Each transaction gets the server connection that has been idle longest, so no client keeps its own.
# Without the reserve, staged tasks can take the whole pool and each wait for one more connection.
_CONFIGURATION = """
[databases]
* = host={host} port={server_port}
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = {mode}
default_pool_size = {size}
reserve_pool_size = 4
reserve_pool_timeout = 0.5
server_round_robin = 1
server_login_retry = 0
"""

# Kills it when its input closes, which also happens when we die.
_KEEPER = '"$0" pgbouncer.ini & read -r _; kill -9 $!; wait'


def find_pgbouncer() -> str:
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    if found := shutil.which("pgbouncer", path=path):
        return found
    raise ServerError("PgBouncer was not found. Install it (on Debian: apt-get install pgbouncer).")


class Pooler:
    """`size` is the number of server connections for each of the `users`."""

    def __init__(
        self, server_port: int, users: Sequence[str], size: int = 2, mode: str = "transaction"
    ) -> None:
        self._program = find_pgbouncer()
        self.port = free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="undodb-pooler-", dir=temporary_root()))
        self._keeper: subprocess.Popen[bytes] | None = None
        files = {
            "users.txt": "".join(f'"{user}" ""\n' for user in users),
            "pgbouncer.ini": _CONFIGURATION.format(
                host=HOST, port=self.port, server_port=server_port, size=size, mode=mode
            ),
        }
        for name, text in files.items():
            (self._folder / name).write_text(text)
            (self._folder / name).chmod(0o644)
        self._folder.chmod(0o755)

    def start(self) -> None:
        with (self._folder / "log").open("wb") as log:
            self._keeper = subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER, self._program],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                start_new_session=True,
                **unprivileged(),
            )
        wait_for("PgBouncer to listen", self._is_listening)

    @property
    def keeper_pid(self) -> int:
        """The id of PgBouncer's parent."""
        assert self._keeper
        return self._keeper.pid

    def kill(self) -> None:
        if self._keeper:
            self._keeper.communicate()
            self._keeper = None

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self._folder)

    def _is_listening(self) -> bool:
        if "FATAL" in (log := (self._folder / "log").read_text(errors="replace")):
            raise ServerError(f"PgBouncer could not start: {log.strip().splitlines()[-1]}")
        return "process up" in log
