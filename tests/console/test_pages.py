"""What the console's pages show of the history, and what their forms do."""

import re
from datetime import UTC, datetime, timedelta

from tests.support.cli_harness import NAME, RENAME
from tests.support.console_harness import Console, hold
from tests.support.harness import act, connect, prepare, rows, run, snapshot, undo, value
from undodb.console.pages import timeline

PRODUCTS = "SELECT name, price FROM products ORDER BY id"


def backdate(dsn, handle, **ago):
    run(
        dsn, "UPDATE undodb.actions SET created_at = now() - %s WHERE handle = %s", [timedelta(**ago), handle]
    )


def test_the_timeline_filters(dsn, console):
    assert "No actions yet" in console.get().text
    renamed, deleted = act(dsn, RENAME, "bot"), act(dsn, "DELETE FROM customers WHERE id = 1", "bot")
    priced = act(dsn, "UPDATE products SET price = 5 WHERE id = 8", "Grace & co")
    act(dsn, "SELECT 1", "bot")
    undone = undo(dsn, priced)["handle"]
    backdate(dsn, renamed, hours=3)

    everything = console.get()
    assert everything.handles == [undone, priced, deleted, renamed]
    assert "4 actions Changes 3 Undos 1 Irreversible 0" in everything.text
    assert "Deleted 4 rows public.customers −1 public.orders −3" in everything.text
    assert everything.follow("Grace & co").handles == [priced]
    assert everything.follow("public.orders −3").handles == [deleted]
    assert console.get(actor="bot", table="products").handles == [renamed]
    assert console.get(actor="bot", since="2h").handles == [deleted]
    assert "1 action Changes 1" in console.get(until="2h").text
    assert "No actions match" in console.get(actor="nobody").text
    assert "No actions match" in console.get(since="9999-01-01").text
    assert len(console.get(since="0002-01-01").handles) == 4

    dropped = act(dsn, "DROP TABLE orders")
    assert console.get(table="orders").handles == [dropped, deleted]


def test_a_mistake_is_found_by_value_column_and_size_and_its_row_has_a_page(dsn, console):
    renamed = act(dsn, RENAME, "bot")
    priced = act(dsn, "UPDATE products SET price = 2.40 WHERE id = 8", "bot")
    both = act(dsn, "UPDATE products SET price = price + 1", "Grace")
    deleted = act(dsn, "DELETE FROM products WHERE id = 8", "Tony")
    assert console.get(text=" teapot ").handles == [deleted, both, priced]
    assert console.get(column="name").handles == [renamed]
    assert console.get(min_rows=" 2").handles == [both]
    assert console.get(not_actor="bot ").handles == [deleted, both]
    timeline = console.get()
    for line in (
        "id = 8 price: 24 → 2.40",
        "id = 7 name: Coffee mug → Mug",
        "id = 8 name: Teapot, price: 3.40",
    ):
        assert line in timeline.text

    row = timeline.follow("id = 8")
    assert re.search(
        "3 recorded changes.*Tony.*Deleted.*Grace.*price 2.40 3.40.*bot.*price 24 2.40", row.text
    )
    assert console.action(deleted).follow("8").text == row.text
    assert "No changes of this row" in console.get("/row", table="products", key='{"id": 99}').text


