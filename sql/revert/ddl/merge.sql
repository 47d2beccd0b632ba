-- Merging through a migration. A table or column that was dropped and made again has old values in one set of saved rows,
-- and later ones in the other. Whichever definition stays, the other's values are poured into it. A command to pour is an
-- item with the "source" of the rows: the action and id of a schema change.

CREATE OR REPLACE FUNCTION undodb._pouring(item jsonb, source undodb.schema_changes, extra jsonb DEFAULT '{}') RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT item || extra || jsonb_build_object('task', 'pour', 'table', undodb._object_name(item), 'source', ARRAY[source.action, source.id])
$$;

-- Whether the merge can keep the later work that is in these contents. "to_restore" has the names of what older changes
-- of the same undo dropped.
CREATE OR REPLACE FUNCTION undodb._can_keep(changed jsonb, to_restore jsonb) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT CASE
    WHEN changed ->> 'reason' <> changed ->> 'what' THEN false
    WHEN changed ? 'is_new' THEN to_restore ? ('table ' || (changed ->> 'table'))
    WHEN changed ? 'constant' THEN to_restore ? (changed -> 'items' ->> 0)
    ELSE changed -> 'added' = 'null'  -- only retyped columns, whose later values are converted
  END IS TRUE
$$;

-- What to pour, out of the undo's own schema change, once the older definitions are back.
CREATE OR REPLACE FUNCTION undodb._later_values(kept jsonb[], own undodb.schema_changes) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT coalesce(jsonb_agg(command), '[]') FROM (
    SELECT undodb._pouring(before, own, jsonb_build_object('unless', changed -> 'constant'))
    FROM unnest(kept) changed JOIN undodb._each_difference(own.differences) ON changed -> 'items' ? (before ->> 'name') AND after IS NULL
    WHERE kind = 'table' OR fate IS NULL
    UNION ALL
    SELECT undodb._pouring(before, own) FROM undodb._each_difference(own.differences)
    WHERE kind = 'sequence' AND after IS NULL AND cardinality(kept) > 0) commands (command)
$$;

