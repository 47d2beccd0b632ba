-- What else runs when a type is used or a table is written to.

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

-- As lookups to follow, leaving out compiled functions that promise to have no effects.
CREATE OR REPLACE FUNCTION undodb._function_dependencies(function_ids oid[]) RETURNS jsonb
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

CREATE OR REPLACE FUNCTION undodb._rules_fired(rel oid, op text) RETURNS SETOF pg_rewrite
LANGUAGE sql STABLE AS $$
  SELECT * FROM pg_rewrite WHERE ev_class = rel AND ev_enabled <> 'D'
    AND ev_type::text = CASE op WHEN 'update' THEN '2' WHEN 'insert' THEN '3' WHEN 'delete' THEN '4' END
$$;

-- Neither the recorder nor this backend's counters see such a table's rows.
CREATE OR REPLACE FUNCTION undodb._is_elsewhere(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT relkind = 'f' OR undodb._rows_kept_elsewhere(rel) FROM pg_class WHERE oid = rel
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
CREATE OR REPLACE FUNCTION undodb._write_dependencies(rel oid, op text) RETURNS jsonb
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
    ) further (relid, next_op)
    JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = c.relnamespace);
END $$;
