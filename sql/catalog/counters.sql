-- Finds writes that no trigger saw, from this backend's own locks and statistics counters.
-- The counters can include earlier transactions, so only a difference between two readings means anything.

CREATE OR REPLACE FUNCTION undodb._write_locked_tables() RETURNS SETOF oid
LANGUAGE plpgsql ROWS 10 AS $$
BEGIN
  RETURN QUERY
  SELECT DISTINCT relation FROM pg_catalog.pg_locks
  WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'relation' AND mode NOT IN ('AccessShareLock', 'RowShareLock');
END $$;

-- [inserted, updated, deleted]
CREATE OR REPLACE FUNCTION undodb._write_counts(rel oid) RETURNS bigint[]
LANGUAGE sql AS $$
  SELECT ARRAY[pg_stat_get_xact_tuples_inserted(rel), pg_stat_get_xact_tuples_updated(rel),
               pg_stat_get_xact_tuples_deleted(rel)]
$$;

CREATE OR REPLACE FUNCTION undodb._read_counters(tables oid[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(rel, undodb._write_counts(rel)), '{}') FROM unnest(tables) rel);
END $$;

-- The tables whose counters have moved since a reading. Where the reading lacks a table, its counts are
-- only an upper bound.
CREATE OR REPLACE FUNCTION undodb._written_since(reading jsonb, tables oid[])
RETURNS TABLE (relid oid, counts bigint[], is_exact boolean)
LANGUAGE plpgsql ROWS 3 AS $$
BEGIN
  RETURN QUERY
  SELECT * FROM (
    SELECT rel, ARRAY[latest[1] - coalesce((earlier -> 0)::bigint, 0), latest[2] - coalesce((earlier -> 1)::bigint, 0),
                      latest[3] - coalesce((earlier -> 2)::bigint, 0)], earlier IS NOT NULL
    FROM (SELECT rel, undodb._write_counts(rel) AS latest, reading -> rel::text AS earlier FROM unnest(tables) rel) read
  ) moved (rel, difference, is_known)
  WHERE difference <> '{0,0,0}';
END $$;
