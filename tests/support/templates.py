"""Installed databases, cloned from templates, since an install takes longer than most tests."""

import secrets

from psycopg.conninfo import conninfo_to_dict

from tests.support.databases import create_database, drop_database
from tests.support.harness import as_role, run
from tests.support.recorders import RECORDER
from undodb.admin.scripts import install_script
from undodb.admin.server import SUPERUSER

OWNER = "keeper_of_templates"
_MOST_KEPT = 20


class Templates:
    def __init__(self, server):
        self._server = server
        self._defined = {}
        self._finished = {}
        """By setup, the one used longest ago first."""

    def installed(self, new_database, setup, exclude=(), *, by_owner=False):
        role = OWNER if by_owner else SUPERUSER
        key = (setup, tuple(exclude), role)
        template = self._finished.pop(key, None)
        self._finished[key] = template or _finish(
            self._create(role, self._with_functions(role)), setup, exclude
        )
        if len(self._finished) > _MOST_KEPT:
            oldest = self._finished.pop(next(iter(self._finished)))
            drop_database(self._server, conninfo_to_dict(oldest)["dbname"])
        return as_role(new_database(role, self._finished[key]), role)

    def installed_in_place(self, new_database, setup, *, by_owner=False):
        role = OWNER if by_owner else SUPERUSER
        return _finish(as_role(new_database(role, self._with_functions(role)), role), setup, ())

    def _with_functions(self, role):
        """A database with undodb's tables and functions, in which nothing is recorded yet."""
        if role not in self._defined:
            if role == OWNER:
                run(self._server.dsn(), f"CREATE ROLE {OWNER} LOGIN")
            dsn = self._defined[role] = self._create(role, self._server.dsn("template0"))
            run(dsn, install_script(cover=False))
            if RECORDER == "native":
                run(dsn, "SELECT undodb._choose_recorder('native')")
            run(dsn, _AS_IF_NOT_INSTALLED)
            # Every copy would otherwise carry the install's dead rows, and set the same hint bits again.
            run(as_role(dsn, SUPERUSER), "VACUUM FULL FREEZE pg_proc, pg_depend, pg_class, pg_attribute")
        return self._defined[role]

    def _create(self, role, template):
        name = f"template_{secrets.token_hex(4)}"
        create_database(self._server, name, role, conninfo_to_dict(template)["dbname"])
        return self._server.dsn(name, role)


_AS_IF_NOT_INSTALLED = """
    SELECT undodb._drop_event_triggers();
    DELETE FROM undodb.scopes;
    DROP FUNCTION IF EXISTS public.undo(text, text, boolean), public.undo(uuid, text, boolean)
"""


def _finish(dsn, setup, exclude):
    run(dsn, setup)
    finishing = install_script(exclude=exclude, define=False)
    run(dsn, f"SET undodb.own_ddl = on; SELECT undodb._create_event_triggers(); {finishing}")
    return dsn
