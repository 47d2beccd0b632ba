"""Behind one login, as with PostgREST, each end user reaches only what the policy allows."""

import json

import pytest

import undodb
from tests.support.harness import as_role, connect, rows, run, value

SCHEMA = """
    CREATE TABLE wallet (owner text PRIMARY KEY, credits int);
    INSERT INTO wallet VALUES ('ann', 5), ('bo', 5);
    ALTER TABLE wallet ENABLE ROW LEVEL SECURITY; GRANT SELECT ON wallet TO PUBLIC;
    CREATE FUNCTION spend(who text) RETURNS void LANGUAGE sql SECURITY DEFINER
    AS 'UPDATE public.wallet SET credits = credits - 1 WHERE owner = who'
"""


class Api:
    def __init__(self, dsn, new_role, inherits):
        self.dsn, self.member, self.anon = dsn, new_role("member", ""), new_role("anon", "")
        self.login = new_role("login", f"LOGIN {inherits} IN ROLE {self.member}, {self.anon}")

    def request(self, role, user, query, params=None, setting="request.jwt.claims"):
        with connect(as_role(self.dsn, self.login), application_name="api") as conn, conn.transaction():
            if role:
                conn.execute("SELECT set_config('role', %s, true)", [role])
            if user:
                claims = json.dumps({"sub": user}) if setting == "request.jwt.claims" else user
                conn.execute("SELECT set_config(%s, %s, true)", [setting, claims])
            return conn.execute(query, params).fetchall()

    def spend(self, role, user, **options):
        query = "SELECT undodb.current_handle() FROM spend(%s)"
        return self.request(role, user, query, [user or "bo"], **options)[0][0]

    def listed(self, role, user):
        return [handle for (handle,) in self.request(role, user, "SELECT handle FROM undodb.history")]


@pytest.fixture
def api(installed, new_role):
    return lambda inherits="NOINHERIT": Api(installed(SCHEMA), new_role, inherits)


def test_the_history_says_who_was_behind_the_login(api):
    api = api()
    api.spend(api.member, "ann")
    api.spend(None, None)
    run(api.dsn, "SELECT undodb.set_policy('end_user_setting', 'app.user_id')")
    api.spend(api.member, "bo", setting="app.user_id")
    api.spend(api.member, "{not JSON", setting="app.user_id")
    api.request(api.anon, "{not JSON", "SELECT spend('bo')", setting="app.user_id")
    assert rows(api.dsn, "SELECT role, end_user, application FROM undodb.history ORDER BY created_at") == [
        (api.member, "ann", "api"),
        (api.login, None, "api"),
        (api.member, "bo", "api"),
        (api.anon, None, "api"),
    ]


@pytest.mark.parametrize(
    ("inherits", "user"), [("NOINHERIT", None), ("NOINHERIT", "ann"), ("INHERIT", "ann")]
)
def test_an_end_user_reaches_nothing_not_even_their_own_spending(api, inherits, user):
    api = api(inherits)
    handle = api.spend(api.member, user)
    assert api.listed(api.member, user) == api.listed(api.anon, None) == []
    for call in (
        "undo(%s)",
        "diff(%s)",
        "undo_only(%s, 'wallet')",
        "undo_since(session_user::text, now() - %s::interval)",
    ):
        with pytest.raises(undodb.UnknownHandle):
            api.request(api.member, user, f"SELECT undodb.{call}", ["1 hour" if "since" in call else handle])
    assert api.listed(None, None) == [handle]
    assert value(api.dsn, "SELECT undodb.undo(%s) ->> 'status'", [handle]) == "undone"


def test_the_policy_lets_each_reach_their_own_and_no_hidden_value(api):
    api = api()
    run(api.dsn, "SELECT undodb.set_policy('end_users_may_undo', 'on')")
    anns, bos = api.spend(api.member, "ann"), api.spend(api.member, "bo")
    assert (api.listed(api.member, "ann"), api.listed(api.anon, "ann")) == ([anns], [])
    assert api.request(api.member, "ann", "SELECT before FROM undodb.diff(%s)", [anns]) == [({},)]
    with pytest.raises(undodb.UnknownHandle):
        api.request(api.member, "ann", "SELECT undodb.undo(%s)", [bos])
    api.request(api.member, "ann", "SELECT undodb.undo(%s)", [anns])
    assert rows(api.dsn, "SELECT credits FROM wallet ORDER BY owner") == [(5,), (4,)]


def test_an_ordinary_switch_of_role_reaches_that_roles_actions(api):
    api = api("INHERIT")
    own, _ = api.spend(api.member, None), api.spend(api.anon, None)
    assert api.listed(api.member, None) == [own]
