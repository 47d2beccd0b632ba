"""The gate, as a role of the application's, on a cluster."""

import psycopg
import pytest

import undodb
from tests.cluster.support import history, kept
from tests.support.harness import as_role, run, snapshot, undo, value


@pytest.fixture
def bot(shop):
    with undodb.connect(as_role(shop, "app"), actor="bot", autocommit=True) as conn:
        yield conn


@pytest.mark.parametrize(
    ("statement", "changed"),
    [
        ("UPDATE customer SET name = 'x' WHERE id = 1", 1),
        ("UPDATE orders SET total = 0 WHERE id = 1", 20),
        ("DELETE FROM country WHERE code = 'de'", 41),
        ("INSERT INTO orders SELECT id, 9, 0 FROM customer", 20),
        ("TRUNCATE orders", 60),
        ("UPDATE note SET body = '' WHERE id = 1", 1),
    ],
)
def test_a_write_has_one_handle(cluster, shop, bot, statement, changed):
    before = snapshot(shop)
    assert bot.preview(statement).rows == changed
    assert (snapshot(shop), sum(kept(cluster, shop))) == (before, 0)
    action = bot.execute(statement).action
    assert (action.tier, action.rows) == ("reversible", changed)
    assert history(shop, "handle, actor, rows") == [(action.handle, "bot", changed)]
    assert value(shop, "SELECT count(*) FROM undodb.diff(%s)", [action.handle]) == changed
    assert bot.undo(action.handle).rows == changed
    assert snapshot(shop) == before


def test_a_write_that_changes_nothing_has_none(shop, bot):
    assert bot.execute("DELETE FROM orders WHERE customer = 99").action is None
    assert history(shop) == []


def test_each_call_of_a_transaction_is_an_action(shop, bot):
    with bot.transaction():
        first = bot.execute("UPDATE orders SET total = 0 WHERE id = 1").action
        bot.execute("DELETE FROM orders WHERE id = 7")
        second = bot.execute("UPDATE customer SET name = '' WHERE id < 4").action
    assert history(shop, "handle, rows") == [(first.handle, 20), (second.handle, 3)]
    assert undo(shop, first.handle)["rows"] == 20
    assert undo(shop, second.transaction)["rows"] == 3


@pytest.mark.parametrize("dry_run", ["two_pass", "single_pass"])
def test_max_rows_counts_every_shard(shop, bot, dry_run):
    run(shop, "SELECT undodb.set_policy('max_rows', '59'), undodb.set_policy('dry_run', %s)", [dry_run])
    run(shop, "SELECT undodb.mask('customer', 'card')")
    assert bot.execute("UPDATE orders SET total = 0 WHERE id < 3").action.rows == 40
    with pytest.raises(undodb.ApprovalRequired) as held:
        bot.execute("DELETE FROM customer WHERE id > 0")
    request = held.value.request
    assert request.preview.rows == 80
    assert {row.before["card"] for row in request.preview.sample if "card" in row.before} == {"***"}
    assert value(shop, "SELECT count(*) FROM orders") == 60
    run(shop, "SELECT undodb.approve(%s)", [request.id])
    assert undo(shop, bot.run_approved(request.id).action.handle)["rows"] == 80


@pytest.mark.parametrize(
    ("setup", "statement", "reason"),
    [
        ("SELECT undodb.set_policy('max_saved_size', '1 kB')", "TRUNCATE orders", "max_saved_size"),
        ("SELECT", "SELECT run_command_on_shards('orders', 'DELETE FROM %s')", "run_on_worker"),
        ("SELECT", "SELECT undistribute_table('orders')", "undistribute_table"),
        ("SELECT undodb.untrack('orders')", "DELETE FROM orders WHERE id = 1", "cannot record"),
        ("SELECT undodb.untrack('orders')", "DELETE FROM customer WHERE id = 1", "orders"),
        (
            "ALTER TABLE orders OWNER TO app",
            "ALTER TABLE orders DROP total",
            "cannot take back a schema change",
        ),
        ("ALTER TABLE orders OWNER TO app", "DROP TABLE orders", "cannot take back a schema change"),
        (
            """CREATE FUNCTION wipe() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
               AS 'BEGIN DELETE FROM public.orders; END'""",
            "SELECT wipe()",
            "cannot be counted",
        ),
    ],
)
def test_what_cannot_be_undone_or_counted_is_held(shop, bot, setup, statement, reason):
    run(shop, setup)
    before = snapshot(shop)
    with pytest.raises(undodb.ApprovalRequired, match=reason):
        bot.execute(statement)
    assert snapshot(shop) == before


def test_a_task_is_rolled_back_across_shards(shop, bot):
    before = snapshot(shop)
    with pytest.raises(ZeroDivisionError), bot.task("tidy up"):  # noqa: PT012
        bot.execute("DELETE FROM customer WHERE id = 1")
        bot.execute("UPDATE orders SET total = 0 WHERE id = 1")
        raise ZeroDivisionError
    assert snapshot(shop) == before


def test_a_writer_cannot_read_the_images_that_it_offers(shop):
    read = "SELECT count(*) FROM read_intermediate_result(%s, 'binary') offer (change text)"
    for role, seen in (("postgres", 1), ("app", 0)):
        with psycopg.connect(as_role(shop, role)) as conn:
            conn.execute("UPDATE country SET name = ''")
            [(offer,)] = conn.execute("SELECT undodb._offer_changes()")
            assert conn.execute(read, [offer["file"]]).fetchone() == (seen,)
