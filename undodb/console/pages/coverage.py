"""What is protected, and what is not."""

from starlette.responses import Response

from undodb._shared.database import rows, value
from undodb.console.visit import Visit


def show(visit: Visit) -> Response:
    status = value(visit.conn, "SELECT undodb.status()")
    return visit.render(
        "coverage.html", status=status, policy=rows(visit.conn, "SELECT * FROM undodb.policy()")
    )
