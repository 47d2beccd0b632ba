-- How large the history is.

-- The tables that grow with it.
CREATE OR REPLACE FUNCTION undodb._history_tables() RETURNS SETOF regclass
LANGUAGE sql STABLE AS $$
  SELECT oid::regclass FROM pg_class
  WHERE relnamespace = 'undodb'::regnamespace AND relkind = 'r'
    AND relname IN ('actions', 'changes', 'schema_changes', 'saved_rows', 'remainders', 'large_values', 'large_value_reuses')
$$;

-- What it takes on disk. A purge does not lower this: vacuum frees the space for new history.
CREATE OR REPLACE FUNCTION undodb._history_file_bytes() RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT sum(pg_total_relation_size(rel))::bigint FROM undodb._history_tables() rel
$$;

-- SQL for the bytes that the row "r" takes, with its header and index entries. It fetches no toasted value.
CREATE OR REPLACE FUNCTION undodb._row_bytes_sql(rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('%s::bigint + %s', 32 + 48 * (SELECT count(*) FROM pg_index WHERE indrelid = rel),
                string_agg(format('coalesce(pg_column_size(r.%I), 0)', attname), ' + '))
  FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped
$$;

-- What its rows take, which is what max_history_size limits. Tables of over 2,000 pages are sampled.
CREATE OR REPLACE FUNCTION undodb._history_bytes() RETURNS bigint
LANGUAGE plpgsql STABLE SET jit = off AS $$
DECLARE
  rel regclass;
  share float8;
  sampled bigint;
  total bigint := 0;
BEGIN
  FOR rel IN SELECT * FROM undodb._history_tables() LOOP
    share := 2000.0 / greatest(pg_relation_size(rel) / current_setting('block_size')::int, 2000);
    EXECUTE format('SELECT coalesce(sum(%s), 0) FROM %s r TABLESAMPLE SYSTEM ($1) REPEATABLE (0)', undodb._row_bytes_sql(rel), rel)
    INTO sampled USING 100 * share;
    total := total + sampled / share;
  END LOOP;
  RETURN total;
END $$;

-- NULL if there is no limit.
CREATE OR REPLACE FUNCTION undodb._max_history_bytes() RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT pg_size_bytes(nullif(undodb._policy('max_history_size'), 'off'))
$$;

CREATE OR REPLACE FUNCTION undodb._history_is_near_limit() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN undodb._history_file_bytes() > near THEN undodb._history_bytes() > near ELSE false END
  FROM (SELECT 0.8 * undodb._max_history_bytes()) warning (near)
$$;

-- How much a purge should free. Once past the limit it aims well under, so that it is not needed again at once.
CREATE OR REPLACE FUNCTION undodb._history_excess() RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
  most bigint := undodb._max_history_bytes();
  bytes bigint := CASE WHEN undodb._history_file_bytes() > most THEN undodb._history_bytes() END;
BEGIN
  RETURN CASE WHEN bytes > most THEN bytes - 0.75 * most ELSE 0 END;
END $$;

-- About what purging the action frees. A large value counts for the action that stored it, unless others still use it.
CREATE OR REPLACE FUNCTION undodb._action_bytes(a undodb.actions) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN pg_column_size(a) + 150 + (SELECT coalesce(sum(bytes + 120), 0) FROM (
    SELECT coalesce(pg_column_size(before), 0) + coalesce(pg_column_size(after), 0) FROM undodb.changes WHERE action = a.id
    UNION ALL
    SELECT pg_column_size(images) FROM undodb.saved_rows WHERE action = a.id
    UNION ALL
    SELECT pg_column_size(differences) FROM undodb.schema_changes WHERE action = a.id
    UNION ALL
    SELECT pg_column_size(value) FROM undodb.large_values v
    WHERE v.id IN (SELECT unnest(c.large_values) FROM undodb.changes c WHERE c.action = a.id) AND v.action = a.id
      AND NOT EXISTS (SELECT FROM undodb.large_value_reuses r WHERE r.value = v.id)) stored (bytes));
END $$;