def test_bad_addresses_get_a_clear_page(dsn, console):
    handle = act(dsn, RENAME)
    for path, status, expected in [
        ("/?since=soon", 400, "'soon' is not a time"),
        ("/?since=1h&until=2h", 400, "ends before it starts"),
        ("/?table=prodcts", 400, '"prodcts" does not exist'),
        ("/?table=a.b.c.d", 400, "dotted names"),
        ("/?table=%22", 400, "cannot be used"),
        ("/?actor=%00", 400, "NUL"),
        ("/?task=none", 400, "No task"),
        ("/?before=x", 400, "is not a time"),
        ("/actions/00000000-0000-0000-0000-000000000000", 404, "rolled back or purged"),
        ("/actions/%00", 400, "NUL"),
        ("/actions", 404, "No handle"),
        (f"/actions/{handle}?page=0", 400, "is not a page"),
        (f"/actions/{handle}?page=2", 404, "end on page 1"),
        ("/approvals/x", 404, "No request"),
        ("/tasks/x", 404, "No task"),
        ("/tasks?state=x", 400, "needs_attention"),
        ("/?min_rows=many", 400, "not a number of rows"),
        ("/?text=%00", 400, "NUL"),
        ("/row?table=products&key=7", 400, "its table and its key"),
        ("/row?table=products&key={", 400, "invalid input"),
        ("/actor", 400, "No actor"),
        ("/nowhere", 404, "no such page"),
    ]:
        page = console.get(path)
        assert (page.status, expected in page.text) == (status, True), (path, page.text)
    assert console.get("/actions", handle=f" {handle[:8].upper()} ").response.url.path.endswith(handle)


def test_paging_and_a_bounded_search_miss_nothing(dsn, console, monkeypatch):
    monkeypatch.setattr(timeline, "PAGE", 3)
    monkeypatch.setattr(timeline, "MOST_SEARCHED", 4)
    rare = [act(dsn, "DELETE FROM orders WHERE id = 11", "rare")]
    others = [act(dsn, f"UPDATE products SET price = {price}") for price in range(9)]
    rare.append(act(dsn, "DELETE FROM orders WHERE id = 12", "rare"))
    tie = "UPDATE undodb.actions SET created_at = (SELECT created_at FROM undodb.actions WHERE handle = %s)"
    run(dsn, f"{tie} WHERE handle = ANY (%s)", [others[4], others[3:8]])

    def walk(page, left=6):
        assert left
        return page.handles + (walk(page.follow("Older"), left - 1) if 'rel="next"' in page.html else [])

    assert sorted(walk(console.get())) == sorted(rare + others)
    for wanted in ({"actor": "rare"}, {"table": "orders"}):
        first = console.get(**wanted)
        assert (first.handles, walk(first)) == ([rare[1]], rare[::-1])
        assert "The search stopped after 4 actions" in first.text
        assert "The chart covers only the newest 4" in first.text
        whole = first.follow("Search the whole history")
        assert (whole.handles, "2 actions Changes 2" in whole.text) == (rare[::-1], True)
        assert "stopped" not in whole.text


def test_a_diff_is_side_by_side_in_the_tables_order_and_paged(dsn, console):
    run(dsn, "INSERT INTO products SELECT n, 'NULL', 1 FROM generate_series(100, 159) n")
    first = console.action(
        act(dsn, "UPDATE products SET name = '', price = 0.10000000000000000001 WHERE id >= 100")
    )
    assert "1 to 50 of 60" in first.text
    assert "id = 100 name NULL empty price 1 0.10000000000000000001" in first.text
    assert 'is-text">NULL<' in first.html
    second = first.follow("Next")
    assert (first.text.count("id = 1"), second.text.count("id = 1")) == (50, 10)
    assert "id = 159" in second.text

    added = console.action(act(dsn, "INSERT INTO customers VALUES (3, NULL)"))
    assert "Inserted public.customers id email 3 NULL" in added.text
    assert 'is-null">NULL<' in added.html


def test_pages_of_many_statements_and_actions_add_up(dsn):
    steps = [
        "UPDATE products SET price = price + 1",
        "SELECT undodb.begin_action()",
        RENAME,
        "DROP TABLE orders",
    ]
    act(dsn, "; ".join([*steps[:3], *steps[:1] * 3, *steps[1:]]))
    handle = value(dsn, "SELECT DISTINCT transaction FROM undodb.history")
    whole = rows(dsn, "SELECT * FROM undodb.diff(%s::text)", [handle])
    page = "SELECT table_name, op, key, before, after FROM undodb._diff_page(%s, 3, %s)"
    assert len(whole) == 14
    assert [row for skip in range(0, 18, 3) for row in rows(dsn, page, [handle, skip])] == whole


