"""The database that the clients work on."""

from typing import Any

import psycopg

Connection = psycopg.Connection[Any]

ACCOUNTS = 200
OPENING_BALANCE = 1_000_000

# Nothing makes a reference unique, so a transfer that ran twice would show. With `last_transfer` an account
# never holds the same values by chance, so only the right order of undos is free of conflicts.
SCHEMA = f"""
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL CHECK (balance >= 0), last_transfer text);
INSERT INTO accounts SELECT n, {OPENING_BALANCE} FROM generate_series(1, {ACCOUNTS}) n;

CREATE TABLE transfers (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  reference text NOT NULL,
  source int NOT NULL REFERENCES accounts,
  target int NOT NULL REFERENCES accounts,
  amount int NOT NULL,
  client text NOT NULL DEFAULT current_setting('application_name'),
  backend int NOT NULL DEFAULT pg_backend_pid()
);

CREATE FUNCTION transfer(ref text, payer int, payee int, cents int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  UPDATE accounts SET balance = balance + CASE id WHEN payer THEN -cents ELSE cents END, last_transfer = ref
  WHERE id IN (payer, payee);
  INSERT INTO transfers (reference, source, target, amount) VALUES (ref, payer, payee, cents);
END $$;

-- It is not recorded, so no undo reaches it: it counts a task's commits, whoever rolls the task back.
CREATE TABLE steps (reference text NOT NULL);
"""
UNRECORDED = ("steps",)
ALLOWANCE = "SELECT undodb.allow('table', 'steps')"

ROLES = """
CREATE ROLE application LOGIN;
GRANT SELECT, INSERT, UPDATE ON accounts, transfers TO application;
CREATE ROLE agent LOGIN;
SELECT undodb.add_agent('agent', true);
GRANT INSERT ON steps TO agent;
"""

IN_ONE_STATEMENT = "SELECT transfer(%(reference)s, %(source)s, %(target)s, %(amount)s)"
AS_A_STEP = f"WITH counted AS (INSERT INTO steps VALUES (%(reference)s)) {IN_ONE_STATEMENT}"

# The wrapper sends the first the short way, and gives the second, which names no single key, a dry run.
IN_THREE_STATEMENTS = (
    "UPDATE accounts SET balance = balance - %(amount)s, last_transfer = %(reference)s WHERE id = %(source)s",
    "UPDATE accounts SET balance = balance + %(amount)s, last_transfer = %(reference)s "
    "WHERE id BETWEEN %(target)s AND %(target)s",
    "INSERT INTO transfers (reference, source, target, amount) "
    "VALUES (%(reference)s, %(source)s, %(target)s, %(amount)s)",
)


def snapshot(conn: Connection) -> set[str]:
    """Every row, in its text form."""
    query = (
        "SELECT 'accounts ' || a::text FROM accounts a UNION SELECT 'transfers ' || t::text FROM transfers t"
    )
    return {row for (row,) in conn.execute(query)}
