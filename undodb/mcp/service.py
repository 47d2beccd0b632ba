"""What a running server holds: its connections, its clients and the tools of the outside."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar

import anyio
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, InputRequiredResult

from undodb._shared import database
from undodb.mcp import asking, outside
from undodb.mcp.callers import Callers
from undodb.mcp.links import Connection, Readers
from undodb.mcp.offers import Offer, text_of
from undodb.mcp.settings import Settings
from undodb.mcp.tasks import Tasks
from undodb.models import Tier

T = TypeVar("T")

_READERS = 3


class Service:
    built_in: ClassVar[Mapping[str, tuple[str, dict[str, Any]]]]
    """The title and the hints of each tool that is a method."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.callers = Callers(settings)
        self.offers: dict[str, Offer] = {}
        """The tools besides the built-in ones, once it is opened."""
        self._readers = Readers(settings, _READERS)
        self._lookups = anyio.CapacityLimiter(1)
        self._outside = ExitStack()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """What is wrong with the settings shows at once, and not at the model's first call."""
        try:
            if self.settings.elicits:
                asking.check_approver(self.settings)
            await self.callers.run(None, lambda *_: None)
            self.offers = self._outside.enter_context(outside.served(self.settings, self.built_in))
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await self.close()

    async def close(self) -> None:
        """The other servers go last, since an open task's rollback needs them."""
        await self.callers.close()
        for link in self._readers.links:
            await link.stop()
            await link.close()
        await anyio.to_thread.run_sync(self._outside.close)

    async def call_outside(
        self, offer: Offer, arguments: dict[str, Any], context: Context[Any, Any] | None
    ) -> CallToolResult | InputRequiredResult:
        offer.check(arguments)
        if offer.tool.tier_of(offer.tool.executor.bind((), arguments))[0] is Tier.SAFE:
            read = await self._readers.run(lambda conn: offer.call(conn, arguments, None))
            self.callers.tasks_of(context).note_read([read.structured_content, text_of(read)])
            return read

        def call(conn: Connection, tasks: Tasks) -> CallToolResult:
            tasks.admit(conn)
            return offer.call(conn, arguments, tasks.handle)

        # What has been sent cannot be cancelled, and its outcome must be recorded.
        attempt = partial(self.callers.run, context, call, cancellable=False)
        return await asking.with_approval(context, self.settings, attempt)

    async def _look_up(self, lookup: Callable[..., T], *arguments: Any) -> T:
        def work() -> T:
            with database.connect(self.settings.dsn) as conn:
                return lookup(conn, *arguments)

        return await anyio.to_thread.run_sync(work, limiter=self._lookups, abandon_on_cancel=True)
