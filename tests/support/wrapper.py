"""Lets one test drive both the sync and the async connection."""

import asyncio
import inspect

import pytest

import undodb


class Blocking:
    """An async connection, cursor or context manager, used as its sync twin is."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def _settle(self, result):
        if inspect.isawaitable(result):
            result = self._loop.run_until_complete(result)
        is_async = hasattr(result, "__aenter__") or hasattr(result, "__aiter__")
        return Blocking(result, self._loop) if is_async else result

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if inspect.ismethod(found):
            return lambda *args, **kwargs: self._settle(found(*args, **kwargs))
        return found

    def __enter__(self):
        return self._settle(self._target.__aenter__())

    def __exit__(self, *error):
        return self._settle(self._target.__aexit__(*error))

    def __iter__(self):
        rows = aiter(self._target)
        while (row := self._settle(anext(rows, None))) is not None:
            yield row


def _opener(flavour):
    loop = asyncio.new_event_loop()
    opened = []

    def open_connection(dsn, actor="bot", autocommit=True, **options):
        options |= {"actor": actor, "autocommit": autocommit}
        if flavour == "sync":
            opened.append(undodb.connect(dsn, **options))
        else:
            opened.append(
                Blocking(loop.run_until_complete(undodb.AsyncConnection.connect(dsn, **options)), loop)
            )
        return opened[-1]

    yield open_connection
    for conn in opened:
        conn.close()
    loop.close()


@pytest.fixture(params=["sync", pytest.param("async", marks=pytest.mark.any_postgres)])
def either(request):
    """`either(dsn, actor="bot", autocommit=True)` opens a guarded connection, once sync and once async."""
    yield from _opener(request.param)


@pytest.fixture
def agent():
    """The same, sync only."""
    yield from _opener("sync")


def held(call, *args, **kwargs):
    """The request that a call makes."""
    with pytest.raises(undodb.ApprovalRequired) as caught:
        call(*args, **kwargs)
    return caught.value.request