def test_a_long_value_shows_where_it_changed(dsn, console):
    run(dsn, "UPDATE products SET name = repeat('a', 100000) || 'old' || repeat('z', 100000)")
    page = console.action(act(dsn, "UPDATE products SET name = replace(name, 'old', 'new') WHERE id = 7"))
    assert ("<mark>old</mark>" in page.html, "<mark>new</mark>" in page.html) == (True, True)
    assert len(page.html) < 20_000


def test_all_that_others_wrote_stays_text(dsn, console):
    markup = '"><img src=x onerror=alert(1)>{{ 7 * 7 }}\u202e'
    name = '"' + markup.replace('"', '""') + '"'
    run(dsn, f"CREATE TABLE {name} ({name} text PRIMARY KEY, n int)")
    handle = act(dsn, f"INSERT INTO {name} VALUES ($${markup}$$)", markup)
    changed = act(dsn, f"UPDATE {name} SET n = 1", markup)
    hold(dsn, f"DELETE FROM events WHERE note <> %s --\r AND note <> $${markup}$$", [markup])
    for page in (
        console.get(),
        console.action(handle),
        console.action(changed),
        console.action(handle).press("Undo"),
        console.get("/approvals"),
        console.get("/coverage"),
        console.get("/actions", handle=markup),
    ):
        assert "<img src=x onerror=alert(1)>{{ 7 * 7 }}\\u202e" in page.text
        assert "<img src=x" not in page.html
        assert "\u202e" not in page.text
    assert "--\\r\n AND" in console.get("/approvals").html
    # An actor cannot hide from an undo behind its name.
    period = console.get("/undo-since", actor=markup, since="1h")
    assert "Undid 2 actions" in period.press("Review the undo").press("Undo now").text


def test_a_replaced_function_shows_its_old_and_new_body(dsn, console):
    create = "CREATE OR REPLACE FUNCTION tax(net numeric) RETURNS numeric LANGUAGE sql AS "
    create += "$$\n-- <b>\nSELECT net * {}\n$$"
    act(dsn, create.format("0.19"))
    page = console.action(act(dsn, create.format("0.91")))
    assert re.search(r"<del[^>]*>SELECT net \* 0.19</del>\s*<ins[^>]*>SELECT net \* 0.91</ins>", page.html)
    assert ("-- <b>" in page.text, "<b>" in page.html) == (True, False)
    review = page.press("Undo")
    assert re.search(r"<del[^>]*>SELECT net \* 0.91</del>\s*<ins[^>]*>SELECT net \* 0.19</ins>", review.html)
    review.press("Undo now")
    assert value(dsn, "SELECT tax(100)") == 19


def test_masks_hold(dsn, console):
    run(dsn, "SELECT undodb.mask('customers', 'email'), undodb.set_policy('max_rows', '1')")
    handle = act(dsn, "UPDATE customers SET email = 'new@example.com'")
    deleted = act(dsn, "DELETE FROM customers WHERE id = 2")
    hold(dsn, "DELETE FROM customers WHERE email = %s", ["new@example.com"])
    pages = [console.action(handle), console.action(deleted), console.get("/approvals")]
    assert all("***" in page.text for page in pages)
    for page in (*pages, console.get(), pages[0].press("Undo")):
        assert (page.status, "@example.com" in page.html) == (200, False)


def test_review_undo_and_redo(dsn, console):
    before = snapshot(dsn)
    handle = act(dsn, f"{RENAME}; DROP TABLE orders", "bot")
    after, actions = snapshot(dsn), value(dsn, "SELECT count(*) FROM undodb.actions")
    page = console.action(handle)
    assert "Schema drops table public.orders" in page.text
    review = page.press("Undo")
    for step in ("creates table public.orders", "updates 1 row in public.products", "saved values of 4 rows"):
        assert step in review.text
    assert (snapshot(dsn), value(dsn, "SELECT count(*) FROM undodb.actions")) == (after, actions)

    undone = review.press("Undo now")
    assert (snapshot(dsn), "Undone By alice" in undone.text) == (before, True)
    assert "Undone By alice" in review.press("Undo now").text  # A second click.
    assert "Already undone" in page.press("Undo").text
    assert "Redid 1 action" in undone.press("Redo").press("Redo now").text
    assert snapshot(dsn) == after


