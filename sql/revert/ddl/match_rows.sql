-- Finds the row that each saved value of a column belongs to.

-- A ctid as one number: its block, then 16 bits for its place in the block.
CREATE OR REPLACE FUNCTION undodb._place_number(place tid) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
  SELECT ((pg_catalog.point_in(pg_catalog.tidout(place)))[0]::bigint << 16)
         + (pg_catalog.point_in(pg_catalog.tidout(place)))[1]::bigint
$$;

-- Called for each row as its table is rewritten. NULL for a row that is newer than the saved ones.
CREATE OR REPLACE FUNCTION undodb._saved_values(rel oid, row_place tid) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT v.fields FROM pg_temp.undodb_values v
          WHERE v.relid OPERATOR(pg_catalog.=) rel AND v.place OPERATOR(pg_catalog.=) row_place);
END $$;

-- SQL that lists some fields of an image that has been read as the row "r". A column that was not saved is NULL.
CREATE OR REPLACE FUNCTION undodb._fields_sql(places int[]) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT coalesce(string_agg(CASE place WHEN 0 THEN 'NULL' ELSE '(r).f' || place END, ', ' ORDER BY n), '')
  FROM unnest(places) WITH ORDINALITY p (place, n)
$$;

-- The keys that were given to rows after a schema change, by an insert or by an update that changed them. With a
-- column's name, the keys of the rows in which an update changed that. Writes that have been undone do not count.
CREATE OR REPLACE FUNCTION undodb._keys_written_since(plan undodb.plan, change undodb.schema_changes, rel oid, key_columns text[],
                                                      column_name text) RETURNS TABLE (op text, key text)
LANGUAGE sql STABLE AS $$
  WITH later AS (
    SELECT c.layout, c.op, c.before, c.after FROM undodb.actions a JOIN undodb.row_changes c ON c.action = a.id
    WHERE NOT a.is_undo AND a.undone_by IS NULL AND a.left_by IS NULL AND a.id <> ALL (plan.undone_actions) AND c.id > change.id
    UNION ALL
    SELECT r.layout, r.op, r.before, r.after FROM undodb.actions a JOIN undodb.remainders r ON r.action = a.id
    WHERE a.undone_by IS NULL AND r.id > change.id AND r.left_by = CASE WHEN a.id = ANY (plan.undone_actions) THEN plan.undo ELSE a.left_by END)
  SELECT c.op, undodb._rearrange(images.after, undodb._places(l, key_columns), '{}')
  FROM undodb._layouts_of(rel) l, undodb._places(l, CASE WHEN column_name IS NULL THEN key_columns ELSE ARRAY[column_name] END) places,
       later c, unnest(c.before, c.after) images (before, after)
  WHERE key_columns <> '{}' AND images.after IS NOT NULL AND c.layout = l.id AND CASE c.op
    WHEN 'update' THEN undodb._rearrange(images.after, places, '{}') <> undodb._rearrange(images.before, places, '{}')
    ELSE column_name IS NULL END
$$;

CREATE OR REPLACE FUNCTION undodb._any_type_differs(saved undodb.layouts, rel oid, names text[]) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (
    SELECT FROM jsonb_array_elements(saved.columns) was
    JOIN jsonb_array_elements(undodb._columns(rel)) now ON now -> 'name' = was -> 'name'
    WHERE was ->> 'name' = ANY (names) AND NOT undodb._types_agree(was ->> 'base', now ->> 'base'))
$$;

