"""An undo never overwrites later work. With `merge` it takes back only the agent's own columns."""

import os

import psycopg

import undodb

dsn = os.environ["UNDODB_DSN"]

with (
    undodb.connect(dsn, actor="support-bot", autocommit=True) as agent,
    psycopg.connect(dsn, autocommit=True) as person,
):
    handle = agent.execute("UPDATE products SET name = 'Mug' WHERE id = 7").action.handle
    person.execute("UPDATE products SET price = price + 1 WHERE id = 7")

    try:
        agent.undo(handle)
    except undodb.Conflict as error:
        for conflict in error.conflicts:
            print(f"{conflict.table_name} {conflict.key}: {conflict.reason}")

    agent.undo(handle, on_conflict="merge")
    name, price = person.execute("SELECT name, price FROM products WHERE id = 7").fetchone()
    print(f"After the merge: {name} at {price}.")
