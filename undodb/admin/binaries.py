"""Find Postgres's server programs, or install them."""

from __future__ import annotations

import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

VERSIONS = (18, 17, 16, 15, 14)

# Root runs Postgres as another user, who usually cannot enter root's home folder.
SYSTEM_CACHE = Path("/var/cache/undodb")

_LAYOUTS = (
    "/usr/lib/postgresql/{}/bin",  # Debian, Ubuntu
    "/usr/pgsql-{}/bin",  # RHEL, Fedora
    "/opt/homebrew/opt/postgresql@{}/bin",
    "/usr/local/opt/postgresql@{}/bin",
    "/home/linuxbrew/.linuxbrew/opt/postgresql@{}/bin",
    "/Applications/Postgres.app/Contents/Versions/{}/bin",
)

Announce = Callable[[str], object]


class ServerError(RuntimeError):
    """Postgres could not be found, installed or started. The message gives the next step."""


def find_binaries(version: int | None = None) -> Path:
    """Return the folder that holds `initdb` and `postgres`, of this major version or any supported one."""
    found = _search(version)
    if found is None:
        raise ServerError(f"{_describe(version)} was not found. {_next_step()}")
    return found


def ensure_binaries(version: int | None = None, announce: Announce = print) -> Path:
    """Like `find_binaries`, but install Postgres where it is missing, telling `announce` first."""
    if found := _search(version):
        return found
    failures = []
    # conda-forge comes first because it needs no rights and starts no system service.
    for install in (_install_with_conda, _install_with_homebrew, _install_with_apt):
        try:
            install(_wanted(version), announce)
        except (ServerError, OSError) as error:
            failures.append(str(error))
            continue
        if found := _search(version):
            return found
    reason = "; ".join(failures) or "micromamba, conda, Homebrew and apt are missing or do not offer it"
    raise ServerError(f"{_describe(version)} could not be installed ({reason}). {_next_step()}")


def unprivileged() -> dict[str, Any]:
    """Return the `subprocess` arguments that give up root, as which Postgres refuses to run."""
    if os.geteuid() != 0:
        return {}
    for name in ("postgres", "nobody"):
        try:
            account = pwd.getpwnam(name)
        except KeyError:
            continue
        return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    raise ServerError("Postgres will not run as root, and there is no user 'nobody'. Run as another user.")


def _wanted(version: int | None) -> tuple[int, ...]:
    if version is None:
        return VERSIONS
    if version not in VERSIONS:
        raise ServerError(f"Postgres {version} is not supported. Choose {VERSIONS[-1]} to {VERSIONS[0]}.")
    return (version,)


def _describe(version: int | None) -> str:
    return f"Postgres {version}" if version else f"Postgres {VERSIONS[-1]} to {VERSIONS[0]}"


def _next_step() -> str:
    where = " where users other than root can run it" if os.geteuid() == 0 else ""
    return f"Install its server{where}, and set UNDODB_PG_BIN to the folder that holds initdb and postgres."


def _search(version: int | None) -> Path | None:
    wanted = _wanted(version)
    if chosen := os.environ.get("UNDODB_PG_BIN"):
        folder = Path(chosen).expanduser().absolute()
        if _major_version(folder) not in wanted:
            raise ServerError(
                f"UNDODB_PG_BIN is {folder}, which holds no usable {_describe(version)}. {_next_step()}"
            )
        return folder
    return next((folder for folder in _candidates(wanted) if _major_version(folder) in wanted), None)


def _candidates(versions: tuple[int, ...]) -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if bindir := _output(["pg_config", "--bindir"]):
        yield Path(bindir)
    for version in versions:
        for layout in _LAYOUTS:
            yield Path(layout.format(version))
        for cache in (_user_cache(), SYSTEM_CACHE):
            yield cache / f"postgres-{version}" / "bin"


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "undodb"


def _major_version(folder: Path) -> int | None:
    if not os.access(folder / "initdb", os.X_OK):
        return None
    # Asking as the user who will run the server rules out folders that only root can enter.
    banner = _output([str(folder / "postgres"), "--version"], cwd="/", **unprivileged())
    match = re.search(r"\(PostgreSQL\) (\d+)", banner)
    return int(match[1]) if match else None


def _output(command: list[str], **options: Any) -> str:
    """Return what a command prints, or nothing if it is missing or fails."""
    try:
        output: str = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, **options)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return output.strip()


def _install_with_conda(versions: tuple[int, ...], announce: Announce) -> None:
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if tool is None:
        return
    prefix = (SYSTEM_CACHE if os.geteuid() == 0 else _user_cache()) / f"postgres-{versions[0]}"
    announce(f"Installing Postgres {versions[0]} from conda-forge into {prefix}, with {tool}.")
    source = ["--override-channels", "--channel", "conda-forge", f"postgresql={versions[0]}"]
    try:
        _run(tool, [tool, "create", "--yes", "--quiet", "--prefix", str(prefix), *source])
    except BaseException:
        # Half an install could pass for a whole one next time.
        shutil.rmtree(prefix, ignore_errors=True)
        raise


def _install_with_homebrew(versions: tuple[int, ...], announce: Announce) -> None:
    if os.geteuid() == 0 or not shutil.which("brew"):  # Homebrew refuses to run as root.
        return
    announce(f"Installing Postgres {versions[0]} with Homebrew.")
    _run("brew", ["brew", "install", f"postgresql@{versions[0]}"])


def _install_with_apt(versions: tuple[int, ...], announce: Announce) -> None:
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    if not all(map(shutil.which, [*sudo, "apt-get"])):
        return
    announce(f"Installing Postgres with {' '.join([*sudo, 'apt-get'])}. Its package adds a system service.")
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--yes", "--quiet"]
    _run("apt-get", [*apt, "update"])
    for version in versions:
        package = f"postgresql-{version}"
        if _output(["apt-cache", "search", "--names-only", f"^{package}$"]):
            _run("apt-get", [*apt, "install", "--no-install-recommends", package])
            return


def _run(tool: str, command: list[str]) -> None:
    # The umask lets the user who runs the server read what root installs.
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", umask=0o022, check=False
    )
    if result.returncode != 0:
        lines = (result.stderr.strip() or result.stdout.strip() or "no output").splitlines()
        raise ServerError(f"{tool} failed: {lines[-1].strip()}")
