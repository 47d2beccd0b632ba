-- Copies rows into the history before a statement drops them.

-- Lets the owner see all rows. Returns the command that takes that back.
CREATE OR REPLACE FUNCTION undodb._lift_row_security(rel oid) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  IF (SELECT relrowsecurity AND relforcerowsecurity FROM pg_class WHERE oid = rel) THEN
    PERFORM undodb._own_ddl(format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', rel::regclass));
    RETURN format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', rel::regclass);
  END IF;
  RETURN '';
END $$;

-- An aggregate over all the table's own rows "t".
CREATE OR REPLACE FUNCTION undodb._ask_table(rel oid, expression text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  resume text := undodb._lift_row_security(rel);
  answer text := (SELECT value
                  FROM undodb._as_owner(rel, format('SELECT 0::pg_catalog.int8, (%s)::pg_catalog.text FROM ONLY %s t',
                                                    expression, rel::regclass)));
BEGIN
  PERFORM undodb._own_ddl(resume);
  RETURN answer;
END $$;

CREATE OR REPLACE FUNCTION undodb._values_sql(rel oid, columns text[]) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT undodb._printed_sql(format('ROW(%s)', string_agg(format('t.%I', name), ', ' ORDER BY n)),
                             bool_or(undodb._names_objects(atttypid)))
  FROM unnest(columns) WITH ORDINALITY c (name, n) LEFT JOIN pg_attribute ON attrelid = rel AND attname = name
$$;

-- The number of rows, and a sum of hashes of their values in these columns.
CREATE OR REPLACE FUNCTION undodb._digest_rows(rel oid, columns text[]) RETURNS text
LANGUAGE sql AS $$
  SELECT CASE WHEN pg_relation_size(rel) = 0 THEN '0/' ELSE undodb._ask_table(rel, format(
    'pg_catalog.concat(pg_catalog.count(*), ''/'', pg_catalog.sum(pg_catalog.hashtextextended(%s, 0)))',
    undodb._values_sql(rel, columns))) END
$$;

-- The columns by which a row is known again after others have changed: its key if that is spared, else all the rest.
CREATE OR REPLACE FUNCTION undodb._telling_columns(key_columns text[], spared text[]) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN key_columns <> '{}' AND key_columns <@ spared THEN key_columns ELSE spared END
$$;

CREATE OR REPLACE FUNCTION undodb._why_unsaveable(rel oid, total_bytes numeric) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE
    WHEN undodb._table_id(rel) IS NULL THEN 'it is not recorded'
    WHEN total_bytes > pg_size_bytes(undodb._policy('max_saved_size'))
      THEN format('the tables take %s, and max_saved_size is %s', pg_size_pretty(total_bytes),
                  undodb._policy('max_saved_size'))
    ELSE undodb._why_unreadable(rel) END
$$;

-- {layout, rows, obstacle}. A failure is an obstacle, except a wait for a lock, which the statement itself would have
-- met.
CREATE OR REPLACE FUNCTION undodb._save_table(rel oid, total_bytes numeric) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  obstacle text := undodb._why_unsaveable(rel, total_bytes);
  saved jsonb := jsonb_build_object(
    'name', rel::regclass::text, 'is_allowed', undodb._is_allowed_table(rel), 'key', undodb._key_columns(rel),
    'layout', CASE WHEN undodb._table_id(rel) IS NOT NULL THEN undodb._layout(rel, undodb._table_id(rel)) END);
  resume text;
  source refcursor;
BEGIN
  EXECUTE format('LOCK TABLE ONLY %s IN ACCESS EXCLUSIVE MODE', rel::regclass);
  IF pg_relation_size(rel) = 0 THEN
    RETURN saved;
  ELSIF obstacle IS NULL THEN
    resume := undodb._lift_row_security(rel);
    source := undodb._all_images(rel);
    PERFORM undodb._store_all(rel, (saved ->> 'layout')::bigint, 'saved', source, NULL);
    CLOSE source;
    PERFORM undodb._own_ddl(resume);
    RETURN saved;
  ELSIF NOT (undodb._latest_action()).via_gate THEN
    RETURN saved || jsonb_build_object('obstacle', obstacle);
  END IF;
  -- The person who is asked should know how many rows are at stake.
  saved := saved || jsonb_build_object('rows', undodb._ask_table(rel, 'pg_catalog.count(*)')::bigint);
  RETURN CASE WHEN saved -> 'rows' = '0' AND NOT undodb._keeps_one_snapshot() THEN saved
              ELSE saved || jsonb_build_object('obstacle', obstacle) END;
EXCEPTION
  WHEN lock_not_available OR deadlock_detected THEN
    RAISE;
  WHEN OTHERS THEN
    RETURN saved || jsonb_build_object('obstacle', format('reading it failed (SQLSTATE %s)', SQLSTATE));
END $$;

-- A dump that cleans up first drops the recorder's triggers just before their table.
CREATE OR REPLACE FUNCTION undodb._track_again(tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._attach(relid, mode, l.table_id)
  FROM unnest(tables) rel, undodb._misfits(rel, true) m,
       LATERAL (SELECT table_id FROM undodb.layouts WHERE origin = undodb._origin(rel) LIMIT 1) l
  WHERE m.relid = rel AND mode IN ('statement', 'row');
END $$;

-- oid -> what _save_table says of it.
CREATE OR REPLACE FUNCTION undodb._save_tables(tables oid[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  holding oid[] := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (tables) AND relkind = 'r' AND relpersistence <> 't'
                         ORDER BY oid);
  total_bytes numeric;
BEGIN
  IF undodb._is_restoring() THEN
    PERFORM undodb._track_again(holding);
  END IF;
  total_bytes := (SELECT sum(pg_table_size(rel)) FROM unnest(holding) rel WHERE undodb._table_id(rel) IS NOT NULL);
  RETURN (SELECT coalesce(jsonb_object_agg(rel, undodb._save_table(rel, total_bytes)), '{}') FROM unnest(holding) rel);
END $$;

CREATE OR REPLACE FUNCTION undodb._sequence_state(sequence_id oid) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  state jsonb;
BEGIN
  EXECUTE format('SELECT jsonb_build_array(last_value, is_called) FROM %s', sequence_id::regclass) INTO state;
  RETURN state;
EXCEPTION WHEN insufficient_privilege THEN
  RETURN NULL;
END $$;

-- Marks the changes of type that kept every value, and so need no saved rows: those that left the table's file
-- alone, and a plain widening of an integer.
CREATE OR REPLACE FUNCTION undodb._mark_kept_values(differences jsonb, files jsonb, may_compute boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(CASE WHEN undodb._types_agree(d -> 'before' ->> 'base', d -> 'after' ->> 'base') AND (
               (files -> rel::text)::bigint = pg_relation_filenode(rel)::bigint
               OR NOT may_compute
                  AND array_position(widths, d -> 'before' ->> 'cast')
                      < array_position(widths, d -> 'after' ->> 'cast'))
             THEN jsonb_set(d, '{before,keeps_values}', 'true') ELSE d END ORDER BY n), '[]')
    FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n),
         LATERAL (VALUES ((d -> 'after' ->> 'root_oid')::oid,
                          '{smallint,integer,bigint,numeric}'::text[])) known (rel, widths));
END $$;

-- The tables whose stored values the differences took away: whole ("drop"), or in some columns ("alter").
CREATE OR REPLACE FUNCTION undodb._losses(differences jsonb, files jsonb)
RETURNS TABLE (rel oid, op text, columns text[])
LANGUAGE sql STABLE AS $$
  SELECT (part ->> 'root_oid')::oid, CASE WHEN bool_or(fate = 'dropped') THEN 'drop' ELSE 'alter' END,
         array_agg(before ->> 'own_name')
  FROM undodb._each_difference(differences)
  WHERE files ? (part ->> 'root_oid') AND NOT is_renamed AND before IS NOT NULL AND CASE kind
    WHEN 'table' THEN after IS NULL
    WHEN 'column' THEN NOT before @> '{"is_generated": true}' AND fate IS NULL AND NOT before ? 'keeps_values'
    ELSE false END
  GROUP BY 1
$$;
