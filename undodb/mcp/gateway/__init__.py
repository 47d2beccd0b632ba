"""The tools of the MCP servers in a TOML file, as tools that undodb journals."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from mcp import types

from undodb.mcp.gateway import config, remote, templates
from undodb.mcp.gateway.config import Call, ToolEntry
from undodb.mcp.gateway.source import Keys, Source
from undodb.mcp.gateway.upstream import UnreachableError, Upstream
from undodb.mcp.offers import Offer
from undodb.tasks import tools
from undodb.tasks.tools import Tool


@contextmanager
def opened(path: Path, taken: Collection[str] = ()) -> Iterator[list[Offer]]:
    """Starts the servers, and defines their tools until it closes. None is served under a `taken` name."""
    source = Source(path)
    servers = config.servers_in(source)
    with start_blocking_portal() as portal, ExitStack() as closing:
        upstreams = [Upstream(portal, name, entry, path.absolute().parent) for name, entry in servers.items()]
        for upstream in upstreams:
            closing.callback(upstream.close)
        with ThreadPoolExecutor() as pool:
            listings = list(pool.map(lambda upstream: _listing(source, upstream), upstreams))
        offers: dict[str, Offer] = {}
        for upstream, listing in zip(upstreams, listings, strict=True):
            for offer in _offers(source, upstream, listing):
                if (name := offer.definition.name) in offers or name in taken:
                    message = f"two tools would be named {name}. Give this server another `prefix`"
                    raise source.fault(["servers", upstream.name, "prefix"], message)
                offers[name] = offer
        for offer in offers.values():
            tools.register(offer.tool)
            closing.callback(tools.unregister, offer.tool)
        yield list(offers.values())


def _listing(source: Source, upstream: Upstream) -> dict[str, types.Tool]:
    try:
        return {each.name: each for each in upstream.tools()}
    except UnreachableError as error:
        key = "url" if upstream.entry.url else "command"
        raise source.fault(["servers", upstream.name, key], f"{error} Check that it runs") from None


def _offers(source: Source, upstream: Upstream, listing: Mapping[str, types.Tool]) -> Iterator[Offer]:
    server = upstream.entry
    for name, entry in server.tools.items():
        _check_entry(source, ["servers", upstream.name, "tools", name], entry, listing)
    prefix = f"{upstream.name}_" if server.prefix is None else server.prefix
    for name, definition in listing.items():
        given = server.tools.get(name)
        if given and given.hidden:
            continue
        try:
            tool = (
                remote.listed(upstream, definition, given) if given else remote.unlisted(upstream, definition)
            )
        except ValueError as error:
            raise source.fault(["servers", upstream.name, "tools", name], str(error)) from None
        yield _offer(tool, definition, prefix + name, given.key_argument if given else None)


def _offer(tool: Tool, definition: types.Tool, name: str, key_argument: str | None) -> Offer:
    schema = dict(definition.input_schema)
    if key_argument:  # The model must not choose the key.
        schema["properties"] = {
            each: rest for each, rest in schema["properties"].items() if each != key_argument
        }
        schema["required"] = [each for each in schema.get("required", ()) if each != key_argument]
    return Offer(
        definition.model_copy(update={"name": name, "input_schema": schema}),
        tool,
        shown=types.CallToolResult.model_validate,
        has_lost_its_undo=lambda result: remote.has_lost_its_undo(tool, result),
    )


def _check_entry(source: Source, keys: Keys, entry: ToolEntry, listing: Mapping[str, types.Tool]) -> None:
    """A misspelt name would otherwise show only when a call has to be taken back."""

    def require(name: str, known: Collection[str], what: str, *where: str | int) -> None:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known) or 'none'}"
            raise source.fault([*keys, *where], f"{name} is no {what}. {advice}")

    def check_call(key: str, call: Call, origins: Collection[str]) -> None:
        require(call.tool, listing, "tool of this server", key, "tool")
        for name, template in call.arguments.items():
            require(name, _parameters(listing[call.tool]), f"argument of {call.tool}", key, "arguments", name)
            for origin, *path in templates.references(template):
                require(f"${origin}", origins, "value that is known here", key, "arguments", name)
                if origin == "args" and path:
                    require(path[0], parameters, own, key, "arguments", name)
        for name in listing[call.tool].input_schema.get("required", ()):
            if name not in call.arguments:
                raise source.fault(
                    [*keys, key, "arguments"], f"{call.tool} needs the argument {name}. Add it"
                )

    require(tool := str(keys[-1]), listing, "tool of this server")
    parameters, own = _parameters(listing[tool]), f"argument of {tool}"
    for number, case in enumerate(entry.when):
        for name in case.arguments:
            require(name, parameters, own, "when", number, "arguments", name)
    for name in entry.volatile:
        require(name, parameters, own, "volatile")
    if entry.key_argument is not None:
        require(entry.key_argument, parameters, own, "key_argument")
    if entry.save:
        check_call("save", entry.save, ["$args"])
    if entry.compensate:
        check_call(
            "compensate", entry.compensate, ["$args", "$result", "$key", *["$saved"] * bool(entry.save)]
        )


def _parameters(definition: types.Tool) -> list[str]:
    return list(definition.input_schema.get("properties", ()))
