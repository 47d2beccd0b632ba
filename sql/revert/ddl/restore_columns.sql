-- Puts the saved values of dropped and retyped columns back into a table that is still there.

-- SQL for a retyped column's present value in its old type. Narrowing can round or trim a value that was written since,
-- so converting it forward again must give the same.
CREATE OR REPLACE FUNCTION undodb._converted_back_sql(item jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT format('CASE WHEN pg_catalog.num_nulls(undodb._checked_value(%s, CASE WHEN pg_catalog.num_nulls(%s) = 0 '
                'THEN pg_catalog.concat(%2$s) END)) >= 0 THEN %3$s END',
                undodb._converted_sql(back, item ->> 'base', item -> 'present'), present, back)
  FROM quote_ident(item ->> 'own_name') present, undodb._converted_sql(present, item -> 'present' ->> 'base', item) back
$$;

-- SQL for the value of the nth of so many columns. A newer row gets a dropped column's default, and a merge converts what
-- was written to a retyped one since. On a table with children, Postgres fails on an IS NULL in USING.
CREATE OR REPLACE FUNCTION undodb._restored_value_sql(item jsonb, n bigint, columns int, merges boolean) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE
    WHEN merges AND item ? 'present' THEN format('CASE WHEN %s OR pg_catalog.num_nulls((%s)[%s]) = 0 THEN %s ELSE %s END',
                                                 is_newer, fields, columns + n, undodb._converted_back_sql(item), saved)
    WHEN item ? 'default' THEN format('CASE WHEN %s THEN (%s)::%s ELSE %s END', is_newer, item ->> 'default', item ->> 'cast', saved)
    ELSE saved END
  FROM concat('undodb._saved_values(tableoid, ctid)') fields, format('pg_catalog.num_nulls(%s) = 1', fields) is_newer,
       format('(%s)[%s]::%s', fields, n, item ->> 'cast') saved
$$;

-- Raises unless each value in undodb_values, cast to its column's type, prints as it was saved.
CREATE OR REPLACE FUNCTION undodb._require_exact_casts(rel oid, items jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  owner name := (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = rel);
  counting text := (
    SELECT 'SELECT pg_catalog.count(*), NULL::pg_catalog.text FROM pg_temp.undodb_values WHERE ' || string_agg(
      -- The second, slower comparison is for a name such as a regclass, which prints by the search path.
      format('CASE WHEN pg_catalog.concat(%1$s::%2$s) COLLATE "C" <> %1$s THEN %3$s <> %4$s END', field, p ->> 'cast',
             undodb._printed_sql(format('ROW(%s::%s)', field, p ->> 'cast'), true),
             undodb._printed_sql(format('ROW(%s)', field), false)), ' OR ')
    FROM jsonb_array_elements(items) WITH ORDINALITY e (p, n), format('fields[%s]', n) field);
BEGIN
  IF (SELECT id FROM undodb._as_role(owner, counting, true, undodb._search_path(rel))) > 0 THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = 'a value would not come back exactly as it was';
  END IF;
END $$;

-- USING may have given the nth of so many columns a new meaning, as when dollars became cents, and a cast back would not
-- translate later values. So this raises unless the untouched rows show that it did what a cast does.
CREATE OR REPLACE FUNCTION undodb._require_like_a_cast(family oid[], item jsonb, n bigint, columns int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  saved text := format('(undodb._saved_values(t.tableoid, t.ctid))[%s]', n);
  is_untouched text := format('%s IS NOT NULL AND (undodb._saved_values(t.tableoid, t.ctid))[%s] IS NULL', saved, columns + n);
  is_cast text := format('pg_catalog.concat(%s) = pg_catalog.concat(t.%I)',
                         undodb._converted_sql(format('%s::%s', saved, item ->> 'cast'), item ->> 'base', item -> 'present'), item ->> 'own_name');
BEGIN
  -- Zero is the same in any unit, so it shows nothing.
  IF (SELECT bool_and(undodb._ask_table(rel, format('pg_catalog.bool_and(%s) FILTER (WHERE %s AND %s ~ ''[^0.]'')', is_cast, is_untouched, saved))::boolean)
      FROM unnest(family) rel WHERE pg_relation_size(rel) > 0) IS NOT TRUE THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('the values of %I have changed since it was recomputed, and no cast converts them back',
                                                  item ->> 'own_name');
  END IF;
END $$;

-- Brings back the dropped and retyped columns of a table and its children. Rewriting the table fires no trigger.
-- "items" are the columns as they were, each retyped one with its "present" item.
CREATE OR REPLACE FUNCTION undodb._restore_columns(plan undodb.plan, change undodb.schema_changes, table_name text, items jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  rel oid := table_name::regclass;
  family oid[] := undodb._tables_among(undodb._scope(undodb._as_objects(ARRAY[rel]), true));
  columns text[] := ARRAY(SELECT p ->> 'own_name' FROM jsonb_array_elements(items) p);
BEGIN
  CREATE TEMPORARY TABLE undodb_values (relid oid, place tid, fields text[]);
  PERFORM undodb._match_saved_rows(plan, change, member, items) FROM unnest(family) member
  WHERE (undodb._saved_layout(change, member::regclass::text)).id IS NOT NULL;
  CREATE INDEX ON pg_temp.undodb_values (place, relid);
  ANALYZE pg_temp.undodb_values (relid, place);
  EXECUTE format('GRANT SELECT ON pg_temp.undodb_values TO %s',
                 (SELECT relowner::regrole FROM pg_class WHERE oid = rel));
  PERFORM undodb._require_exact_casts(rel, items);
  PERFORM undodb._require_like_a_cast(family, item, n, cardinality(columns)) FROM jsonb_array_elements(items) WITH ORDINALITY e (item, n)
  WHERE undodb._merges(plan) AND item ->> 'conversion' IN ('computed', 'uncomputed');

  -- Added as text, a column needs no value until the rewrite gives it one.
  PERFORM undodb._as_owner(rel, concat_ws('; ',
    'ALTER TABLE ' || table_name || string_agg(format(' ADD %I pg_catalog.text', p ->> 'own_name'), ',' ORDER BY n)
                                          FILTER (WHERE NOT p ? 'present'),
    'ALTER TABLE ' || table_name || string_agg(format(' ALTER %I TYPE %s USING %s', p ->> 'own_name', p ->> 'type',
                                                      undodb._restored_value_sql(p, n, cardinality(columns), undodb._merges(plan))), ',' ORDER BY n)), false)
  FROM jsonb_array_elements(items) WITH ORDINALITY e (p, n);
  DROP TABLE pg_temp.undodb_values;
  PERFORM undodb._forget_recomputing(rel, columns, change.id);
  PERFORM undodb._renumber_layouts(saved, member)
  FROM unnest(family) member, undodb._saved_layout(change, member::regclass::text) saved;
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

CREATE OR REPLACE FUNCTION undodb._retype_in_place(item jsonb) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._as_owner((item ->> 'table')::regclass, format(
    'ALTER TABLE %s ALTER %I TYPE %s USING %s', item ->> 'table', item ->> 'own_name', item ->> 'type', undodb._converted_back_sql(item)), false)
$$;
