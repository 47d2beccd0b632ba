"""A small folder of files, and a picture of one that is exact enough to judge an undo by."""

import os
import stat
import subprocess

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


def plant_project(root, *, with_git=True):
    """Also folders, links and an attribute, and a repository that tracks only some of them."""
    plant(root)
    (root / "src/deep/void").mkdir(parents=True)
    for name in ("src/main.c", "src/deep/old.c", "src/main.o"):
        (root / name).write_text(f"the old {name}\n")
    (root / ".gitignore").write_text("*.o\n")
    (root / "link").symlink_to("src")
    (root / "dangling").symlink_to("nowhere")
    (root / "src/deep").chmod(0o750)
    os.setxattr(root / "src/deep/old.c", "user.colour", b"red")
    if with_git:
        subprocess.run(
            "git init -q --template= && git add notes.txt src/main.c", shell=True, cwd=root, check=True
        )
    return root


def exact_picture(root, *, times=True, folder_times=True):
    """With the root itself, links' targets, attributes and the times of everything."""
    found = picture(root, times=False) | {".": [root.stat().st_mode]}
    for name, details in found.items():
        path = root / name
        attributes = set(os.listxattr(path, follow_symlinks=False)) - {"user.undodb.root"}
        details += [
            path.is_symlink() and path.readlink(),
            {each: os.getxattr(path, each) for each in attributes},
        ]
        if times and (folder_times or not stat.S_ISDIR(details[0])):
            details.append(path.lstat().st_mtime_ns)
    return found
