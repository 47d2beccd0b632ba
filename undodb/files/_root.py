"""A folder that cannot be left. Paths are walked by descriptor, so a link swapped in leads nowhere."""

import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from undodb.errors import Refused
from undodb.files import _versions
from undodb.files._versions import Journaled, Version

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MARK = "user.undodb.root"
_LONGEST_NAME = 255
_MOST_PARTS = 100


class Identity(Journaled):
    """Tells a folder from one at the same path on another machine."""

    path: str
    inode: int
    mark: bytes | None


class ChangedError(Exception):
    """Says which path is not as expected."""


def draft_name() -> str:
    """For a temporary file. It is journaled, so that a repeat finds what a killed attempt left."""
    return f".undodb-{secrets.token_hex(8)}.tmp"


class OtherRootError(Exception):
    """Not a conflict: a process that has the right folder may still do the work."""


class Place:
    """A path under an open root, whether or not a file, or even its folder, is there."""

    def __init__(self, root: int, path: str, closing: ExitStack) -> None:
        *self._folder_names, self.name = _parts(path)
        self.path = "/".join([*self._folder_names, self.name])
        self._closing = closing
        self._folders = [root]
        with suppress(FileNotFoundError):
            while self.missing_folders:
                self._descend()

    @property
    def missing_folders(self) -> int:
        return len(self._folder_names) + 1 - len(self._folders)

    @property
    def folder(self) -> int:
        """The descriptor of its folder, or else of the nearest that exists."""
        return self._folders[-1]

    def make_folders(self) -> None:
        while self.missing_folders:
            with suppress(FileExistsError):
                os.mkdir(self._folder_names[len(self._folders) - 1], dir_fd=self.folder)
            self.sync()
            self._descend()

    def remove_folders(self, count: int) -> None:
        """Remove the innermost `count` folders of the path, as far as they are there and empty."""
        with suppress(OSError):
            while self.missing_folders < count:
                os.rmdir(self._folder_names[len(self._folders) - 2], dir_fd=self._folders[-2])
                self._folders.pop()
        self.sync()

    def status(self) -> os.stat_result | None:
        """None if nothing is there. Refuses anything but a regular file."""
        if self.missing_folders:
            return None
        try:
            return self._regular(os.stat(self.name, dir_fd=self.folder, follow_symlinks=False))
        except FileNotFoundError:
            return None

    def version(self, *, with_content: bool = False) -> Version | None:
        if self.status() is None:
            return None
        with self._opened(self.name, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
            self._regular(os.fstat(descriptor))
            return _versions.read(descriptor, with_content=with_content)

    @contextmanager
    def staged(self, draft: str, version: Version, content: bytes) -> Iterator[None]:
        """Have that version ready beside this place, under the name `draft`, for `take`."""
        try:
            with self._opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                _versions.fill(descriptor, version, content)
            yield
        finally:
            self.discard(draft)

    def take(self, name: str, folder: int) -> None:
        os.replace(name, self.name, src_dir_fd=folder, dst_dir_fd=self.folder)
        self.sync()

    def discard(self, name: str) -> None:
        if not self.missing_folders:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.folder)
                self.sync()

    def set_mtime(self, mtime_ns: int) -> None:
        if (status := self.status()) and status.st_mtime_ns != mtime_ns:
            os.utime(self.name, ns=(status.st_atime_ns, mtime_ns), dir_fd=self.folder, follow_symlinks=False)

    def sync(self) -> None:
        # Some file systems cannot sync a folder. An error now would also deny a change that has been made.
        with suppress(OSError):
            os.fsync(self.folder)

    def _descend(self) -> None:
        depth = len(self._folders)
        name = self._folder_names[depth - 1]
        mode = os.stat(name, dir_fd=self.folder, follow_symlinks=False).st_mode
        if not stat.S_ISDIR(mode):
            through = "/".join(self._folder_names[:depth])
            raise Refused(f"{through!r} is {_kind(mode)}, and a path may lead only through real folders.")
        self._folders.append(os.open(name, _FOLDER, dir_fd=self.folder))
        self._closing.callback(os.close, self.folder)

    def _regular(self, status: os.stat_result) -> os.stat_result:
        if not stat.S_ISREG(status.st_mode):
            raise Refused(f"{self.path!r} is {_kind(status.st_mode)}. Name a regular file.")
        return status

    @contextmanager
    def _opened(self, name: str, flags: int) -> Iterator[int]:
        descriptor = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self.folder)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


class Root:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        if not os.fspath(path) or not self.path.is_dir():
            raise NotADirectoryError(f"The root {os.fspath(path)!r} is not a folder. Create it first.")
        umask = os.umask(0o077)  # It can be read only by setting it.
        os.umask(umask)
        self.new_mode = 0o666 & ~umask

    def identify(self) -> Identity:
        """Marks the folder where the file system allows, since machines made from one image share inodes."""
        with suppress(OSError, AttributeError):
            os.setxattr(self.path, _MARK, secrets.token_bytes(16), os.XATTR_CREATE)
        with ExitStack() as closing:
            return self._identity(self._open(closing))

    @contextmanager
    def places(self, identity: Identity, *paths: str) -> Iterator[list[Place]]:
        with self.locked(identity) as root, ExitStack() as closing:
            yield [Place(root, path, closing) for path in paths]

    @contextmanager
    def locked(self, identity: Identity) -> Iterator[int]:
        """Its descriptor. Calls under one root, in any process, take turns."""
        with ExitStack() as closing:
            root = self._open(closing)
            if self._identity(root) != identity:
                ours = "another folder of that name" if identity.path == str(self.path) else str(self.path)
                raise OtherRootError(
                    f"This call was made under {identity.path}, but the root here is {ours}. "
                    "Run a worker that has the same folder at the same path, and give each root its own name."
                )
            with suppress(OSError):  # NFS cannot lock a folder.
                fcntl.flock(root, fcntl.LOCK_EX)
            yield root

    def _open(self, closing: ExitStack) -> int:
        root = os.open(self.path, _FOLDER)
        closing.callback(os.close, root)
        return root

    def _identity(self, root: int) -> Identity:
        mark = None
        with suppress(OSError, AttributeError):
            mark = os.getxattr(root, _MARK)
        return Identity(path=str(self.path), inode=os.fstat(root).st_ino, mark=mark)


def _parts(path: str) -> tuple[str, ...]:
    parts = PurePosixPath(path).parts
    shown = repr(path[:200])
    if path.startswith("/") or ".." in parts:
        raise Refused(f"{shown} could lead out of the root. Give a path relative to it, without '..'.")
    if path.rpartition("/")[2] in ("", "."):
        raise Refused(f"{shown} names no file. Give a path such as 'reports/may.txt'.")
    if len(parts) > _MOST_PARTS or any(len(part.encode(errors="replace")) > _LONGEST_NAME for part in parts):
        raise Refused(
            f"{shown} is too long. A path has at most {_MOST_PARTS} names of {_LONGEST_NAME} bytes."
        )
    if "\0" in path or path.encode(errors="replace").decode() != path:
        raise Refused(f"{shown} holds a NUL or is not valid Unicode. Choose another name.")
    return parts


def _kind(mode: int) -> str:
    kinds = {stat.S_IFLNK: "a symbolic link", stat.S_IFDIR: "a folder", stat.S_IFREG: "a file"}
    return kinds.get(stat.S_IFMT(mode), "a special file")
