-- What the catalog says about the names in a statement. The gate follows the answers to the statement's footprint,
-- and judges that.

-- The schemas in which a name is looked for, with their place on the path. Code that sets its own path
-- may find a name anywhere.
CREATE OR REPLACE FUNCTION undodb._schemas_searched(schema_name name, path name[], anywhere boolean)
RETURNS TABLE (namespace oid, place int)
LANGUAGE sql STABLE AS $$
  SELECT oid, CASE WHEN NOT anywhere THEN array_position(path, nspname) END FROM pg_namespace
  WHERE CASE WHEN schema_name = 'pg_temp' THEN oid = pg_my_temp_schema()
             WHEN schema_name IS NOT NULL THEN nspname = schema_name
             ELSE nspname = ANY (path) OR (anywhere AND undodb._is_user_schema(nspname)) END
$$;

CREATE OR REPLACE FUNCTION undodb._describe_write(c pg_class, op text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  is_unrecorded boolean := c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT undodb._is_recorded(c.oid);
  is_elsewhere boolean := undodb._is_elsewhere(c.oid);
BEGIN
  RETURN jsonb_build_object(
    'is_unrecorded', is_unrecorded, 'is_elsewhere', is_elsewhere,
    'is_allowed', (is_unrecorded OR is_elsewhere) AND undodb._is_allowed_table(c.oid),
    'is_trackable', is_unrecorded AND undodb._table_id(c.oid) IS NULL
                    AND coalesce(undodb._why_untrackable(c.oid), undodb._why_unwanted(c.oid)) IS NULL,
    'draws_sequence', EXISTS (SELECT FROM undodb._owned_sequences(c.oid)) OR EXISTS (
      SELECT FROM pg_attrdef
      WHERE adrelid = c.oid AND 'nextval'::regproc IN (SELECT undodb._functions_in(adbin::text))),
    'needs_action', undodb._is_agents_only(c.oid) OR undodb._has_kind(session_user, 'exempt'),
    'has_deferred', EXISTS (SELECT FROM undodb._triggers_fired(c.oid, op) WHERE tgdeferrable),
    'is_replaced', EXISTS (SELECT FROM undodb._triggers_fired(c.oid, op) WHERE tgtype & 64 <> 0)
                   OR EXISTS (SELECT FROM undodb._rules_fired(c.oid, op) WHERE is_instead AND ev_qual::text = '<>'),
    'keys', ARRAY(SELECT to_jsonb(columns) FROM undodb._keys(c.oid)),
    'rules', ARRAY(SELECT pg_get_ruledef(oid) FROM undodb._rules_fired(c.oid, op)),
    'write_dependencies', undodb._write_dependencies(c.oid, op)
                     || undodb._function_dependencies(ARRAY(SELECT undodb._functions_of_write(c.oid, op))));
END $$;

-- The triggers, rules and policies that are switched off, and that an ALTER TABLE may be about to enable.
CREATE OR REPLACE FUNCTION undodb._describe_dormant(c pg_class) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT jsonb_build_object(
    'dependencies', undodb._function_dependencies(ARRAY(
      SELECT tgfoid FROM pg_trigger WHERE tgrelid = c.oid AND tgenabled IN ('D', 'R') AND undodb._is_user_trigger(oid)
      UNION
      SELECT undodb._functions_in(concat(polqual, polwithcheck)) FROM pg_policy WHERE polrelid = c.oid AND NOT c.relrowsecurity)),
    'definitions', ARRAY(SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('D', 'R')))
$$;

-- "op" is read, insert, update, delete or truncate, or else named or dormant for what DDL is about.
CREATE OR REPLACE FUNCTION undodb._describe_relation(c pg_class, op text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  described jsonb := jsonb_build_object('oid', c.oid::bigint, 'kind', c.relkind, 'qualified', undodb._table_name(c.oid),
                                        'schema', (SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace),
                                        'is_temporary', c.relpersistence = 't');
BEGIN
  IF op = 'named' THEN
    RETURN described;
  ELSIF op = 'dormant' THEN
    RETURN undodb._describe_dormant(c);
  ELSIF c.oid < 16384 OR described ->> 'schema' = 'undodb' THEN
    RETURN described || '{"is_system": true}';
  END IF;
  RETURN described || jsonb_build_object(
    'has_parts', c.relhasrules OR c.relrowsecurity OR c.relhassubclass,
    'query', CASE WHEN c.relkind = 'v' THEN pg_get_viewdef(c.oid) END,
    'policies', ARRAY(
      SELECT 'SELECT ' || concat_ws(', ', pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
      FROM pg_policy WHERE polrelid = c.oid AND c.relrowsecurity AND (op <> 'read' OR polcmd IN ('r', '*'))),
    'dependencies', undodb._function_dependencies(ARRAY(SELECT undodb._type_functions(undodb._column_types(c.oid)))))
    || CASE WHEN op = 'read' THEN '{}' ELSE undodb._describe_write(c, op) END;
END $$;

CREATE OR REPLACE FUNCTION undodb._describe_function(p pg_proc) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT jsonb_build_object(
      'schema', n.nspname, 'is_builtin', p.oid < 16384, 'is_volatile', p.provolatile = 'v', 'language', l.lanname,
      'is_trusted', l.lanpltrusted, 'is_allowed', undodb._is_allowed('function', format('%I.%I', n.nspname, p.proname)),
      'has_own_path', p.prosecdef OR EXISTS (SELECT FROM unnest(p.proconfig) s WHERE s ~* '^(search_path|role)='),
      'definition', CASE WHEN p.oid >= 16384 AND l.lanname IN ('sql', 'plpgsql') AND n.nspname <> 'undodb'
                         THEN pg_get_functiondef(p.oid) END,
      'dependencies', CASE WHEN p.oid < 16384 THEN '[]' ELSE undodb._function_dependencies(ARRAY(
        SELECT undodb._functions_in(p.proargdefaults::text)
        UNION ALL
        SELECT undodb._type_functions(p.proargtypes::oid[] || p.prorettype)
        UNION ALL
        SELECT unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[])
        FROM pg_aggregate WHERE aggfnoid = p.oid)) END)
    FROM pg_namespace n, pg_language l WHERE n.oid = p.pronamespace AND l.oid = p.prolang);
END $$;

-- What CREATE EXTENSION ... CASCADE would install. One that needs no superuser can do only what its caller can.
CREATE OR REPLACE FUNCTION undodb._describe_extensions(wanted name) RETURNS SETOF jsonb
LANGUAGE sql STABLE AS $$
  WITH RECURSIVE missing AS MATERIALIZED (
    SELECT name, trusted OR NOT superuser AS is_trusted, requires
    FROM pg_available_extensions e JOIN pg_available_extension_versions v USING (name)
    WHERE v.version = e.default_version AND e.installed_version IS NULL),
  needed AS (SELECT * FROM missing WHERE name = wanted
             UNION SELECT missing.* FROM needed JOIN missing ON missing.name = ANY (needed.requires))
  SELECT jsonb_build_object('name', name, 'is_trusted', is_trusted) FROM needed
$$;

-- All that one name may mean. A field may be a function of one argument; a planned call runs only if it is not
-- volatile; a runner is a function whose queries the gate has read.
CREATE OR REPLACE FUNCTION undodb._describe_name(kind text, schema_name name, wanted name, path name[],
                                                 anywhere boolean)
RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF kind IN ('function', 'field', 'planned', 'runner') THEN
    RETURN QUERY SELECT DISTINCT undodb._describe_function(p) FROM pg_proc p
    WHERE proname = wanted
      AND pronamespace IN (SELECT namespace FROM undodb._schemas_searched(schema_name, path, anywhere))
      AND CASE kind WHEN 'field' THEN 1 BETWEEN pronargs - pronargdefaults AND pronargs
                    WHEN 'planned' THEN provolatile <> 'v' ELSE true END;
  ELSIF kind = 'operator' THEN
    RETURN NEXT jsonb_build_object('dependencies', undodb._function_dependencies(ARRAY(
      SELECT oprcode::oid FROM pg_operator WHERE oprname = wanted AND oid >= 16384)));
  ELSIF kind = 'type' THEN
    RETURN NEXT jsonb_build_object('dependencies', undodb._function_dependencies(ARRAY(
      SELECT undodb._type_functions(ARRAY(SELECT oid FROM pg_type WHERE typname = wanted))
      UNION ALL
      SELECT castfunc FROM pg_cast JOIN pg_type t ON t.oid = casttarget
      WHERE pg_cast.oid >= 16384 AND castsource < 16384 AND typname = wanted)));
  ELSIF kind = 'callers' THEN
    RETURN QUERY SELECT jsonb_build_object('qualified', undodb._table_name(rel)) FROM undodb._tables_calling(wanted) rel ORDER BY rel;
  ELSIF kind = 'switch' THEN
    RETURN NEXT jsonb_build_object('keeps_recording', undodb._follows_ddl());
  ELSIF kind = 'language' THEN
    RETURN QUERY SELECT jsonb_build_object('name', lanname, 'is_trusted', lanpltrusted) FROM pg_language WHERE lanname = wanted;
  ELSIF kind = 'extension' THEN
    RETURN QUERY SELECT undodb._describe_extensions(wanted);
  ELSIF kind = 'prepared' THEN
    RETURN QUERY SELECT jsonb_build_object('definition', statement, 'from_sql', from_sql) FROM pg_prepared_statements
                 WHERE name = wanted;
  ELSE
    RETURN QUERY SELECT undodb._describe_relation(nearest.c, kind) FROM (
      SELECT c FROM pg_class c
      JOIN undodb._schemas_searched(schema_name, path, anywhere) s ON s.namespace = c.relnamespace
      WHERE c.relname = wanted ORDER BY s.place FETCH FIRST ROW WITH TIES) nearest;
  END IF;
END $$;

-- "names" is [[kind, schema, name, anywhere]]. The answer has a list for each.
CREATE OR REPLACE FUNCTION undodb._describe(names jsonb, path name[]) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
  RETURN to_jsonb(ARRAY(
    SELECT to_jsonb(ARRAY(SELECT undodb._describe_name(item ->> 0, (item ->> 1)::name, (item ->> 2)::name, path,
                                                       (item -> 3)::boolean)))
    FROM jsonb_array_elements(names) WITH ORDINALITY wanted (item, n) ORDER BY n));
END $$;

-- Where no event trigger does it, tracks a new table before the gate's first write to it.
CREATE OR REPLACE FUNCTION undodb._cover_new(tables oid[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '2s' AS $$
BEGIN
  PERFORM undodb._cover_if_wanted(rel, false) FROM unnest(tables) rel WHERE undodb._table_id(rel) IS NULL;
EXCEPTION WHEN lock_not_available OR read_only_sql_transaction OR insufficient_privilege THEN
  NULL;  -- the write is then judged as one to an unrecorded table
END $$;