def test_a_conflict_is_shown_first_with_the_ways_round_it(dsn, console):
    handle = act(dsn, "UPDATE products SET name = upper(name)", "bot")
    early = console.action(handle).press("Undo")
    act(dsn, "UPDATE products SET price = 1 WHERE id = 8", "Grace")
    review = early.press("Undo now")
    assert (review.status, review.buttons) == (
        409,
        ["Undo and merge", "Undo and skip", "Undo with the later work"],
    )
    assert "public.products id = 8 The row was changed later" in review.text
    assert review.press("Undo and skip", on_conflict="force").status == 400
    assert rows(dsn, PRODUCTS) == [("COFFEE MUG", 9.5), ("TEAPOT", 1)]

    assert "What it leaves public.products id = 8" in review.text
    partial = review.press("Undo and skip")
    assert rows(dsn, PRODUCTS) == [("Coffee mug", 9.5), ("TEAPOT", 1)]
    assert "Updated 2 rows Partly undone" in console.get().text
    assert "still in effect. The others were taken back by alice" in partial.text
    assert "Partly undid 1 action" in partial.follow("See what that changed").text
    assert "Undone By alice" in partial.press("Undo the rest").press("Undo and merge").text
    assert rows(dsn, PRODUCTS) == [("Coffee mug", 9.5), ("Teapot", 1)]


def test_each_way_round_has_its_counts_and_cascade_takes_only_the_work_that_was_shown(dsn, console):
    run(dsn, "INSERT INTO products VALUES (9, 'Kettle', 39)")
    before = snapshot(dsn)
    handle = act(dsn, "UPDATE products SET name = upper(name)", "bot")
    priced = act(dsn, "UPDATE products SET price = 1 WHERE id = 8", "Grace")
    act(dsn, "UPDATE products SET name = 'Urn' WHERE id = 9", "Tony")
    review = console.action(handle).press("Undo")
    for expected in (
        "Merge where it can, and skip the rest updates 2 rows in public.products",
        "Skip what is in the way updates 1 row in public.products It leaves 2 as they are",
        "It also takes back 1 action by Tony, 1 action by Grace.",
        "Merge every row Not possible here",
    ):
        assert expected in review.text
    assert review.follow("See what Grace did").response.url.path.endswith(priced)

    act(dsn, "UPDATE products SET name = 'Pot' WHERE id = 9", "Tony")
    again = review.press("Undo with the later work")
    assert (again.status, "2 actions by Tony" in again.text) == (409, True)
    again.press("Undo with the later work")
    assert snapshot(dsn) == before


def test_a_row_with_one_overwritten_column_gets_the_others_back(dsn, console):
    handle = act(dsn, "UPDATE products SET name = 'Mug', price = 1 WHERE id = 7", "bot")
    act(dsn, "UPDATE products SET price = 2 WHERE id = 7", "Grace")
    assert "Partly undone" in console.action(handle).press("Undo").press("Undo column by column").text
    assert rows(dsn, PRODUCTS)[0] == ("Coffee mug", 2)


def test_an_action_shows_its_role_end_user_and_application(dsn, console, new_role):
    role = new_role("web")
    run(dsn, f"GRANT ALL ON products TO {role}")
    claims = """SET request.jwt.claims = '{"sub": "user-42"}'"""
    run(dsn, f"SET application_name = 'storefront'; {claims}; SET ROLE {role}; {RENAME}")
    timeline = console.get()
    assert f"role postgres as {role} for user-42" in timeline.text
    assert f"Role {role} End user user-42 Application storefront" in timeline.follow("Updated 1 row").text


