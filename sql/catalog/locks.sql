-- Ways to get a strong table lock without stalling the application. A request that waits in Postgres's queue holds
-- up every writer that comes after it, for as long as the oldest open transaction lasts.

CREATE OR REPLACE FUNCTION undodb._deadlock_timeout_ms() RETURNS int
LANGUAGE sql STABLE AS $$
  SELECT (extract(epoch FROM current_setting('deadlock_timeout')::interval) * 1000)::int
$$;

-- The locks that other transactions hold on tables of this database. A prepared transaction has no pid.
CREATE OR REPLACE FUNCTION undodb._others_locks() RETURNS SETOF pg_locks
LANGUAGE sql AS $$
  SELECT * FROM pg_locks
  WHERE locktype = 'relation' AND granted AND pid IS DISTINCT FROM pg_backend_pid()
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

-- Autovacuum yields only to a session that has waited out deadlock_timeout. This lock is the one that it holds
-- itself, so the wait holds up no reader or writer.
CREATE OR REPLACE FUNCTION undodb._displace_autovacuum(tables oid[]) RETURNS void
LANGUAGE plpgsql STRICT SET lock_timeout = 0 AS $$
DECLARE
  held record;
BEGIN
  FOR held IN
    SELECT relation, pid FROM undodb._others_locks() WHERE mode = 'ShareUpdateExclusiveLock' AND relation = ANY (tables)
  LOOP
    PERFORM pg_stat_clear_snapshot();
    CONTINUE WHEN NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = held.pid AND usesysid IS NULL);
    PERFORM set_config('lock_timeout', (2 * undodb._deadlock_timeout_ms())::text, true);
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', held.relation::regclass);
  END LOOP;
END $$;

-- The transactions that stand in the way of each table's mode, which is SHARE ROW EXCLUSIVE or stronger.
CREATE OR REPLACE FUNCTION undodb._lock_holders(tables oid[], modes text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    SELECT DISTINCT l.virtualtransaction FROM undodb._others_locks() l JOIN unnest(tables, modes) wanted (rel, mode) ON rel = l.relation
    WHERE CASE l.mode WHEN 'SIReadLock' THEN false
                      WHEN 'AccessShareLock' THEN wanted.mode = 'ACCESS EXCLUSIVE'
                      WHEN 'RowShareLock' THEN wanted.mode <> 'SHARE ROW EXCLUSIVE' ELSE true END);
END $$;

-- Waits, outside the queue, for the transactions that are in the way now. Returns whether they ended in time.
CREATE OR REPLACE FUNCTION undodb._outlast_holders(tables oid[], modes text[], patience interval) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  deadline timestamptz := clock_timestamp() + patience;
  holders text[] := undodb._lock_holders(tables, modes);
BEGIN
  WHILE holders <> '{}' AND clock_timestamp() < deadline LOOP
    PERFORM pg_sleep(0.01);
    holders := ARRAY(SELECT unnest(holders) INTERSECT SELECT unnest(undodb._lock_holders(tables, modes)));
  END LOOP;
  RETURN holders = '{}';
END $$;
