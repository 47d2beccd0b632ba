-- Locks tables before their triggers change, without harm to the application. undodb waits long only while it
-- holds no table, so it is never part of a deadlock.

-- How long to go on trying for a busy table.
CREATE OR REPLACE FUNCTION undodb._lock_patience() RETURNS interval
LANGUAGE sql STABLE AS $$
  SELECT coalesce(nullif(current_setting('lock_timeout'), '0'), undodb._policy('lock_wait'))::interval
$$;

CREATE OR REPLACE FUNCTION undodb._try_lock(rel oid, mode text, wait_ms int) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = 0 AS $$
BEGIN
  PERFORM set_config('lock_timeout', wait_ms::text, true);
  EXECUTE format('LOCK TABLE ONLY %s IN %s MODE', rel::regclass, mode);
  RETURN true;
EXCEPTION WHEN lock_not_available OR deadlock_detected OR undefined_table OR invalid_schema_name OR syntax_error THEN
  RETURN false;  -- the last three: a migration has just taken the name away
END $$;

-- For the first table. It queues for more than a moment only after seeing that the table's transactions are short.
CREATE OR REPLACE FUNCTION undodb._try_lock_patiently(rel oid, mode text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._try_lock(rel, mode, 30) THEN
    RETURN true;
  END IF;
  IF EXISTS (SELECT FROM undodb._others_locks() l WHERE l.relation = rel AND l.mode = 'AccessExclusiveLock') THEN
    -- Everyone else has to wait already, so queueing costs them nothing.
    RETURN undodb._try_lock(rel, mode, greatest(extract(epoch FROM least('5 s', undodb._lock_patience())) * 1000, 1)::int);
  END IF;
  PERFORM undodb._displace_autovacuum(ARRAY[rel]);
  IF undodb._outlast_holders(ARRAY[rel], ARRAY[mode], least('600 ms', undodb._lock_patience())) THEN
    RETURN undodb._try_lock(rel, mode, 600);
  END IF;
  RETURN false;
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
  RETURN false;
END $$;

CREATE OR REPLACE FUNCTION undodb._can_change_triggers(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_class WHERE oid = rel) AND undodb._why_untrackable(rel) IS NULL
$$;

CREATE OR REPLACE FUNCTION undodb._fail_as_busy(rel oid, outcome text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('55P03', format('%s is in use by another transaction, so its triggers cannot be changed. %s '
                                      'Try again when that has ended, or raise lock_timeout.', rel::regclass, outcome))
$$;

-- Locks them all or none. On a busy table it lets go of the others, and starts again with that one.
CREATE OR REPLACE FUNCTION undodb._lock_for_triggers(tables oid[], mode text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  deadline timestamptz := clock_timestamp() + undodb._lock_patience();
  rel oid;
BEGIN
  LOOP
    tables := ARRAY(SELECT wanted FROM unnest(tables) wanted WHERE undodb._can_change_triggers(wanted));
    BEGIN
      FOREACH rel IN ARRAY tables LOOP
        IF NOT (CASE WHEN rel = tables[1] THEN undodb._try_lock_patiently(rel, mode) ELSE undodb._try_lock(rel, mode, 30) END) THEN
          RAISE lock_not_available;
        END IF;
      END LOOP;
      RETURN;
    EXCEPTION WHEN lock_not_available THEN
      tables := rel || array_remove(tables, rel);
    END;
    IF clock_timestamp() >= deadline THEN
      PERFORM undodb._fail_as_busy(rel, 'Nothing was changed.');
    END IF;
    PERFORM pg_sleep(0.02 + random() * 0.08);
  END LOOP;
END $$;