def test_what_cannot_be_undone_says_why(dsn, console):
    handle = act(dsn, RENAME)
    page = console.action(handle)
    act(dsn, "UPDATE products SET name = 'Cup' WHERE id = 7")
    assert page.press("Undo").buttons == ["Undo with the later work"]
    run(dsn, """SELECT undodb.forget('products', '{"id": 7}')""")
    assert "erased" in page.press("Undo").text
    assert ("erased" in console.action(handle).text, console.action(handle).buttons) == (True, [])


def test_a_transaction_is_undone_whole(dsn, console):
    before = snapshot(dsn)
    handle = act(dsn, f"{RENAME}; SELECT undodb.begin_action(); DELETE FROM orders")
    transaction = value(dsn, "SELECT DISTINCT transaction FROM undodb.history")
    page = console.action(handle).follow(transaction[:8])
    assert "A transaction of 2 actions" in page.text
    page.press("Undo").press("Undo now")
    assert snapshot(dsn) == before


def test_undo_since_takes_what_was_reviewed(dsn, console):
    backdate(dsn, act(dsn, "DELETE FROM orders WHERE id = 11", "bot"), hours=3)
    taken = [act(dsn, "DELETE FROM orders WHERE id = 12", "bot"), act(dsn, RENAME, "bot")]
    act(dsn, "DELETE FROM orders WHERE id = 13", "Grace")
    form = console.get(actor="bot").follow("Undo everything bot did since…")
    tomorrow = f"{datetime.now(UTC) + timedelta(days=2):%F}"
    for typed, expected in [
        ({"since": ""}, "Give both"),
        ({"since": "soon"}, "is not a time"),
        ({"since": tomorrow}, "after the period's end"),
        ({"since": "1h", "actor": "nobody"}, "nobody did nothing"),
    ]:
        refused = form.press("Review the undo", **typed)
        assert (refused.status, expected in refused.text) == (400, True)

    review = form.press("Review the undo", since="1h")
    assert review.handles == taken[::-1]
    act(dsn, "DELETE FROM orders WHERE id = 14", "bot")
    assert "Undid 2 actions Reversible By alice" in review.press("Undo now").text
    assert (value(dsn, NAME), rows(dsn, "SELECT id FROM orders")) == ("Coffee mug", [(12,)])


def test_undo_since_takes_nothing_that_committed_after_the_review(dsn, console):
    act(dsn, RENAME, "bot")
    with connect(dsn) as slow, slow.transaction():
        slow.execute("SELECT undodb.begin_action('bot'); DELETE FROM orders WHERE id = 12")
        review = console.get("/undo-since").press("Review the undo", actor="bot", since="1h")
    before = snapshot(dsn)
    again = review.press("Undo now")
    assert (len(review.handles), again.status, len(again.handles)) == (1, 409, 2)
    assert "changed since your review" in again.text
    assert snapshot(dsn) == before
    assert "Undid 2 actions" in again.press("Undo now").text


def test_skip_restores_no_row_that_the_review_left_alone(dsn, console):
    handle = act(dsn, "UPDATE products SET name = 'x'", "bot")
    later = act(dsn, "UPDATE products SET name = 'y' WHERE id = 7")
    review = console.action(handle).press("Undo")
    undo(dsn, later)
    act(dsn, "UPDATE products SET name = 'y' WHERE id = (SELECT max(id) FROM products WHERE id <> 7)")
    before = snapshot(dsn)
    assert review.press("Undo and skip").status == 409
    assert snapshot(dsn) == before


