-- Images as JSON for people, showing only what the caller could select. JSON loses detail, so nothing is
-- ever restored from it.

CREATE OR REPLACE FUNCTION undodb._row_security_applies(rel oid, reader name DEFAULT undodb._reading_role()) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT c.relrowsecurity AND NOT (me.rolsuper OR me.rolbypassrls)
     AND (c.relforcerowsecurity OR NOT pg_has_role(me.oid, c.relowner, 'USAGE'))
  FROM pg_class c, pg_roles me WHERE c.oid = rel AND me.rolname = reader
$$;

-- With no column named, whether the caller may select all of them.
CREATE OR REPLACE FUNCTION undodb._caller_may_select(rel oid, column_name text DEFAULT NULL) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN rel IS NULL THEN pg_has_role(undodb._reading_role(), undodb._installer(), 'MEMBER') ELSE EXISTS (
    SELECT FROM undodb._with_ancestors(rel) a JOIN pg_class c ON c.oid = a.relid
    WHERE (a.distance = 0 OR c.relkind = 'p') AND NOT undodb._row_security_applies(a.relid)
      AND has_schema_privilege(undodb._reading_role(), c.relnamespace, 'USAGE')
      AND CASE WHEN column_name IS NULL THEN has_table_privilege(undodb._reading_role(), a.relid, 'SELECT')
               ELSE has_column_privilege(undodb._reading_role(), a.relid, column_name, 'SELECT') END) END
$$;

-- How to show a layout: {table, columns: [{name, base, generated, is_key, shown}]}. A column is shown "plain",
-- "masked" or "hidden", under today's name.
CREATE OR REPLACE FUNCTION undodb._display(layout undodb.layouts) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  rel oid := undodb._layout_table(layout);
  is_matched boolean := rel IS NOT NULL AND NOT undodb._columns_are_ambiguous(layout, rel);
  masked text[] := undodb._masked_names(rel, layout.table_id);
  -- For a column or table that has gone since, and had another name then.
  masked_numbers int[] := ARRAY(SELECT column_number FROM undodb.masks m WHERE m.table_id = layout.table_id AND m.origin = layout.origin);
  key_names text[] := CASE WHEN is_matched THEN undodb._key_columns(rel) ELSE layout.key_columns END;
  sees_all boolean := undodb._caller_may_select(rel);
BEGIN
  RETURN jsonb_build_object('table', coalesce(undodb._table_name(rel), layout.table_name), 'columns', ARRAY(
    SELECT jsonb_build_object(
      'name', name, 'base', old ->> 'base', 'generated', old ? 'generated', 'is_key', name = ANY (key_names),
      'shown', CASE WHEN NOT (sees_all OR (is_matched AND new IS NOT NULL AND undodb._caller_may_select(rel, name)))
                      THEN 'hidden'
                    WHEN ARRAY[name, old ->> 'name'] && masked OR (old -> 'number')::int = ANY (masked_numbers)
                         OR (rel IS NOT NULL AND NOT is_matched AND masked <> '{}')
                      THEN 'masked'
                    ELSE 'plain' END)
    FROM undodb._column_pairs(layout, rel),
         LATERAL (SELECT coalesce(CASE WHEN is_matched THEN new ->> 'name' END, old ->> 'name')) named (name)
    WHERE old IS NOT NULL
    ORDER BY old_position));
END $$;

CREATE OR REPLACE FUNCTION undodb._parsed_json(value text, base text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN CASE WHEN base IN ('json', 'jsonb') THEN value::jsonb
              WHEN base ~ $re$^(smallint|integer|bigint|numeric|real|double precision)\[$re$ THEN to_jsonb(value::numeric[])
              WHEN base = 'boolean[]' THEN to_jsonb(value::boolean[])
              ELSE to_jsonb(value::text[]) END;
EXCEPTION WHEN data_exception OR program_limit_exceeded OR statement_too_complex THEN
  RETURN to_jsonb(value);  -- json holds things that jsonb cannot
END $$;

CREATE OR REPLACE FUNCTION undodb._value_json(value text, base text) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT CASE
    WHEN value IS NULL THEN NULL
    WHEN base IN ('smallint', 'integer', 'bigint', 'numeric', 'real', 'double precision') THEN to_jsonb(value::numeric)
    WHEN base = 'boolean' THEN to_jsonb(value = 't')
    WHEN base IN ('json', 'jsonb') OR (base LIKE '%[]' AND base <> 'box[]') THEN undodb._parsed_json(value, base)
    ELSE to_jsonb(value)
  END
$$;

CREATE OR REPLACE FUNCTION undodb._cells(image text, display jsonb)
RETURNS TABLE (name text, base text, generated boolean, is_key boolean, shown text, value text)
LANGUAGE sql STABLE AS $$
  SELECT name, base, generated, is_key, shown, undodb._unquote(field)
  FROM ROWS FROM (jsonb_to_recordset(display -> 'columns') AS (name text, base text, generated boolean, is_key boolean, shown text),
                  unnest(undodb._fields(image))) cells (name, base, generated, is_key, shown, field)
  WHERE shown <> 'hidden'
$$;

-- NULL for no image, and for the key of a table that has none.
CREATE OR REPLACE FUNCTION undodb._row_json(image text, display jsonb, only_key boolean DEFAULT false) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(name, CASE WHEN shown = 'masked' THEN '"***"' ELSE undodb._value_json(value, base) END),
                          CASE WHEN NOT only_key THEN '{}'::jsonb END)
          FROM undodb._cells(image, display) WHERE is_key OR NOT only_key);
END $$;

-- The columns that the table's row security policies read.
CREATE OR REPLACE FUNCTION undodb._policy_columns(rel oid) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN undodb._column_names(rel, ARRAY(
    SELECT DISTINCT d.refobjsubid::int2 FROM pg_policy p JOIN pg_depend d ON d.classid = 'pg_policy'::regclass AND d.objid = p.oid
    WHERE p.polrelid = rel AND d.refclassid = 'pg_class'::regclass AND d.refobjid = rel AND d.refobjsubid > 0));
END $$;
