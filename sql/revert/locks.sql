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

-- The strongest mode that each table needs. With a least mode given, the tables that refer to these need it too.
CREATE OR REPLACE FUNCTION undodb._needed_locks(tables oid[], at_least text, silencing jsonb, OUT rels oid[], OUT lock_modes text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
  modes constant text[] := '{ROW EXCLUSIVE,SHARE ROW EXCLUSIVE,EXCLUSIVE,ACCESS EXCLUSIVE}';
BEGIN
  SELECT coalesce(array_agg(rel ORDER BY rel), '{}'), array_agg(mode ORDER BY rel) INTO rels, lock_modes
  FROM (SELECT rel, modes[max(array_position(modes, mode))] AS mode
        FROM unnest(tables) root, LATERAL (
          SELECT root, coalesce(at_least, modes[1])
          UNION ALL
          SELECT root, lock_mode FROM undodb._user_code(root, coalesce((silencing -> root::text)::int, undodb._trigger_event('any')))
          UNION ALL
          SELECT conrelid, at_least FROM undodb._references_to(root) WHERE at_least IS NOT NULL AND undodb._can_act_as_owner(conrelid)
        ) needs (rel, mode) GROUP BY rel) strongest;
END $$;

-- Puts the attempt off while a transaction that is open now holds one of the tables against its mode.
CREATE OR REPLACE FUNCTION undodb._await_open_transactions(roots oid[], modes text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  tables oid[];
BEGIN
  SELECT array_agg(part), array_agg(mode) INTO tables, modes
  FROM unnest(roots, modes) wanted (root, mode), undodb._with_partitions(root) part WHERE mode <> 'ROW EXCLUSIVE';
  IF tables IS NOT NULL THEN
    PERFORM undodb._displace_autovacuum(tables);
    IF NOT undodb._outlast_holders(tables, modes, undodb._deadlock_timeout_ms() * interval '0.25 ms') THEN
      RAISE lock_not_available;
    END IF;
  END IF;
END $$;

-- Writers wait behind a request for a strong lock, so it is made only when it is likely to be granted, and briefly.
CREATE OR REPLACE FUNCTION undodb._lock_tables(tables oid[], at_least text, silencing jsonb DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  needed record := undodb._needed_locks(tables, at_least, silencing);
  budget_ms int := least(undodb._deadlock_timeout_ms() / 4, 50);
  deadline timestamptz;
BEGIN
  PERFORM undodb._await_open_transactions(needed.rels, needed.lock_modes);
  PERFORM undodb._avoid_deadlock_checks(budget_ms * interval '1.2 ms');
  deadline := clock_timestamp() + budget_ms * interval '1 ms';
  FOR n IN 1 .. cardinality(needed.rels) LOOP
    PERFORM set_config('lock_timeout', greatest(extract(epoch FROM deadline - clock_timestamp()) * 1000, 1)::int::text, true);
    PERFORM undodb._lock(needed.rels[n], needed.lock_modes[n]);
  END LOOP;
  -- Behind table locks no writer can hold a row, and what is left are brief waits such as for a file to grow.
  PERFORM set_config('lock_timeout', CASE WHEN at_least IS NULL THEN 1 ELSE greatest(budget_ms / 2, 1) END::text, true);
END $$;

CREATE OR REPLACE FUNCTION undodb._progress(message text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF current_setting('undodb.progress', true) = 'on' THEN
    RAISE INFO '%', message;
  END IF;
END $$;
