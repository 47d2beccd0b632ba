"""Builds the C recorder from the source in the package, and installs it into a server's folders."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from undodb.admin.scripts import packaged_folder

_OLDEST_POSTGRES = 14
# What Postgres's headers assume. Its other flags may be ones that only the compiler that built it knows.
_PLAIN_FLAGS = "-O2 -g -fno-strict-aliasing -fwrapv"


class BuildError(Exception):
    """The message names what is missing, and how to get it."""


def _ask(pg_config: str, option: str) -> str:
    try:
        return subprocess.check_output([pg_config, option], text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        raise BuildError(
            f"{pg_config} could not be run. Install Postgres's development files (on Debian: "
            "postgresql-server-dev-VERSION), or set PG_CONFIG to the server's pg_config."
        ) from None


def _require_headers(pg_config: str) -> None:
    major = int("".join(filter(str.isdigit, _ask(pg_config, "--version").split()[1][:2])))
    if major < _OLDEST_POSTGRES:
        raise BuildError(f"{pg_config} is of Postgres {major}. Set PG_CONFIG to that of 14 or later.")
    for needed in (
        Path(_ask(pg_config, "--includedir-server"), "postgres.h"),
        Path(_ask(pg_config, "--pgxs")),
    ):
        if not needed.exists():
            raise BuildError(
                f"Postgres's server headers are missing: there is no {needed}. Install "
                f"postgresql-server-dev-{major} on Debian, or postgresql{major}-devel on Red Hat."
            )


def _compiler_settings(pg_config: str) -> list[str]:
    """CC if it is set, else the compiler that built Postgres, else the system's."""
    servers = _ask(pg_config, "--cc")
    candidates = [os.environ["CC"]] if os.environ.get("CC", "").strip() else [servers, "cc", "gcc", "clang"]
    for compiler in candidates:
        if shutil.which(shlex.split(compiler)[0]):
            return [] if compiler == servers else [f"CC={compiler}", f"CFLAGS={_PLAIN_FLAGS}"]
    raise BuildError(f"No C compiler was found (tried: {', '.join(candidates)}). Install gcc, or set CC.")


def install_module(pg_config: str = "pg_config", settings: Sequence[str] = ()) -> list[Path]:
    """Build and install the module. `settings` are more variables for make. Returns the installed files."""
    _require_headers(pg_config)
    compiler = _compiler_settings(pg_config)
    if not shutil.which("make"):
        raise BuildError("make was not found. Install GNU make.")
    folders = [Path(_ask(pg_config, "--pkglibdir")), Path(_ask(pg_config, "--sharedir"), "extension")]
    for folder in folders:
        if not os.access(folder, os.W_OK):
            raise BuildError(f"Cannot write to {folder}. Use sudo.")

    with tempfile.TemporaryDirectory(prefix="undodb-native-") as work:
        # Objects that were built in a checkout may be for another server.
        shutil.copytree(
            packaged_folder("native"), work, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.o", "*.so")
        )
        program = Path(shutil.which(pg_config) or pg_config).absolute()
        variables = [f"PG_CONFIG={program}", "with_llvm=no", *compiler, *settings]
        built = subprocess.run(
            ["make", "--silent", f"--jobs={os.cpu_count() or 1}", *variables, "install"],
            cwd=work,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    if built.returncode != 0:
        last_lines = "\n".join(built.stderr.splitlines()[-12:])
        raise BuildError(f"The C recorder did not build. The SQL recorder works without it.\n{last_lines}")
    return [path for folder in folders for path in sorted(folder.glob("undodb_native*"))]
