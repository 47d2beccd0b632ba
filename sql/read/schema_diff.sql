-- How people read an item: a column by its definition, and anything else by the SQL that makes it.
CREATE OR REPLACE FUNCTION undodb._shown_definition(item jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE item ->> 'kind'
    WHEN 'column' THEN item ->> 'definition'
    WHEN 'rows of' THEN '-- its rows'
    WHEN 'function' THEN rtrim(item ->> 'make', E'\n')
    WHEN 'privileges on' THEN replace(item ->> 'make', '; GRANT ', E';\nGRANT ')
    ELSE coalesce(item ->> 'make', item ->> 'name') END
$$;

-- Each definition that the action changed, as it was before and after.
CREATE OR REPLACE FUNCTION undodb.schema_diff(handle text) RETURNS TABLE (object text, op text, before text, after text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT item ->> 'name',
         CASE WHEN is_renamed THEN 'rename' WHEN d.before IS NULL THEN 'create' WHEN d.after IS NULL THEN 'drop' ELSE 'alter' END,
         CASE WHEN is_renamed THEN d.before ->> 'name' ELSE undodb._shown_definition(d.before) END,
         CASE WHEN is_renamed THEN d.after ->> 'name' ELSE undodb._shown_definition(d.after) END
  FROM undodb._actions_under(handle) a JOIN undodb.schema_changes c ON c.action = a.id, undodb._each_difference(c.differences) d
  WHERE (is_renamed OR undodb._needs_command(d.before, d.after)) AND NOT item @> '{"is_inherited": true}' AND NOT item @> '{"is_derived": true}'
    AND NOT (fate IS NOT NULL AND (kind IN ('column', 'owner of') OR item @> '{"is_default": true}'))
  ORDER BY c.id, item -> 'object_oid', (item ? 'is_main') DESC, n
$$;

CREATE OR REPLACE FUNCTION undodb.schema_diff(handle uuid) RETURNS TABLE (object text, op text, before text, after text)
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.schema_diff(handle::pg_catalog.text)
$$;
