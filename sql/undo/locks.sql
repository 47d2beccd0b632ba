-- The undo's table locks.
--
-- Postgres looks for a deadlock once, after a session has waited deadlock_timeout, and aborts that session.
-- An undo waits for table locks only at its start, for a fraction of that time, and afterwards for a
-- millisecond at most. It does not start while a session is about to look. So it is the undo that gives up.

CREATE OR REPLACE FUNCTION undodb._lock(rel oid, lock_mode text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('LOCK TABLE %s IN %s MODE', undodb._table_source(rel), lock_mode);
EXCEPTION WHEN undefined_table OR invalid_schema_name OR syntax_error THEN
  RAISE lock_not_available;  -- a migration has just taken the name away, and the next attempt will see where to
END $$;

-- For a lock that turns out to be needed half-way. If it is busy, the next attempt takes it at its start.
CREATE OR REPLACE FUNCTION undodb._lock_late(rel oid, lock_mode text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._lock(rel, lock_mode);
EXCEPTION WHEN lock_not_available THEN
  RAISE lock_not_available USING HINT = lock_mode;
END $$;

-- Puts the attempt off if a waiting session will look for a deadlock within this time, or is doing so now.
CREATE OR REPLACE FUNCTION undodb._avoid_deadlock_checks(within interval) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  due_if_since timestamptz := clock_timestamp() - current_setting('deadlock_timeout')::interval;
BEGIN
  IF EXISTS (SELECT FROM pg_locks GROUP BY pid
             HAVING bool_or(waitstart BETWEEN due_if_since - within / 2 AND due_if_since + within)
                AND bool_or(database = (SELECT oid FROM pg_database WHERE datname = current_database()))) THEN
    RAISE lock_not_available;
  END IF;
END $$;

-- With a lock mode given, the tables that refer to these are locked too.
CREATE OR REPLACE FUNCTION undodb._lock_tables(tables oid[], at_least text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  modes constant text[] := '{ROW EXCLUSIVE,SHARE ROW EXCLUSIVE,EXCLUSIVE,ACCESS EXCLUSIVE}';
  budget_ms numeric := extract(epoch FROM current_setting('deadlock_timeout')::interval) * 1000 / 4;
  wanted record;
BEGIN
  PERFORM undodb._avoid_deadlock_checks(budget_ms * interval '1.2 ms');
  FOR wanted IN
    SELECT rel, modes[max(array_position(modes, mode))] AS mode, count(*) OVER () AS total
    FROM unnest(tables) home, LATERAL (
      SELECT home, coalesce(at_least, modes[1])
      UNION ALL
      SELECT home, lock_mode FROM undodb._user_code(home)
      UNION ALL
      SELECT conrelid, at_least FROM undodb._references_to(home) WHERE at_least IS NOT NULL AND undodb._can_act_as_owner(conrelid)
    ) needs (rel, mode)
    GROUP BY rel ORDER BY rel
  LOOP
    PERFORM set_config('lock_timeout', greatest(floor(budget_ms / wanted.total), 1)::text, true);
    PERFORM undodb._lock(wanted.rel, wanted.mode);
  END LOOP;
  -- Behind table locks no writer can hold a row, and what is left are brief waits such as for a file to grow.
  PERFORM set_config('lock_timeout', CASE WHEN at_least IS NULL THEN 1 ELSE greatest(floor(budget_ms / 10), 1) END::text, true);
END $$;
