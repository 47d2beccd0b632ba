"""What a file holds at one moment: reading that, and making a file that holds it again."""

import errno
import hashlib
import os
import stat
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

# The other extended attributes, such as SELinux's labels, are the system's to give.
_KEPT_ATTRIBUTES = ("user.", "system.posix_acl_")
_OVERLAY_ATTRIBUTES = "user.overlay."


class Journaled(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Version(Journaled):
    """One that is yet to be written has no time, and may have no owner. A link's content is its target."""

    kind: Literal["file", "folder", "link", "special"] = "file"
    sha256: str
    mode: int
    mtime_ns: int | None = None
    owner: tuple[int, int] | None = None
    attributes: dict[str, bytes] = {}
    content: bytes | None = None

    def holding(self, content: bytes) -> "Version":
        """This file with other content, which the version itself does not carry."""
        changes = {"sha256": hashlib.sha256(content).hexdigest(), "mtime_ns": None, "content": None}
        return self.model_copy(update=changes)


def is_unchanged(found: Version | None, expected: Version | None) -> bool:
    """Compares by value, as the undo of a row does. None is no file."""
    if found is None or expected is None:
        return found is expected
    return (found.kind, found.sha256, found.mode) == (expected.kind, expected.sha256, expected.mode)


def is_untouched(found: Version | None, expected: Version | None) -> bool:
    """Also tells a file from a later one with the same content."""
    return is_unchanged(found, expected) and (
        not found or not expected or found.mtime_ns == expected.mtime_ns
    )


def read(descriptor: int, *, with_content: bool) -> Version:
    """Of a regular file."""
    status = os.fstat(descriptor)
    with open(descriptor, "rb", closefd=False) as file:
        content = file.read() if with_content else None
        digest = hashlib.file_digest(file, "sha256") if content is None else hashlib.sha256(content)
    return described(status, sha256=digest.hexdigest(), attributes=attributes(descriptor), content=content)


def described(status: os.stat_result, **more: Any) -> Version:
    owner = (status.st_uid, status.st_gid)
    return Version(mode=stat.S_IMODE(status.st_mode), mtime_ns=status.st_mtime_ns, owner=owner, **more)


def attributes(descriptor: int) -> dict[str, bytes]:
    return {name: os.getxattr(descriptor, name) for name in _attribute_names(descriptor)}


def fill(descriptor: int, version: Version, content: bytes) -> None:
    """Make a new, empty file into that version, on disk."""
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    settle(descriptor, version)
    os.fsync(descriptor)


def settle(descriptor: int, version: Version) -> None:
    """Give a file or folder all of that version but its content."""
    status = os.fstat(descriptor)
    if version.owner and version.owner != (status.st_uid, status.st_gid):
        os.fchown(descriptor, *version.owner)
    # A file with no owner yet is a new one, and keeps the ACL that it has inherited.
    if version.owner is not None and (present := attributes(descriptor)) != version.attributes:
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
        for name in present.keys() - version.attributes.keys():
            os.removexattr(descriptor, name)
        for name, value in version.attributes.items():
            os.setxattr(descriptor, name, value)
    if stat.S_IMODE(os.fstat(descriptor).st_mode) != version.mode:
        os.fchmod(descriptor, version.mode)
    if version.mtime_ns is not None:
        os.utime(descriptor, ns=(status.st_atime_ns, version.mtime_ns))


def can_own(status: os.stat_result, folder: os.stat_result) -> bool:
    """Whether this process could give a new file in that folder the same owner and group."""
    inherited = [folder.st_gid] if folder.st_mode & stat.S_ISGID or os.uname().sysname != "Linux" else []
    groups = [os.getegid(), *os.getgroups(), *inherited]
    return os.geteuid() == 0 or (status.st_uid == os.geteuid() and status.st_gid in groups)


def _attribute_names(descriptor: int) -> list[str]:
    with suppress(AttributeError):  # Python has extended attributes only on Linux.
        try:
            kept = [name for name in os.listxattr(descriptor) if name.startswith(_KEPT_ATTRIBUTES)]
            return [name for name in kept if not name.startswith(_OVERLAY_ATTRIBUTES)]
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
    return []