-- Pairs live and saved rows that agree in the "telling" columns, and stores the saved "columns" of each pair in
-- undodb_values. Returns whether rows were left over on both sides.
CREATE OR REPLACE FUNCTION undodb._pair_saved_rows(plan undodb.plan, change undodb.schema_changes, rel oid, saved undodb.layouts, columns text[],
                                                   telling text[], key_columns text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  table_name text := rel::regclass;
  -- Rows that are alike pair off in order. Under a key that still holds none are, which spares two sorts.
  copy text := CASE WHEN key_columns <> '{}' AND key_columns = undodb._key_columns(rel) THEN '1'
                    ELSE 'row_number() OVER (PARTITION BY known_by ORDER BY id)' END;
  has_strays boolean;
BEGIN
  -- Read as a row of text columns, an image is split far faster than PL/pgSQL could, and no user's code runs.
  EXECUTE format('CREATE TYPE pg_temp.undodb_fields AS (%s)', (
    SELECT string_agg(format('f%s text', n), ', ') FROM generate_series(1, jsonb_array_length(saved.columns)) n));
  EXECUTE format($query$
    WITH pairs AS MATERIALIZED (
      SELECT live.id, old.fields
      FROM (SELECT *, %1$s AS copy
            FROM (SELECT id, value COLLATE "C" AS known_by FROM undodb._as_owner($1, $2)
                  WHERE NOT EXISTS (SELECT FROM undodb._keys_written_since($6, $3, $1, $5, NULL) WHERE key COLLATE "C" = value)) keyed) live
      FULL JOIN (SELECT known_by, fields, %1$s AS copy
                 FROM (SELECT 0 AS id, %2$s AS known_by, ARRAY[%3$s]::text[] AS fields
                       FROM (SELECT unnest(images)::pg_temp.undodb_fields AS r FROM undodb._saved_batches($3, $4) OFFSET 0) images
                       OFFSET 0) keyed) old USING (known_by, copy)
    ), stored AS (
      INSERT INTO pg_temp.undodb_values SELECT $1, format('(%%s,%%s)', id >> 16, id & 65535)::tid, fields
      FROM pairs WHERE id IS NOT NULL AND fields IS NOT NULL ORDER BY id
    )
    SELECT bool_or(id IS NULL) AND bool_or(fields IS NULL) FROM pairs$query$,
    copy, undodb._printed_sql(format('ROW(%s)', undodb._fields_sql(undodb._places(saved, telling))), false),
    undodb._fields_sql(undodb._places(saved, columns)))
  INTO has_strays
  USING rel, format('SELECT undodb._place_number(t.ctid), %s FROM ONLY %s t', undodb._values_sql(rel, telling), table_name),
    change, table_name, key_columns, plan;
  DROP TYPE pg_temp.undodb_fields;
  RETURN has_strays;
END $$;

-- For a merge: sets the field with this number for the rows in which a retyped column has been given a value since.
CREATE OR REPLACE FUNCTION undodb._mark_later_values(plan undodb.plan, change undodb.schema_changes, rel oid, key_columns text[],
                                                     item jsonb, field int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  column_name text := item ->> 'own_name';
BEGIN
  IF key_columns = '{}' OR NOT undodb._is_recorded(rel) OR undodb._last_table_event(rel, 'gap') > change.id
     OR cardinality(array_positions(undodb._recomputed_since(rel, change.id), column_name)) > (item ->> 'conversion' = 'computed')::int
     OR EXISTS (SELECT FROM undodb.roles WHERE kind = 'exempt') THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('the history cannot tell which values of %I have changed since', column_name);
  END IF;
  UPDATE pg_temp.undodb_values SET fields[field] = 'later' WHERE relid = rel AND undodb._place_number(place) IN (
    SELECT id FROM undodb._as_owner(rel, format('SELECT undodb._place_number(t.ctid), %s FROM ONLY %s t',
                                                undodb._values_sql(rel, key_columns), rel::regclass))
    WHERE value COLLATE "C" IN (SELECT key FROM undodb._keys_written_since(plan, change, rel, key_columns, column_name)));
END $$;

-- Fills undodb_values for one table, or raises if it is not certain which row each saved value belongs to.
CREATE OR REPLACE FUNCTION undodb._match_saved_rows(plan undodb.plan, change undodb.schema_changes, rel oid, items jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  table_name text := rel::regclass;
  saved undodb.layouts := undodb._saved_layout(change, table_name);
  columns text[] := undodb._text_array(jsonb_path_query_array(items, '$.own_name'));
  spared text[] := ARRAY(SELECT c FROM unnest(undodb._stored_columns(rel)) c
                         WHERE c <> ALL (columns) AND undodb._places(saved, ARRAY[c]) <> '{0}');
  telling text[] := undodb._telling_columns(saved.key_columns, spared);
  resume text := undodb._lift_row_security(rel);
  key_columns text[] := CASE WHEN telling = saved.key_columns THEN telling ELSE '{}' END;
  has_strays boolean;
BEGIN
  IF saved.table_id <> undodb._table_id(rel) THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('%s is not the table that the values came from', table_name);
  END IF;
  IF undodb._any_type_differs(saved, rel, telling) OR undodb._recomputed_since(rel, change.id) && telling
     OR EXISTS (SELECT FROM undodb._keys_written_since(plan, change, rel, key_columns, NULL) WHERE op = 'update') THEN
    RAISE SQLSTATE 'UDX01'
      USING MESSAGE = format('keys of %s have changed, so its values cannot be matched with its rows', table_name);
  END IF;
  has_strays := undodb._pair_saved_rows(plan, change, rel, saved, columns, telling, key_columns);
  PERFORM undodb._mark_later_values(plan, change, rel, key_columns, item, cardinality(columns) + n::int)
  FROM jsonb_array_elements(items) WITH ORDINALITY e (item, n) WHERE item ? 'present' AND undodb._merges(plan);
  PERFORM undodb._own_ddl(resume);
  -- Rows that the history shows to be new are not paired, so a stray on each side may be one changed row.
  IF has_strays THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format(
      'rows of %s have changed, and there is no key to tell which values were theirs', table_name);
  END IF;
END $$;
