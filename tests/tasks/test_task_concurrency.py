"""Tasks under asyncio, threads and interruptions."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import undodb
from tests.support.harness import snapshot, value
from tests.support.outside_world import new_world, shop, states, task_state  # noqa: F401


@pytest.mark.parametrize("staged", [False, True])
def test_an_interrupted_verifier_rolls_the_task_back(dsn, staged):
    before = snapshot(dsn)

    def interrupt(_report):
        raise KeyboardInterrupt

    async def hang(_report):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    async def main():
        async with await undodb.AsyncConnection.connect(dsn) as conn:
            task = conn.task("Empty", judge=hang, staged=staged)
            await task.begin()
            await conn.execute("DELETE FROM orders")
            with pytest.raises(asyncio.CancelledError):
                await task.finish()

    with (
        undodb.connect(dsn) as conn,
        pytest.raises(KeyboardInterrupt),
        conn.task("Empty", judge=interrupt, staged=staged),
    ):
        conn.execute("DELETE FROM orders")
    asyncio.run(main())
    assert (snapshot(dsn), value(dsn, "SELECT array_agg(state) FROM undodb.tasks")) == (
        before,
        ["rolled_back"] * 2,
    )


def test_a_coroutine_that_outlives_its_task_changes_nothing(world, dsn):
    before = snapshot(dsn)

    async def main():
        async with await undodb.AsyncConnection.connect(dsn, autocommit=True) as conn:
            async with conn.task("Empty"):
                late = [conn.execute("DELETE FROM orders"), conn.call(world.open_ticket, "a")]
                ended = asyncio.Event()

                async def after_the_end(call):
                    await ended.wait()
                    await call

                stragglers = [asyncio.create_task(after_the_end(call)) for call in late]
            ended.set()
            return await asyncio.gather(*stragglers, return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(main())] == [undodb.Refused] * 2
    assert (snapshot(dsn), world.log) == (before, [])


def test_async_tools_in_a_blocking_task_share_the_callers_loop_and_need_no_threads(dsn, agent):
    @undodb.tool(tier="compensable", compensate=id)
    async def look(n):
        return await asyncio.to_thread(int, n), id(asyncio.get_running_loop())

    @undodb.tool(tier="compensable", compensate=id)
    async def outer():
        return conn.call(look, 1).value[0]

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        with conn.task("Look"):
            assert await asyncio.gather(*map(look, range(3))) == [(n, id(loop)) for n in range(3)]

    conn = agent(dsn)
    asyncio.run(main())
    assert conn.call(outer).value == 1


def test_a_held_call_that_could_not_follow_its_transaction_is_refused(world, dsn):
    async def main():
        async with await undodb.AsyncConnection.connect(dsn) as conn, conn.task("Mail"), conn.transaction():
            with pytest.raises(undodb.Refused, match=r"await conn\.call"):
                world.send_email("a@example.com")

    asyncio.run(main())
    assert states(dsn) == []


def test_inside_a_task_tools_of_both_kinds_are_called_plainly(world, dsn, agent):
    @undodb.tool(tier="compensable", compensate=lambda call: world.log.append(("cancel", call.result)))
    async def book(room):
        await asyncio.sleep(0)
        return room

    async def both():
        assert world.open_ticket("a")["title"] == "a"
        assert await book(7) == 7

    async def main():
        async with await undodb.AsyncConnection.connect(dsn) as conn, conn.task("async") as task:
            await both()
            await task.roll_back()
        with agent(dsn).task("sync") as task:
            await both()
            task.roll_back("no need")
        assert (task.state, task.reasons) == ("rolled_back", ["no need"])
        with pytest.raises(undodb.Refused, match="outside a task"):
            await book(8)

    asyncio.run(main())
    assert world.log == [("open", "a"), ("cancel", 7), ("close", "a")] * 2


def test_a_cancelled_or_straggling_call_is_compensated(dsn):
    log, gate = [], asyncio.Event()

    @undodb.tool(tier="compensable", compensate=lambda call: log.append(("cancel", call.result)))
    async def book(room):
        log.append(("book", room))
        await gate.wait()
        return room

    async def main():
        async with await undodb.AsyncConnection.connect(dsn) as conn:
            async with conn.task("Book") as task:
                cancelled, straggling = (asyncio.create_task(book(n)) for n in (1, 2))
                while len(log) < 2:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                cancelled.cancel()
                await asyncio.wait([cancelled])
                assert cancelled.cancelled()
                await task.roll_back()
            assert task.state == "open"
            gate.set()
            await straggling
            return task.handle

    assert task_state(dsn, asyncio.run(main())) == "rolled_back"
    assert sorted(log) == [("book", 1), ("book", 1), ("book", 2), ("cancel", 1), ("cancel", 2)]
