"""The `postgresql+undodb://` dialect, the actions of a session, and undodb's errors inside SQLAlchemy's."""

try:
    from sqlalchemy import Connection
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "undodb.sqlalchemy needs SQLAlchemy. Run: pip install 'undodb[sqlalchemy]'", name=missing.name
    ) from None

from typing import TYPE_CHECKING, Any

from sqlalchemy.orm import Session, scoped_session

from undodb.errors import Error
from undodb.models import Action
from undodb.sqlalchemy._ledger import log_of

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

__all__ = ["actions", "unwrap"]


def actions(
    session: "Session | scoped_session[Any] | Connection"
    " | AsyncSession | async_scoped_session[Any] | AsyncConnection",
) -> list[Action]:
    """What a session or connection has changed, oldest first, without what was rolled back.

    It does no I/O, and works after a commit or a close. Each action's `transaction` undoes its whole commit.
    """
    owner: Any = session
    # By attribute, since importing SQLAlchemy's asyncio classes needs greenlet.
    if callable(owner) and hasattr(owner, "session_factory"):
        owner = owner()
    owner = getattr(owner, "sync_session", None) or getattr(owner, "sync_connection", None) or owner
    if not isinstance(owner, Session | Connection):
        raise TypeError(
            f"actions() takes a session or a started connection, not {type(session).__name__}. "
            "Pass the one that made the changes."
        )
    bind = owner.bind if isinstance(owner, Session) else owner
    if bind is not None and bind.dialect.driver != "undodb" and not getattr(owner, "binds", None):
        raise ValueError(
            f"This engine uses {bind.dialect.name}+{bind.dialect.driver}, which reports no actions. "
            "Start its URL with postgresql+undodb://"
        )
    return log_of(owner).standing()


def unwrap(error: BaseException) -> Error | None:
    """The error of undodb's that SQLAlchemy has wrapped in this one, or None if there is none."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        if isinstance(cause, Error):
            return cause
        seen.add(id(cause))
        cause = getattr(cause, "orig", None) or cause.__cause__
    return None
