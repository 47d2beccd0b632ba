-- What the catalog says about the names in a statement. The wrapper follows the answers to everything that
-- the statement can reach, and judges that.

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

-- The functions that stored expressions call. Built-in ones have no row in pg_depend, so the trees are read.
CREATE OR REPLACE FUNCTION undodb._functions_in(trees text) RETURNS SETOF oid
LANGUAGE sql IMMUTABLE AS $$
  SELECT DISTINCT m[1]::oid FROM regexp_matches(trees, ':(?:funcid|opfuncid|aggfnoid|winfnoid) ([0-9]+)', 'g') m
$$;

-- The functions that making or casting a value of these types can call.
CREATE OR REPLACE FUNCTION undodb._type_functions(type_ids oid[]) RETURNS SETOF oid
LANGUAGE sql STABLE AS $$
  SELECT called FROM undodb._nested_types(ARRAY(SELECT t FROM unnest(type_ids) t WHERE t >= 16384)) nested, LATERAL (
    SELECT undodb._functions_in(conbin::text) FROM pg_constraint WHERE contypid = nested
    UNION ALL
    SELECT undodb._functions_in(typdefaultbin::text) FROM pg_type WHERE oid = nested
    UNION ALL
    SELECT castfunc FROM pg_cast
    WHERE oid >= 16384 AND nested >= 16384 AND nested IN (castsource, casttarget)) functions (called)
$$;

-- As steps to follow, leaving out compiled functions that promise to have no effects.
CREATE OR REPLACE FUNCTION undodb._function_steps(function_ids oid[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_array('function', n.nspname, p.proname)), '[]')
          FROM unnest(function_ids) id JOIN pg_proc p ON p.oid = id JOIN pg_namespace n ON n.oid = p.pronamespace
          JOIN pg_language l ON l.oid = p.prolang
          WHERE p.provolatile = 'v' OR (p.oid >= 16384 AND (l.lanname NOT IN ('c', 'internal') OR p.prokind = 'a')));
END $$;

-- The triggers that an operation fires, other than undodb's and those that enforce constraints.
CREATE OR REPLACE FUNCTION undodb._triggers_fired(rel oid, op text) RETURNS SETOF pg_trigger
LANGUAGE sql STABLE AS $$
  SELECT * FROM pg_trigger
  WHERE tgrelid = rel AND tgenabled <> 'D' AND undodb._is_user_trigger(oid)
    AND tgtype & CASE op WHEN 'insert' THEN 4 WHEN 'delete' THEN 8 WHEN 'update' THEN 16
                         WHEN 'truncate' THEN 32 END <> 0
$$;

CREATE OR REPLACE FUNCTION undodb._functions_of_write(rel oid, op text) RETURNS SETOF oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT tgfoid FROM undodb._triggers_fired(rel, op)
  UNION
  SELECT undodb._functions_in(string_agg(tree, ' ')) FROM (
    SELECT tgqual::text FROM undodb._triggers_fired(rel, op)
    UNION ALL
    SELECT adbin::text FROM pg_attrdef WHERE adrelid = rel AND op IN ('insert', 'update')
    UNION ALL
    SELECT conbin::text FROM pg_constraint WHERE conrelid = rel AND op IN ('insert', 'update')
    UNION ALL
    SELECT concat(indexprs, indpred) FROM pg_index WHERE indrelid = rel AND op IN ('insert', 'update')) trees (tree);
END $$;

-- The writes that Postgres itself makes of one: to partitions and inheritance children, and along foreign keys.
CREATE OR REPLACE FUNCTION undodb._write_steps(rel oid, op text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_array(next_op, n.nspname, c.relname)), '[]')
    FROM (
      SELECT i.inhrelid,
             unnest(CASE WHEN parent.relkind = 'p' AND op = 'update' THEN '{insert,update,delete}' ELSE ARRAY[op] END)
      FROM pg_inherits i JOIN pg_class parent ON parent.oid = i.inhparent
      WHERE i.inhparent = rel AND (parent.relkind = 'p' OR op <> 'insert')
      UNION ALL
      SELECT f.conrelid, CASE WHEN op = 'truncate' THEN op WHEN op = 'delete' AND f.confdeltype = 'c' THEN op
                              ELSE 'update' END
      FROM pg_trigger t JOIN pg_constraint f ON f.oid = t.tgconstraint AND f.confrelid = rel
      WHERE t.tgrelid = rel AND CASE op WHEN 'delete' THEN f.confdeltype IN ('c', 'n', 'd')
                                        WHEN 'update' THEN f.confupdtype IN ('c', 'n', 'd') ELSE op = 'truncate' END
    ) steps (relid, next_op)
    JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = c.relnamespace);
END $$;

