"""Arguments that are filled in from a call: "$args.path", "$result.items.0.id", "$saved" or "$key"."""

from collections.abc import Iterator, Mapping
from typing import Any


def references(template: Any) -> Iterator[list[str]]:
    """Each as its names, such as ["args", "path"]."""
    if isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from references(item)
    elif _is_reference(template):
        yield template[1:].strip().split(".")


def filled(template: Any, known: Mapping[str, Any]) -> Any:
    """Raises LookupError, with the reference, if it leads to nothing."""
    if isinstance(template, dict):
        return {name: filled(item, known) for name, item in template.items()}
    if isinstance(template, list):
        return [filled(item, known) for item in template]
    if not _is_reference(template):
        return template.removeprefix("$") if isinstance(template, str) else template
    value: Any = known
    try:
        for name in next(references(template)):
            value = value[int(name) if isinstance(value, list) else name]
    except (LookupError, TypeError, ValueError):
        raise LookupError(template) from None
    return value


def _is_reference(value: object) -> bool:
    """ "$$" at the start stands for a plain "$"."""
    return isinstance(value, str) and value.startswith("$") and not value.startswith("$$")
