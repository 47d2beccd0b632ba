"""Which recorder the tests' databases get. UNDODB_TEST_RECORDER=native runs any test against the C one."""

import fcntl
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from tests.support.paths import ROOT
from undodb.admin.binaries import find_binaries
from undodb.admin.native import BuildError, install_module

RECORDER = os.environ.get("UNDODB_TEST_RECORDER", "sql")
ONE_TRIGGER = "undodb_truncate" if RECORDER == "native" else "undodb_delete"
_SANITIZES = bool(os.environ.get("UNDODB_TEST_SANITIZE"))


def server_environment():
    """A module that was built with the sanitizers needs their runtime in the server."""
    if not _SANITIZES:
        return {}
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    return {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}  # Postgres frees nothing at exit.


def pg_config():
    version = os.environ.get("UNDODB_TEST_POSTGRES")
    return str(find_binaries(int(version) if version else None) / "pg_config")


@cache
def why_no_module():
    """Put today's module into the tests' Postgres, once for all test processes. None if that worked."""
    flags = "-Werror -fsanitize=address,undefined -fno-sanitize-recover=all" if _SANITIZES else "-Werror"
    sources = sorted(path for path in (ROOT / "native").rglob("*") if path.is_file())
    digest = hashlib.sha256(b"".join([flags.encode(), *map(Path.read_bytes, sources)])).hexdigest()
    try:
        libraries = Path(subprocess.check_output([pg_config(), "--pkglibdir"], text=True).strip())
        with (libraries / ".undodb_native.built").open("a+") as stamp:
            fcntl.flock(stamp, fcntl.LOCK_EX)
            stamp.seek(0)
            if stamp.read() != digest or not any(libraries.glob("undodb_native.*")):
                install_module(pg_config(), [f"COPT={flags}"])
                stamp.truncate(0)
                stamp.write(digest)
    except (BuildError, OSError) as error:
        return f"the C recorder cannot be installed: {error}"
    return None
