"""A small folder of files, and a picture of one that is exact enough to judge an undo by."""

import os
import stat

FILES = {"notes.txt": (b"old notes", 0o640), "bin/run": (b"\x00\xff\xfe", 0o755), "empty": (b"", 0o444)}


def plant(root):
    for number, (name, (content, mode)) in enumerate(FILES.items()):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(mode)
        os.utime(path, ns=(0, 1_600_000_000_123_456_789 + number))
    return root


def picture(root, *, times=True):
    found = {}
    for path in root.rglob("*"):
        status = path.lstat()
        details = [status.st_mode, status.st_uid, status.st_gid]
        if stat.S_ISREG(status.st_mode):
            details += [path.read_bytes(), times and status.st_mtime_ns]
        found[str(path.relative_to(root))] = details
    return found
