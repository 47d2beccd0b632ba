-- Copies rows into the history before a statement drops them, and keeps those that it did drop.

CREATE OR REPLACE FUNCTION undodb._why_past_saved_size(total_bytes numeric) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('the tables take %s, and max_saved_size is %s', pg_size_pretty(total_bytes), most)
  FROM undodb._policy('max_saved_size') most WHERE total_bytes > pg_size_bytes(most)
$$;

-- Takes the locks that the statement is about to take, in its order, so that saving adds no deadlock. A table that has
-- just gone, or that may not be locked, is left to the statement.
CREATE OR REPLACE FUNCTION undodb._lock_as_ddl(rels oid[], is_drop boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  rel oid;
BEGIN
  FOR rel IN
    SELECT locked FROM unnest(rels) WITH ORDINALITY r (id, n) JOIN pg_class c ON c.oid = id AND relkind <> 'm', LATERAL (
      SELECT inhparent, 1 FROM pg_inherits WHERE inhrelid = id AND is_drop AND relispartition
      UNION ALL
      SELECT id, 2) pair (locked, place)
    WHERE has_table_privilege(locked, 'UPDATE, DELETE, TRUNCATE') ORDER BY n, place
  LOOP
    EXECUTE format('LOCK TABLE ONLY %s IN ACCESS EXCLUSIVE MODE', rel::regclass);
  END LOOP;
EXCEPTION WHEN undefined_table OR invalid_schema_name OR syntax_error OR insufficient_privilege THEN
  NULL;
END $$;

-- {name, layout, key, stale, rows, obstacle}. A failure is an obstacle, except a wait for a lock, which the statement itself would
-- have met.
CREATE OR REPLACE FUNCTION undodb._save_table(rel oid, total_bytes numeric) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  table_id uuid := undodb._table_id(rel);
  obstacle text := CASE WHEN table_id IS NULL THEN 'it is not recorded'
                        ELSE coalesce(undodb._why_past_saved_size(total_bytes), undodb._why_unreadable(rel)) END;
  saved jsonb := jsonb_build_object(
    'name', rel::regclass::text, 'is_allowed', undodb._is_allowed_table(rel), 'key', undodb._key_columns(rel),
    'layout', CASE WHEN table_id IS NOT NULL THEN undodb._layout(rel, table_id) END);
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
    RETURN saved || jsonb_build_object('stale', undodb._stale_columns(rel));
  ELSIF (undodb._latest_action()).via_gate IS NOT TRUE THEN
    RETURN saved || jsonb_build_object('obstacle', obstacle);
  END IF;
  -- The person who is asked should know how many rows are at stake.
  saved := saved || jsonb_build_object('rows', undodb._ask_table(rel, 'pg_catalog.count(*)')::bigint);
  RETURN CASE WHEN saved -> 'rows' = '0' AND NOT undodb._keeps_one_snapshot() THEN saved
              ELSE saved || jsonb_build_object('obstacle', obstacle) END;
EXCEPTION
  WHEN lock_not_available OR deadlock_detected OR SQLSTATE 'UD005' THEN
    RAISE;
  WHEN OTHERS THEN
    RETURN saved || jsonb_build_object('obstacle', format('reading it failed (SQLSTATE %s)', SQLSTATE));
END $$;

-- Whether running the view's query may have effects, or reads more than may be saved.
CREATE OR REPLACE FUNCTION undodb._is_costly_to_fill(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  WITH RECURSIVE source (class, id) AS (
    SELECT 'pg_class'::regclass::oid, rel
    UNION
    SELECT refclassid, refobjid FROM source JOIN pg_rewrite r ON ev_class = id JOIN pg_depend ON classid = r.tableoid AND objid = r.oid)
  SELECT bool_or(relkind IN ('S', 'f') OR provolatile = 'v') IS TRUE OR undodb._why_past_saved_size(
           sum((SELECT sum(pg_relation_size(part)) FROM undodb._with_partitions(c.oid) part))) IS NOT NULL
  FROM source LEFT JOIN pg_class c ON c.tableoid = class AND c.oid = id LEFT JOIN pg_proc p ON p.tableoid = class AND p.oid = id
$$;

-- Nothing can write to a materialized view, so it comes back the same only if its query still gives its rows.
-- {digest} if so. The statement needs no lock on that query's tables, so this waits only briefly, and rolls back.
CREATE OR REPLACE FUNCTION undodb._check_materialized_view(rel oid) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  columns text[] := undodb._stored_columns(rel);
  digest text;
  is_fresh boolean := false;
BEGIN
  PERFORM set_config('lock_timeout', undodb._brief_wait(), true);
  IF NOT undodb._is_costly_to_fill(rel) THEN
    digest := undodb._digest_rows(rel, columns);
    is_fresh := digest = (SELECT value FROM undodb._as_owner(rel, format(
      'SELECT 0::pg_catalog.int8, pg_catalog.concat(pg_catalog.count(*), ''/'', pg_catalog.sum(pg_catalog.hashtextextended(%s, 0))) '
      'FROM (%s) t', undodb._values_sql(rel, columns), rtrim(pg_get_viewdef(rel), ';'))));
  END IF;
  RAISE SQLSTATE 'UDX02';
EXCEPTION WHEN OTHERS THEN
  RETURN CASE WHEN is_fresh THEN jsonb_build_object('digest', digest) ELSE '{}' END;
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

-- oid -> what _save_table or _check_materialized_view says of it.
CREATE OR REPLACE FUNCTION undodb._save_tables(rels oid[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  holding oid[] := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (rels) AND relkind = 'r' ORDER BY oid);
  total_bytes numeric;
BEGIN
  IF undodb._is_restoring() THEN
    PERFORM undodb._track_again(holding);
  END IF;
  total_bytes := (SELECT sum(pg_table_size(rel)) FROM unnest(holding) rel WHERE undodb._table_id(rel) IS NOT NULL);
  RETURN (SELECT coalesce(jsonb_object_agg(rel, undodb._save_table(rel, total_bytes)), '{}') FROM unnest(holding) rel)
      || (SELECT coalesce(jsonb_object_agg(oid, undodb._check_materialized_view(oid)), '{}') FROM pg_class
          WHERE oid = ANY (rels) AND relkind = 'm' AND relispopulated);
END $$;

-- oid -> the file of each table among the items that holds rows.
CREATE OR REPLACE FUNCTION undodb._files(items jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(item ->> 'object_oid', item -> 'file'), '{}')
          FROM jsonb_array_elements(items) item WHERE item -> 'holds_rows' = 'true');
END $$;

-- The tables whose stored values the differences took away: whole, or in some columns.
CREATE OR REPLACE FUNCTION undodb._losses(differences jsonb, files jsonb) RETURNS TABLE (rel oid, table_name text, loss undodb.loss)
LANGUAGE sql STABLE AS $$
  SELECT (item ->> 'object_oid')::oid, min(undodb._object_name(item)),
         CASE WHEN bool_or(fate = 'dropped') THEN 'drop' ELSE 'alter' END::undodb.loss
  FROM undodb._each_difference(differences)
  WHERE files ? (item ->> 'object_oid') AND NOT is_renamed AND before IS NOT NULL AND CASE kind
    WHEN 'table' THEN after IS NULL
    WHEN 'column' THEN NOT before @> '{"is_generated": true}' AND fate IS NULL AND (after IS NULL OR before ->> 'conversion' <> 'kept')
    ELSE false END
  GROUP BY 1
$$;

-- Keeps the saved rows of one table, and counts them. Returns why they cannot be brought back, or NULL.
CREATE OR REPLACE FUNCTION undodb._keep_saved(change undodb.schema_changes, saved jsonb, table_name text, what undodb.loss)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  obstacle text := CASE WHEN saved IS NULL THEN 'it was not copied beforehand' ELSE saved ->> 'obstacle' END;
  kept bigint;
BEGIN
  WITH marked AS (
    UPDATE undodb.saved_rows s SET loss = what, schema_change = change.id, key_columns = undodb._text_array(saved -> 'key')
    WHERE s.action = change.action AND s.id > change.id AND s.loss IS NULL AND s.layout = (saved ->> 'layout')::bigint
    RETURNING rows)
  SELECT sum(rows) INTO kept FROM marked;
  -- An empty batch shows that a tracked table was hit, and under which layout.
  IF kept IS NULL AND saved ->> 'layout' IS NOT NULL THEN
    INSERT INTO undodb.saved_rows (action, layout, schema_change, loss, rows, key_columns)
    VALUES (change.action, (saved ->> 'layout')::bigint, change.id, what, 0, undodb._text_array(saved -> 'key'));
  END IF;
  IF (undodb._latest_action()).counts_rows THEN
    PERFORM undodb._tally_table(table_name, CASE what WHEN 'drop' THEN 'delete' ELSE 'update' END,
                                coalesce(kept, (saved ->> 'rows')::bigint, 0));
  END IF;
  RETURN CASE WHEN obstacle IS NOT NULL AND NOT (saved @> '{"is_allowed": true}' AND saved ->> 'layout' IS NULL) IS TRUE
              THEN format('the rows of %s could not be saved: %s', table_name, obstacle) END;
END $$;
