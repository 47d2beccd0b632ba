-- Puts the saved values of dropped and retyped columns back into a table that is still there.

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

-- The keys that were given to rows after a step: by an insert, or by an update that changed them.
CREATE OR REPLACE FUNCTION undodb._keys_given_since(step undodb.schema_changes, rel oid, key_columns text[])
RETURNS TABLE (op text, key text)
LANGUAGE sql STABLE AS $$
  SELECT c.op, given
  FROM undodb._layouts_of(rel) l, undodb._places(l, key_columns) places, undodb.actions a, undodb.row_changes c,
       unnest(c.before, c.after) images (before, after), undodb._rearrange(images.after, places, '{}') given
  WHERE key_columns <> '{}' AND images.after IS NOT NULL AND NOT a.is_undo AND a.undone_by IS NULL AND c.action = a.id
    AND c.id > step.id AND c.layout = l.id
    AND (c.op = 'insert' OR c.op = 'update' AND given <> undodb._rearrange(images.before, places, '{}'))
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
CREATE OR REPLACE FUNCTION undodb._pair_saved_rows(step undodb.schema_changes, rel oid, saved undodb.layouts, columns text[],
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
                  WHERE NOT EXISTS (SELECT FROM undodb._keys_given_since($3, $1, $5) WHERE key COLLATE "C" = value)) keyed) live
      FULL JOIN (SELECT known_by, fields, %1$s AS copy
                 FROM (SELECT 0 AS id, %2$s AS known_by, ARRAY[%3$s]::text[] AS fields
                       FROM (SELECT unnest(images)::pg_temp.undodb_fields AS r FROM undodb._saved_changes($3, $4) OFFSET 0) images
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
    step, table_name, key_columns;
  DROP TYPE pg_temp.undodb_fields;
  RETURN has_strays;
END $$;

-- Fills undodb_values for one table, or raises if it is not certain which row each saved value belongs to.
CREATE OR REPLACE FUNCTION undodb._match_saved_rows(step undodb.schema_changes, rel oid, columns text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  table_name text := rel::regclass;
  saved undodb.layouts := undodb._saved_layout(step, table_name);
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
  IF undodb._any_type_differs(saved, rel, telling) OR undodb._recomputed_since(rel, step.id) && telling
     OR EXISTS (SELECT FROM undodb._keys_given_since(step, rel, key_columns) WHERE op = 'update') THEN
    RAISE SQLSTATE 'UDX01'
      USING MESSAGE = format('keys of %s have changed, so its values cannot be matched with its rows', table_name);
  END IF;
  has_strays := undodb._pair_saved_rows(step, rel, saved, columns, telling, key_columns);
  PERFORM undodb._own_ddl(resume);
  -- Rows that the history shows to be new are not paired, so a stray on each side may be one changed row.
  IF has_strays THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format(
      'rows of %s have changed, and there is no key to tell which values were theirs', table_name);
  END IF;
END $$;

-- A newer row gets the column's default. On a table with children, Postgres fails on an IS NULL in USING.
CREATE OR REPLACE FUNCTION undodb._restored_value_sql(part jsonb, n bigint) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN part ? 'default' THEN format(
    'CASE WHEN pg_catalog.num_nulls(undodb._saved_values(tableoid, ctid)) = 1 THEN (%s)::%s ELSE %s END',
    part ->> 'default', part ->> 'cast', saved) ELSE saved END
  FROM format('(undodb._saved_values(tableoid, ctid))[%s]::%s', n, part ->> 'cast') saved
$$;

-- Raises unless each value in undodb_values, cast to its column's type, prints as it was saved.
CREATE OR REPLACE FUNCTION undodb._require_exact_casts(rel oid, parts jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  owner name := (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = rel);
  counting text := (
    SELECT 'SELECT pg_catalog.count(*), NULL::pg_catalog.text FROM pg_temp.undodb_values WHERE ' || string_agg(
      -- The second, slower comparison is for a name such as a regclass, which prints by the search path.
      format('CASE WHEN pg_catalog.concat(%1$s::%2$s) COLLATE "C" <> %1$s THEN %3$s <> %4$s END', field, p ->> 'cast',
             undodb._printed_sql(format('ROW(%s::%s)', field, p ->> 'cast'), true),
             undodb._printed_sql(format('ROW(%s)', field), false)), ' OR ')
    FROM jsonb_array_elements(parts) WITH ORDINALITY e (p, n), format('fields[%s]', n) field);
BEGIN
  IF (SELECT id FROM undodb._as_role(owner, counting, true, undodb._search_path(rel))) > 0 THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = 'a value would not come back exactly as it was';
  END IF;
END $$;

-- Brings back the dropped and retyped columns of a table and its children. Rewriting the table fires no trigger.
-- "parts" are the columns as they were, with "is_gone" on the dropped ones.
CREATE OR REPLACE FUNCTION undodb._restore_columns(step undodb.schema_changes, table_name text, parts jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  rel oid := table_name::regclass;
  family oid[] := ARRAY(SELECT id
                        FROM undodb._each_root(undodb._scope(jsonb_build_array(undodb._root('pg_class', rel)), 1))
                        JOIN pg_class c ON c.oid = id WHERE relkind = 'r');
  columns text[] := ARRAY(SELECT p ->> 'own_name' FROM jsonb_array_elements(parts) p);
BEGIN
  CREATE TEMPORARY TABLE undodb_values (relid oid, place tid, fields text[]);
  PERFORM undodb._match_saved_rows(step, member, columns) FROM unnest(family) member
  WHERE (undodb._saved_layout(step, member::regclass::text)).id IS NOT NULL;
  CREATE INDEX ON pg_temp.undodb_values (place, relid);
  ANALYZE pg_temp.undodb_values (relid, place);
  EXECUTE format('GRANT SELECT ON pg_temp.undodb_values TO %s',
                 (SELECT relowner::regrole FROM pg_class WHERE oid = rel));
  PERFORM undodb._require_exact_casts(rel, parts);

  -- Added as text, a column needs no value until the rewrite gives it one.
  PERFORM undodb._as_owner(rel, concat_ws('; ',
    'ALTER TABLE ' || table_name || string_agg(format(' ADD %I pg_catalog.text', p ->> 'own_name'), ',' ORDER BY n)
                                          FILTER (WHERE p ? 'is_gone'),
    'ALTER TABLE ' || table_name || string_agg(format(' ALTER %I TYPE %s USING %s', p ->> 'own_name', p ->> 'type',
                                                      undodb._restored_value_sql(p, n)), ',' ORDER BY n)), false)
  FROM jsonb_array_elements(parts) WITH ORDINALITY e (p, n);
  DROP TABLE pg_temp.undodb_values;
  PERFORM undodb._forget_recomputing(rel, columns, step.id);
  PERFORM undodb._renumber_layouts(saved, member)
  FROM unnest(family) member, undodb._saved_layout(step, member::regclass::text) saved;
END $$;

-- The value, provided that it prints as it was saved.
CREATE OR REPLACE FUNCTION undodb._checked_value(value anyelement, saved text) RETURNS anyelement
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF saved IS NOT NULL AND format('%s', value) COLLATE "C" <> saved THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = 'a value would not come back exactly as it was';
  END IF;
  RETURN value;
END $$;

-- Narrowing a type can round or trim a value that was written since.
CREATE OR REPLACE FUNCTION undodb._retype_in_place(table_name text, part jsonb) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._as_owner(table_name::regclass, format(
    'ALTER TABLE %1$s ALTER %2$I TYPE %3$s USING undodb._checked_value(%2$I::%4$s, '
    'CASE WHEN pg_catalog.num_nulls(%2$I) = 0 THEN pg_catalog.concat(%2$I) END)',
    table_name, part ->> 'own_name', part ->> 'type', part ->> 'cast'), false)
$$;
