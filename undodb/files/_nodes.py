"""Reads whatever stands under a name in an open folder, without following a link.

A command can take away its owner's own permissions, as `chmod -R 644` does. They are lent back meanwhile.
"""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from undodb.files import _versions
from undodb.files._versions import Version


def status_of(folder: int | None, name: bytes) -> os.stat_result | None:
    try:
        return None if folder is None else os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def version_of(folder: int | None, name: bytes, *, with_content: bool = False) -> Version | None:
    if folder is None or (status := status_of(folder, name)) is None:
        return None
    if stat.S_ISLNK(status.st_mode):
        target = os.readlink(name, dir_fd=folder)
        return _versions.described(
            status, kind="link", sha256=hashlib.sha256(target).hexdigest(), content=target
        )
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return _versions.described(status, kind="special", sha256="")
    with opened(folder, name, stat.S_IRUSR) as descriptor:
        if stat.S_ISDIR(status.st_mode):
            found = _versions.described(
                status, kind="folder", sha256="", attributes=_versions.attributes(descriptor)
            )
        else:
            found = _versions.read(descriptor, with_content=with_content)
    return found.model_copy(update={"mode": stat.S_IMODE(status.st_mode)})


def is_folder(version: Version | None) -> bool:
    return version is not None and version.kind == "folder"


def names_in(folder: int | None) -> set[bytes]:
    return set() if folder is None else set(map(os.fsencode, os.listdir(folder)))  # noqa: PTH208


@contextmanager
def entered(folder: int | None, name: bytes, version: Version | None) -> Iterator[int | None]:
    """The descriptor of a folder, for reading in it. None if that version is no folder."""
    if folder is None or not is_folder(version):
        yield None
        return
    with opened(folder, name, stat.S_IRUSR | stat.S_IXUSR) as descriptor:
        yield descriptor


@contextmanager
def opened(folder: int, name: bytes, rights: int, *, gives_back: bool = True) -> Iterator[int]:
    """The descriptor of a file or folder, whose owner has these rights meanwhile.

    A caller that sets the mode itself has nothing to give back.
    """
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    mode = stat.S_IMODE(status.st_mode)
    lends = mode & rights != rights and status.st_uid == os.geteuid() != 0
    if lends:
        os.chmod(name, mode | rights, dir_fd=folder)
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        yield descriptor
    finally:
        if lends and gives_back:
            os.fchmod(descriptor, mode)
        os.close(descriptor)
