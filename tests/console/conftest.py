from tests.support.browser import address, page, tab, visit, without_scripts  # noqa: F401
from tests.support.console_harness import console, dsn  # noqa: F401