-- Where a dropped table or column has a namesake now, that one stays. Gives the differences that are left to take back,
-- and the commands that pour the old values into it.
CREATE OR REPLACE FUNCTION undodb._beside_namesakes(change undodb.schema_changes, present jsonb, OUT differences jsonb, OUT pourings jsonb[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
  by_name jsonb := undodb._items_by_name(present);
  made jsonb := undodb._names_on_side(change.differences, 'after');
BEGIN
  WITH d AS MATERIALIZED (
    SELECT *, after IS NULL AND by_name ? (before ->> 'name') AND NOT made ? (before ->> 'name') AS is_taken
    FROM undodb._each_difference(change.differences)
  ), staying AS MATERIALIZED (
    SELECT *, item -> 'object_oid' IN (SELECT item -> 'object_oid' FROM d WHERE is_taken AND (
                kind IN ('table', 'column') AND NOT item @> '{"is_derived": true}' OR item @> '{"follows_table": true}')) AS stays
    FROM d)
  SELECT coalesce(jsonb_agg(undodb._difference(before, after, is_renamed) ORDER BY n)
                  FILTER (WHERE (stays AND (is_taken OR kind = 'column' AND fate = 'dropped')) IS NOT TRUE), '[]'),
         array_agg(undodb._pouring(before, change, '{"is_older": true}') ORDER BY n) FILTER (WHERE stays AND is_taken AND (
           kind = 'sequence' OR before @> '{"holds_rows": true}' OR kind = 'column' AND fate IS NULL AND before -> 'is_generated' = 'false'))
  INTO differences, pourings FROM staying;
END $$;

-- SQL for the value of a column from the field with this number, which must fit it exactly.
CREATE OR REPLACE FUNCTION undodb._poured_value_sql(rel oid, column_name text, n bigint) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  type_name text := (SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = rel AND attname = column_name);
BEGIN
  IF type_name IS NULL THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('%s has no column %I for its values', rel::regclass, column_name);
  END IF;
  RETURN format('undodb._checked_value(f[%s]::%s, f[%1$s])', n, type_name);
END $$;

-- The statement that takes a list of arrays of values in $1, and the saved columns that those must hold. An older value
-- is put only where the column has none of its own, and a later one only if it is not what the column started with.
CREATE OR REPLACE FUNCTION undodb._pouring_sql(command jsonb, rel oid, saved undodb.layouts, OUT statement text, OUT columns text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
  source constant text := '(SELECT pg_catalog.unnest($1)::pg_catalog.text[] AS f OFFSET 0) poured';
  column_name text := command ->> 'own_name';
BEGIN
  IF command ->> 'kind' = 'table' THEN
    columns := ARRAY(SELECT c ->> 'name' FROM jsonb_array_elements(saved.columns) c WHERE NOT c ? 'generated');
    SELECT format('INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s FROM %s', rel::regclass, string_agg(quote_ident(name), ', '),
                  string_agg(undodb._poured_value_sql(rel, name, n), ', '), source) INTO statement
    FROM unnest(columns) WITH ORDINALITY c (name, n);
    RETURN;
  ELSIF saved.key_columns = '{}' OR column_name = ANY (saved.key_columns) THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('%s has no key to tell which values are whose', rel::regclass);
  END IF;
  columns := column_name || saved.key_columns;
  SELECT format('UPDATE ONLY %s t SET %I = %s FROM %s WHERE %s AND %s', rel::regclass, column_name,
                undodb._poured_value_sql(rel, column_name, 1), source,
                string_agg(format('t.%I = %s', name, undodb._poured_value_sql(rel, name, n + 1)), ' AND '),
                CASE WHEN command ? 'is_older'
                     THEN format('(pg_catalog.num_nulls(t.%I) = 1 OR pg_catalog.concat(t.%1$I) = %L)', column_name, (
                       SELECT (textin(array_out(attmissingval))::text[])[1] FROM pg_attribute WHERE attrelid = rel AND attname = column_name))
                     ELSE format('f[1] IS DISTINCT FROM %L', command ->> 'unless') END) INTO statement
  FROM unnest(saved.key_columns) WITH ORDINALITY k (name, n);
END $$;

-- The recorder sees these writes, as the undo's own.
CREATE OR REPLACE FUNCTION undodb._pour(plan undodb.plan, command jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  source undodb.schema_changes := (SELECT c FROM undodb.schema_changes c
                                   WHERE (action, id) = ((command -> 'source' -> 0)::bigint, (command -> 'source' -> 1)::bigint));
  saved undodb.layouts := undodb._saved_layout(source, command ->> 'table');
  rel oid := to_regclass(command ->> 'table');
  pouring record;
  newer_keys text[];
  resume text[];
BEGIN
  IF command ->> 'kind' = 'sequence' THEN
    PERFORM undodb._advance_sequence(command);
    RETURN;
  ELSIF saved.id IS NULL THEN  -- a partitioned table, whose partitions are poured
    RETURN;
  ELSIF NOT undodb._is_recorded(rel) OR (command ->> 'kind' = 'column' AND saved.table_id <> undodb._table_id(rel)) THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('%s is not recorded, or is another table', command ->> 'table');
  END IF;
  pouring := undodb._pouring_sql(command, rel, saved);
  newer_keys := ARRAY(SELECT key FROM undodb._keys_written_since(plan, source, rel, saved.key_columns, NULL)
                      WHERE command ->> 'kind' = 'column' AND command ? 'is_older');
  SELECT array_agg(back_on) INTO resume FROM undodb._user_code(rel);
  PERFORM undodb._own_ddl(off) FROM undodb._user_code(rel);
  PERFORM undodb._as_owner(rel, pouring.statement, false, NULL, ARRAY(
    SELECT ARRAY(SELECT undodb._unquote(fields[place]) FROM unnest(undodb._places(saved, pouring.columns)) place)::text
    FROM unnest(images) image, undodb._fields(image) fields
    WHERE newer_keys = '{}' OR undodb._rearrange(image, undodb._places(saved, saved.key_columns), '{}') <> ALL (newer_keys)))
  FROM undodb._saved_batches(source, command ->> 'table') WHERE rows > 0;
  PERFORM undodb._own_ddl(resuming) FROM unnest(resume) resuming;
END $$;
