"""A change to many files, folders and links at once, as the journal keeps it."""

import zlib
from collections.abc import Iterator
from typing import Self

from pydantic import Field, field_validator

from undodb.files._root import Identity
from undodb.files._versions import Journaled, Version
from undodb.models import FileChange

TOP = b"."


class Entry(Journaled):
    """What stands under one name before and after. It is here if it changes, or anything below it does."""

    name: bytes
    before: Version | None
    after: Version | None
    children: list["Entry"] = Field(default=[])

    @field_validator("children")
    @classmethod
    def _stay_inside(cls, children: list["Entry"]) -> list["Entry"]:
        if any(b"/" in each.name or each.name in (b"", TOP, b"..") for each in children):
            raise ValueError("a name leads out of its folder")
        return children

    def reversed(self) -> Self:
        children = [each.reversed() for each in self.children]
        return self.model_copy(update={"before": self.after, "after": self.before, "children": children})

    def below(self, path: str = "") -> Iterator[tuple[str, "Entry"]]:
        for child in self.children:
            yield (shown := joined(path, child.name)), child
            yield from child.below(shown)


class TreeChange(Journaled):
    root: Identity
    top: Entry
    contents: dict[str, bytes]
    """Compressed, by SHA-256. A file whose content stays as it is needs none."""
    draft: str

    @field_validator("top", "draft")
    @classmethod
    def _stay_inside(cls, value: Entry | str) -> Entry | str:
        if (
            value.name != TOP
            if isinstance(value, Entry)
            else "/" in value or not value.startswith(".undodb-")
        ):
            raise ValueError("a name leads out of the root")
        return value

    def content(self, version: Version) -> bytes:
        return zlib.decompress(self.contents[version.sha256])

    def file_changes(self) -> Iterator[FileChange]:
        """Of regular files' content. What leaves one path and arrives at another has been moved."""
        pairs = {path: (_regular(each.before), _regular(each.after)) for path, each in self.top.below()}
        pairs = {path: (old, new) for path, (old, new) in pairs.items() if _digest(old) != _digest(new)}
        left = {old.sha256: path for path, (old, new) in pairs.items() if old and not new}
        sources = {
            path: left.pop(new.sha256) for path, (_, new) in pairs.items() if new and new.sha256 in left
        }
        moved = set(sources.values())
        for path, (old, new) in pairs.items():
            if path not in moved:
                before = self.content(old) if old else None
                after = self.content(new) if new and path not in sources else None
                yield FileChange(path=path, before=before, after=after, source=sources.get(path))


def _regular(version: Version | None) -> Version | None:
    return version if version and version.kind == "file" else None


def _digest(version: Version | None) -> str | None:
    return version.sha256 if version else None


def joined(path: str, name: bytes) -> str:
    shown = name.decode(errors="backslashreplace")
    return f"{path}/{shown}" if path not in ("", ".") else shown