def test_requests_are_answered_under_the_persons_name(dsn, console):
    first, second = hold(dsn, "DELETE FROM events WHERE id > %s", [0]), hold(dsn)
    inbox = console.get("/approvals")
    for expected in ("DELETE FROM events WHERE id > $1", '$1 = "0"', "which is not recorded", "2 deleted"):
        assert expected in inbox.text
    stale = Console(dsn, "bob").get("/approvals")

    assert inbox.press("Approve", answer="perhaps").status == 400
    assert "Approved Answered by alice (role postgres)" in inbox.press("Approve").text
    stale.press("Approve", reason="Too late to matter")
    denied = console.get("/approvals").press("Deny", reason="Keep them")
    assert "Nothing is waiting" in denied.follow("Back to Approvals").text
    assert rows(dsn, "SELECT id, status, decided_by, reason FROM undodb.requests ORDER BY created_at") == [
        (first, "approved", "alice (role postgres)", None),
        (second, "denied", "alice (role postgres)", "Keep them"),
    ]
    console.get(f"/approvals/{first}").press("Deny")
    late = stale.press("Approve")
    assert (late.status, "denied already" in late.text) == (403, True)


def test_only_the_persons_own_form_leads_to_a_rehearsal(dsn, console):
    handle = act(dsn, RENAME, "bot")
    by_handle = console.action(handle).press("Undo")
    by_period = console.get("/undo-since").press("Review the undo", actor="bot ", since="1h")
    for review in (by_handle, by_period):
        assert "This was rehearsed" in console.client.get(review.response.url).text
        assert "This was rehearsed" not in Console(dsn).client.get(review.response.url).text


def test_an_actor_whose_name_ends_in_a_space_is_found_and_paused(dsn, console):
    spaced, plain = act(dsn, RENAME, "bot "), act(dsn, "DELETE FROM orders", "bot")
    assert (console.get(actor="bot ").handles, console.get(actor=" bot").handles) == ([spaced], [plain])
    console.action(spaced).follow("Pause").press("Pause")
    assert value(dsn, "SELECT undodb.status() -> 'paused'") == ["bot "]
    assert "This is a login role" in console.get("/actor", actor="postgres").text


def test_a_busy_table_gets_a_page_and_no_undo(dsn, console):
    run(dsn, "SELECT undodb.set_policy('lock_wait', '10 ms')")
    page = console.action(act(dsn, RENAME))
    with connect(dsn) as other, other.transaction():
        other.execute("LOCK products")
        busy = page.press("Undo")
    assert (busy.status, "Try again" in busy.text, value(dsn, NAME)) == (503, True, "Mug")


def test_coverage(dsn, console):
    run(dsn, "SELECT undodb.pause('bot')")
    text = console.get("/coverage").text
    for expected in ("Protected tables 3 of 4", "public.events It is excluded", "Paused bot", "24 hours"):
        assert expected in text


def test_bytes_that_are_not_utf8_are_shown_as_escapes(server, agent):
    run(server.dsn(), "CREATE DATABASE any_bytes ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    setup = r"""CREATE TABLE t (k text PRIMARY KEY, v text);
                INSERT INTO t VALUES (E'k\xe9', E'caf\\\xe9'), ('utf8', E'th\xc3\xa9')"""
    dsn = prepare(server.dsn("any_bytes"), setup)
    console, before = Console(dsn, "zoë"), rows(dsn, "TABLE t ORDER BY k")
    handle = agent(dsn, "böt", client_encoding="UTF8").execute("UPDATE t SET v = 'x'").action.handle
    later = act(dsn, b"UPDATE t SET v = 'y' /* \xff */ WHERE k = 'k\xe9'")

    assert console.get(actor="böt").handles == [handle]
    assert console.get().handles == [later.decode(), handle]
    shown = console.action(handle)
    assert all(text in shown.text for text in (r"k\\xe9", r"caf\\xe9", "thé", "böt")), shown.text
    assert r"k\\xe9" in shown.press("Undo").text
    for each in (later.decode(), handle):
        assert console.action(each).press("Undo").press("Undo now").status == 200
    assert rows(dsn, "TABLE t ORDER BY k") == before
    assert [console.get(path).status for path in ("/", "/approvals", "/effects", "/tasks", "/coverage")] == [
        200
    ] * 5
