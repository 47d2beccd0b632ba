"""Tasks: actions that are kept or rolled back together."""

from starlette.responses import Response

from undodb._shared.database import Connection, Row, full_task_handle, rows, value
from undodb._shared.problems import BadInput, NotFound
from undodb._shared.text import shortened
from undodb.console import diffs, entries
from undodb.console.pages.actions import MOST_LISTED
from undodb.console.visit import Visit
from undodb.models import TaskState

_PAGE = 50
# A task's state is worked out when it is read, so the page is chosen first.
_TASKS = f"""
    SELECT * FROM undodb.tasks WHERE handle = ANY (ARRAY(
      SELECT handle FROM undodb.tasks {{}} ORDER BY created_at DESC, handle
      LIMIT {_PAGE + 1} OFFSET %(skip)s))
    ORDER BY created_at DESC, handle
"""
_BY_HANDLE = "SELECT * FROM undodb.tasks WHERE handle = %s"
_BY_KEY = "SELECT * FROM undodb.tasks WHERE key = %s LIMIT 1"
_ROWS = "SELECT coalesce(sum(rows), 0)::bigint FROM undodb._history_of(%s::text[])"
_UNDOS = """
    SELECT ARRAY(SELECT DISTINCT undone_by FROM undodb._history_of(handles))
           || undodb._partial_undos(handles)
    FROM CAST(%s AS text[]) handles
"""
_HELD = f"{entries.EFFECTS} WHERE task = %s AND state = 'held' ORDER BY created_at LIMIT {MOST_LISTED}"


def find_task(conn: Connection, typed: str) -> Row:
    """By its key, of which the newest counts, or by the start of its handle."""
    found = rows(conn, _BY_KEY, [typed]) or rows(conn, _BY_KEY, [typed.strip()])
    found = found or rows(conn, _BY_HANDLE, [full_task_handle(conn, typed, "Tasks.")])
    if not found:
        raise NotFound("No task that you may see has this handle. It may have been purged. See: Tasks.")
    return found[0]


def listing(visit: Visit) -> Response:
    page, state = visit.page_number(), visit.given("state")
    if state and state not in list(TaskState):
        raise BadInput(f"'{shortened(state, 40)}' is not a task's state. Choose from {', '.join(TaskState)}.")
    query = _TASKS.format("WHERE state = %(state)s" if state else "")
    found = rows(visit.conn, query, {"skip": (page - 1) * _PAGE, "state": state})
    if page > 1 and not found:
        return visit.redirect("/tasks", state=state)
    return visit.render(
        "tasks.html", tasks=found[:_PAGE], state=state, page=page, has_more=len(found) > _PAGE
    )


def show(visit: Visit) -> Response:
    found = rows(visit.conn, _BY_HANDLE, [visit.given("handle")])
    task = found[0] if found else find_task(visit.conn, visit.given("handle"))
    return visit.render(
        "task.html",
        task=task,
        undos=_undos(visit.conn, task),
        review_hold=value(visit.conn, "SELECT value FROM undodb.policy() WHERE name = 'review_hold'"),
        held=rows(visit.conn, _HELD, [task["handle"]]),
        entries=entries.named(visit.conn, task["actions"][:MOST_LISTED]),
        diff=diffs.page_of(visit, task["handle"], value(visit.conn, _ROWS, [task["actions"]])),
    )


def _undos(conn: Connection, task: Row) -> list[Row]:
    """The undos of its steps, apart from its own and those of its rollback."""
    undos = entries.named(conn, value(conn, _UNDOS, [task["actions"]])[:MOST_LISTED])
    return [undo for undo in undos if undo["actor"] != "undodb" and undo["task"] != task["handle"]]


def answer(visit: Visit) -> Response:
    if visit.given("answer") not in ("keep", "roll_back"):
        raise BadInput("A task is kept or rolled back. Go back, and use one of its buttons.")
    arguments = [visit.person, visit.given("handle"), visit.given("answer") == "keep", visit.given("reason")]
    value(visit.conn, "SELECT undodb._answer_review_as(%s, %s, %s, %s)", arguments)
    return visit.show_answer(f"/tasks/{visit.given('handle')}")


def resolve(visit: Visit) -> Response:
    value(visit.conn, "SELECT undodb._resolve_task_as(%s, %s)", [visit.person, visit.given("handle")])
    return visit.show_answer(f"/tasks/{visit.given('handle')}")
