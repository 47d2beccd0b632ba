"""The web console, where people see what was done, undo it, and answer requests."""

try:
    import jinja2  # noqa: F401
    import python_multipart  # noqa: F401
    import starlette  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"The console needs {error.name}. Run: pip install 'undodb[console]'", name=error.name
    ) from None

from undodb.console.app import create_app

__all__ = ["create_app"]
