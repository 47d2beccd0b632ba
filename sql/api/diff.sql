-- What an action changed, and what would take it back.

CREATE OR REPLACE FUNCTION undodb.diff(handle text, max_rows bigint DEFAULT NULL, skip_rows bigint DEFAULT 0)
RETURNS TABLE (table_name text, op text, key jsonb, before jsonb, after jsonb)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT shown.*
  FROM undodb._changed_rows(ARRAY(SELECT id FROM undodb._actions_under(handle)), max_rows,
                            coalesce(skip_rows, 0), false) r,
       undodb._shown_change(r.display, r.op, r.before, r.after) shown
$$;

CREATE OR REPLACE FUNCTION undodb.diff(handle uuid, max_rows bigint DEFAULT NULL, skip_rows bigint DEFAULT 0)
RETURNS TABLE (table_name text, op text, key jsonb, before jsonb, after jsonb)
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.diff(handle::pg_catalog.text, max_rows, skip_rows)
$$;

CREATE OR REPLACE FUNCTION undodb.inverse(handle text, max_rows bigint DEFAULT NULL) RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  (SELECT coalesce((command ->> 'sql') || ';', format('-- put back the saved values of %s', command ->> 'table'))
   FROM (SELECT c.differences FROM undodb._actions_under(handle) a
         JOIN undodb.schema_changes c ON c.action = a.id ORDER BY c.id DESC) changes,
        undodb._inverse_commands(differences) command)
  UNION ALL
  (SELECT undodb._inverse_sql(display, before, after)
   FROM undodb._changed_rows(ARRAY(SELECT id FROM undodb._actions_under(handle)), max_rows, 0, true)
   WHERE before IS DISTINCT FROM after AND op NOT IN ('drop', 'alter'))
$$;

CREATE OR REPLACE FUNCTION undodb.inverse(handle uuid, max_rows bigint DEFAULT NULL) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT undodb.inverse(handle::pg_catalog.text, max_rows)
$$;

-- What the action did to the schema, in words.
CREATE OR REPLACE FUNCTION undodb.schema_changes(handle text) RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT jsonb_array_elements_text(undodb._schema_changes(id)) FROM undodb._actions_under(handle)
$$;

CREATE OR REPLACE FUNCTION undodb.schema_changes(handle uuid) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT undodb.schema_changes(handle::pg_catalog.text)
$$;
