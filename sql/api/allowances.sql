-- What an operator has declared harmless.

-- The schema and name of the one function or table that a name means. A bare name is looked for on the
-- path, and then anywhere.
CREATE OR REPLACE FUNCTION undodb._qualified(kind text, parts text[], path name[]) RETURNS text
LANGUAGE sql STABLE SET quote_all_identifiers = off AS $$
  WITH named AS (
    SELECT format('%I.%I', n.nspname, o.name) AS qualified, array_position(path, n.nspname) AS place
    FROM (SELECT pronamespace, proname FROM pg_proc WHERE kind = 'function'
          UNION
          SELECT relnamespace, relname FROM pg_class WHERE kind = 'table' AND relkind IN ('r', 'p', 'f', 'v', 'm', 'S')) o (namespace, name)
    JOIN pg_namespace n ON n.oid = o.namespace
    WHERE parts IN (ARRAY[o.name::text], ARRAY[n.nspname::text, o.name::text]) AND n.nspname <> 'undodb')
  SELECT qualified FROM named WHERE place IS NOT NULL OR (SELECT count(*) FROM named) = 1 ORDER BY place LIMIT 1
$$;

CREATE OR REPLACE FUNCTION undodb._set_allowance(allowed_kind text, given text, path name[], wanted boolean) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
DECLARE
  parts text[] := parse_ident(given, false);
  last_part text := parts[cardinality(parts)];
  qualified text;
BEGIN
  PERFORM undodb._require_operator('change what is allowed');
  IF allowed_kind IS NULL OR allowed_kind NOT IN ('function', 'table', 'trigger') THEN
    PERFORM undodb._fail('22023', format('Allow a function, a table or a trigger, not %L.', allowed_kind));
  ELSIF allowed_kind = 'trigger' THEN
    SELECT format('%s.%I', tbl, tgname) INTO qualified
    FROM undodb._qualified('table', trim_array(parts, 1), path) tbl JOIN pg_trigger ON tgrelid = tbl::regclass AND tgname = last_part;
  ELSE
    qualified := undodb._qualified(allowed_kind, parts, path);
  END IF;

  IF NOT wanted THEN
    -- What it named may have been dropped since.
    DELETE FROM undodb.allowances WHERE kind = allowed_kind AND (name = qualified OR parts IN (parse_ident(name), (parse_ident(name))[2:]))
    RETURNING name INTO given;
    qualified := coalesce(given, qualified);
  END IF;
  IF qualified IS NULL THEN
    PERFORM undodb._fail('42704', format('No single %s is named %s. Write it as %s.', allowed_kind, array_to_string(parts, '.'),
                                         CASE allowed_kind WHEN 'trigger' THEN 'schema.table.trigger' ELSE 'schema.name' END));
  END IF;
  INSERT INTO undodb.allowances SELECT allowed_kind, qualified WHERE wanted ON CONFLICT DO NOTHING;
  PERFORM undodb._close_doors(name) FROM undodb.roles WHERE kind = 'agent' AND allowed_kind = 'table' AND NOT wanted;
  PERFORM undodb._forget_planned_layouts();
  RETURN qualified;
END $$;

-- A function's calls and a table's unrecorded writes then ask nobody; a trigger keeps firing during an undo.
CREATE OR REPLACE FUNCTION undodb.allow(kind text, name text) RETURNS text
LANGUAGE sql AS $$
  SELECT undodb._set_allowance(kind, name, pg_catalog.current_schemas(true), true)
$$;

CREATE OR REPLACE FUNCTION undodb.disallow(kind text, name text) RETURNS text
LANGUAGE sql AS $$
  SELECT undodb._set_allowance(kind, name, pg_catalog.current_schemas(true), false)
$$;