CREATE OR REPLACE FUNCTION undodb._describe_write(c pg_class, op text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  is_unrecorded boolean := c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT undodb._is_recorded(c.oid);
BEGIN
  RETURN jsonb_build_object(
    'is_unrecorded', is_unrecorded,
    'is_allowed', (is_unrecorded OR c.relkind = 'f') AND undodb._is_allowed_table(c.oid),
    'is_trackable', is_unrecorded AND undodb._table_id(c.oid) IS NULL
                    AND coalesce(undodb._why_untrackable(c.oid), undodb._why_unwanted(c.oid)) IS NULL,
    'draws_sequence', EXISTS (SELECT FROM undodb._owned_sequences(c.oid)) OR EXISTS (
      SELECT FROM pg_attrdef
      WHERE adrelid = c.oid AND 'nextval'::regproc IN (SELECT undodb._functions_in(adbin::text))),
    'has_deferred', EXISTS (SELECT FROM undodb._triggers_fired(c.oid, op) WHERE tgdeferrable),
    'is_replaced', EXISTS (SELECT FROM undodb._triggers_fired(c.oid, op) WHERE tgtype & 64 <> 0),
    'keys', ARRAY(SELECT to_jsonb(columns) FROM undodb._keys(c.oid)),
    'rules', ARRAY(SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled <> 'D'
                   AND ev_type::text = CASE op WHEN 'update' THEN '2' WHEN 'insert' THEN '3'
                                               WHEN 'delete' THEN '4' END),
    'write_steps', undodb._write_steps(c.oid, op)
                     || undodb._function_steps(ARRAY(SELECT undodb._functions_of_write(c.oid, op))));
END $$;

-- "op" is read, insert, update, delete or truncate.
CREATE OR REPLACE FUNCTION undodb._describe_relation(c pg_class, op text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  described jsonb := jsonb_build_object('oid', c.oid::bigint, 'kind', c.relkind, 'qualified', undodb._table_name(c.oid),
                                        'schema', (SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace),
                                        'is_temporary', c.relpersistence = 't');
BEGIN
  IF c.oid < 16384 OR described ->> 'schema' = 'undodb' THEN
    RETURN described || '{"is_system": true}';
  END IF;
  RETURN described || jsonb_build_object(
    'has_parts', c.relhasrules OR c.relrowsecurity OR c.relhassubclass,
    'query', CASE WHEN c.relkind = 'v' THEN pg_get_viewdef(c.oid) END,
    'policies', ARRAY(
      SELECT 'SELECT ' || concat_ws(', ', pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
      FROM pg_policy WHERE polrelid = c.oid AND c.relrowsecurity AND (op <> 'read' OR polcmd IN ('r', '*'))),
    'steps', undodb._function_steps(ARRAY(SELECT undodb._type_functions(undodb._column_types(c.oid)))))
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
      'steps', CASE WHEN p.oid < 16384 THEN '[]' ELSE undodb._function_steps(ARRAY(
        SELECT undodb._functions_in(p.proargdefaults::text)
        UNION ALL
        SELECT undodb._type_functions(p.proargtypes::oid[] || p.prorettype)
        UNION ALL
        SELECT unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[])
        FROM pg_aggregate WHERE aggfnoid = p.oid)) END)
    FROM pg_namespace n, pg_language l WHERE n.oid = p.pronamespace AND l.oid = p.prolang);
END $$;

-- All that one name may mean. A field may be a function of one argument; a planned call runs only if it is not
-- volatile; a runner is a function whose queries the wrapper has read.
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
    RETURN NEXT jsonb_build_object('steps', undodb._function_steps(ARRAY(
      SELECT oprcode::oid FROM pg_operator WHERE oprname = wanted AND oid >= 16384)));
  ELSIF kind = 'type' THEN
    RETURN NEXT jsonb_build_object('steps', undodb._function_steps(ARRAY(
      SELECT undodb._type_functions(ARRAY(SELECT oid FROM pg_type WHERE typname = wanted))
      UNION ALL
      SELECT castfunc FROM pg_cast JOIN pg_type t ON t.oid = casttarget
      WHERE pg_cast.oid >= 16384 AND castsource < 16384 AND typname = wanted)));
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

-- Where no event trigger does it, tracks a new table before the wrapper's first write to it.
CREATE OR REPLACE FUNCTION undodb._cover_new(tables oid[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '2s' AS $$
BEGIN
  PERFORM undodb._cover_if_wanted(rel, false) FROM unnest(tables) rel WHERE undodb._table_id(rel) IS NULL;
EXCEPTION WHEN lock_not_available OR read_only_sql_transaction OR insufficient_privilege THEN
  NULL;  -- the write is then judged as one to an unrecorded table
END $$;
