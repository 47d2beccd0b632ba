"""A change is planned without touching a file. Making it and taking it back can each be killed and repeated.

Both look at what is there, and act only on what the plan expects.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from undodb.errors import Conflict, Refused
from undodb.files._root import ChangedError, Identity, Place, Root, draft_name
from undodb.files._versions import Journaled, Version, can_own, is_unchanged, is_untouched

MAX_BYTES = 10 << 20  # The old and the new content, in base64, must fit the journal together.


class Change(Journaled):
    """`path` goes from `before` to `after`, where None is no file. In a move, `after` comes from `source`."""

    root: Identity
    path: str
    source: str | None = None
    before: Version | None
    after: Version | None
    new_folders: int
    draft: str


def plan_write(root: Root, path: str, content: bytes) -> Change:
    if len(content) > MAX_BYTES:
        raise Refused(f"The content for {path!r} is over {MAX_BYTES >> 20} MiB. Write it as several files.")
    with root.places(identity := root.identify(), path) as [place]:
        before = _saved(place)
        after = (before or Version(sha256="", mode=root.new_mode)).holding(content)
        return _change(identity, place, before, after)


def plan_delete(root: Root, path: str) -> Change:
    with root.places(identity := root.identify(), path) as [place]:
        return _change(identity, place, _existing(place, _saved(place)), None)


def plan_move(root: Root, source: str, destination: str) -> Change:
    with root.places(identity := root.identify(), source, destination) as [origin, place]:
        status, other = origin.status(), place.status()
        if status and other and os.path.samestat(status, other):
            raise Refused(f"{origin.path!r} and {place.path!r} are the same file. Name another destination.")
        if status and os.fstat(origin.folder).st_dev != os.fstat(place.folder).st_dev:
            raise Refused(f"{place.path!r} is on another file system. Write it there and delete the source.")
        return _change(identity, place, _saved(place), _existing(origin, origin.version()), origin.path)


def make(root: Root, change: Change, content: bytes = b"") -> None:
    """Raises Conflict, having changed nothing, unless the files are as before the change or as after it."""
    with _opened(root, change, "Nothing was changed: look at it, and call again.") as (place, origin):
        found = place.version()
        is_due = is_untouched(found, change.before)
        if origin:
            at_origin = origin.version()
            if is_unchanged(found, change.after) and (at_origin is None or not is_due):
                return  # Moved already. What is at the source now came later.
            _expect(origin, is_untouched(at_origin, change.after))
        elif is_unchanged(found, change.after) and not is_due:
            return
        _expect(place, is_due and place.missing_folders <= change.new_folders)
        try:
            place.make_folders()
            if origin:
                _rename(origin, place)
            else:
                _put(place, change.draft, found, change.after, content)
        except BaseException:
            place.remove_folders(change.new_folders)
            raise


def take_back(root: Root, change: Change) -> None:
    """Raises Conflict, having changed nothing, if someone has changed the files since."""
    with _opened(root, change, "Nothing was undone: take that later change back first.") as (place, origin):
        found, before = place.version(), change.before
        _expect(place, before is None or not place.missing_folders)
        is_restored = is_untouched(found, before)
        # An earlier attempt may have moved the file back, and died before it restored the destination.
        is_back = origin and is_untouched(origin.version(), change.after) and (is_restored or found is None)
        if origin and not is_back:
            _expect(place, is_unchanged(found, change.after))
            _expect(origin, origin.status() is None and not origin.missing_folders)
            _move_back(place, origin, change)
        elif not is_restored:
            _expect(place, is_back or is_unchanged(found, change.after))
            _put(place, change.draft, found, before, (before and before.content) or b"")
        place.remove_folders(change.new_folders)


def _expect(place: Place, is_as_expected: bool) -> None:
    if not is_as_expected:
        gone = ", and its folder is gone" if place.missing_folders else ""
        raise ChangedError(f"The file {place.path!r} was changed later{gone}.")


@contextmanager
def _opened(root: Root, change: Change, advice: str) -> Iterator[tuple[Place, Place | None]]:
    paths = [change.path, change.source] if change.source else [change.path]
    try:
        with root.places(change.root, *paths) as [place, *origin]:
            place.discard(change.draft)
            yield place, next(iter(origin), None)
    except ChangedError as error:
        raise Conflict(f"{error} {advice}") from None
    except Refused as error:
        raise Conflict(f"The path to {change.path!r} was changed later. {advice}") from error


def _put(place: Place, draft: str, found: Version | None, version: Version | None, content: bytes) -> None:
    if version is None:
        place.discard(place.name)
        return
    with place.staged(draft, version, content):
        _expect(place, is_untouched(place.version(), found))  # Writing the draft took time.
        place.take(draft, place.folder)


def _rename(origin: Place, place: Place) -> None:
    place.take(origin.name, origin.folder)
    origin.sync()


def _move_back(place: Place, origin: Place, change: Change) -> None:
    if change.after and change.after.mtime_ns is not None:
        place.set_mtime(change.after.mtime_ns)
    if change.before is None:
        _rename(place, origin)
        return
    # The draft comes first, so that a full disk stops the undo before it has changed anything.
    with place.staged(change.draft, change.before, change.before.content or b""):
        _expect(origin, origin.status() is None)
        _rename(place, origin)
        place.take(change.draft, place.folder)


def _saved(place: Place) -> Version | None:
    """The file that a call is about to remove or replace, if it could be put back exactly."""
    status = place.status()
    if status is None:
        return None
    if status.st_size > MAX_BYTES:
        why = f"is over {MAX_BYTES >> 20} MiB"
    elif status.st_nlink > 1:
        why = "has other hard links"
    elif not can_own(status, os.fstat(place.folder)):
        why = "belongs to another user or group"
    else:
        return place.version(with_content=True)
    raise Refused(f"{place.path!r} {why}, so it could not be put back. Move it aside, or ask a person.")


def _existing(place: Place, version: Version | None) -> Version:
    if version is None:
        raise FileNotFoundError(f"There is no file {place.path!r} under the root.")
    return version


def _change(
    root: Identity, place: Place, before: Version | None, after: Version | None, source: str | None = None
) -> Change:
    return Change(
        root=root,
        path=place.path,
        source=source,
        before=before,
        after=after,
        new_folders=place.missing_folders,
        draft=draft_name(),
    )
