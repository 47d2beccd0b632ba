-- Who may do what, as the catalog has it at one moment: an object with an entry for each node.
--
-- A node is a relation's OID, or a function's OID negated. An entry has:
--   name, owner, grants   each grant is [grantee, privilege, column number or null]; grantee 0 is PUBLIC
--   schema_users          the roles with USAGE on its schema
--   is_definer            a view or function that acts with its owner's rights
--   version, definition   for a view or function; if either is unchanged, so is what it does
--   row_security, policies, children, was_empty    for a table

CREATE OR REPLACE FUNCTION undodb._grants(acl aclitem[], column_number int) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT coalesce(jsonb_agg(jsonb_build_array(grantee::bigint, privilege_type, column_number)), '[]') FROM aclexplode(acl)
  WHERE privilege_type IN ('SELECT', 'UPDATE', 'DELETE', 'TRUNCATE', 'EXECUTE')
$$;

-- A policy whose expression is unchanged keeps its "earlier" text, so that a rename makes no difference.
CREATE OR REPLACE FUNCTION undodb._policy_entries(rel oid, with_text boolean, earlier jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT jsonb_object_agg(p.oid, jsonb_build_object(
      'command', polcmd, 'roles', polroles::bigint[], 'is_permissive', polpermissive, 'version', version,
      'condition', CASE WHEN earlier -> p.oid::text ->> 'version' = version THEN earlier -> p.oid::text ->> 'condition'
                        WHEN starts_with(polqual::text, '{CONST ') THEN pg_get_expr(polqual, 0)
                        WHEN with_text THEN pg_get_expr(polqual, polrelid) ELSE version END))
    FROM pg_policy p, md5(polqual::text) version WHERE polrelid = rel AND polqual IS NOT NULL);
END $$;

-- Printing a definition locks the tables in it, so that is done only for the relations that the call has "named".
CREATE OR REPLACE FUNCTION undodb._access_snapshot(named name[], earlier jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    WITH schemas AS MATERIALIZED (
      SELECT oid, nspname, to_jsonb(ARRAY(SELECT grantee::bigint FROM aclexplode(nspacl) WHERE privilege_type = 'USAGE'
                                          UNION SELECT nspowner::bigint ORDER BY 1)) AS users
      FROM pg_namespace WHERE undodb._is_user_schema(nspname) OR nspname = 'pg_catalog'),
    column_grants AS (
      SELECT attrelid, jsonb_agg(one ORDER BY attnum) AS grants
      FROM pg_attribute, jsonb_array_elements(undodb._grants(attacl, attnum)) one
      WHERE attacl IS NOT NULL AND NOT attisdropped GROUP BY attrelid),
    entries (node, entry) AS (
      SELECT c.oid::bigint, jsonb_build_object(
        'name', format('%I.%I', s.nspname, relname), 'owner', relowner::bigint, 'schema_users', s.users,
        'grants', CASE WHEN relacl IS NULL THEN '[]' ELSE undodb._grants(relacl, NULL) END || coalesce(g.grants, '[]'))
        || CASE WHEN relkind IN ('v', 'm') THEN jsonb_build_object(
             'is_definer', NOT EXISTS (SELECT FROM pg_options_to_table(reloptions)
                                       WHERE CASE option_name WHEN 'security_invoker' THEN option_value::boolean END),
             'version', (SELECT (r.xmin, r.ctid)::text FROM pg_rewrite r WHERE ev_class = c.oid AND ev_type = '1'),
             'definition', CASE WHEN relname = ANY (named) THEN md5(pg_get_viewdef(c.oid)) END)
           ELSE jsonb_build_object(
             'row_security', CASE WHEN relrowsecurity AND relforcerowsecurity THEN 'forced' WHEN relrowsecurity THEN 'on' END,
             'policies', CASE WHEN relrowsecurity THEN undodb._policy_entries(c.oid, relname = ANY (named),
                                                                              earlier -> c.oid::text -> 'policies') END,
             'children', CASE WHEN relhassubclass THEN (SELECT jsonb_agg(inhrelid::bigint ORDER BY inhrelid)
                                                        FROM pg_inherits WHERE inhparent = c.oid) END,
             'was_empty', CASE WHEN earlier IS NOT NULL THEN (earlier -> c.oid::text ->> 'was_empty')::boolean
                               WHEN relkind = 'r' AND relname = ANY (named) THEN pg_relation_size(c.oid) = 0 END) END
      FROM pg_class c JOIN schemas s ON s.oid = relnamespace LEFT JOIN column_grants g ON attrelid = c.oid
      WHERE relkind IN ('r', 'p', 'f') OR (relkind IN ('v', 'm') AND c.oid >= 16384)
      UNION ALL
      SELECT -p.oid::bigint, jsonb_build_object(
        'name', format('%I.%I(%s)', s.nspname, proname, oidvectortypes(proargtypes)), 'owner', proowner::bigint,
        'schema_users', s.users, 'is_definer', prosecdef, 'definition', md5(concat(prosrc, prosqlbody, proconfig)),
        'grants', CASE WHEN proacl IS NULL THEN '[[0, "EXECUTE", null]]' ELSE undodb._grants(proacl, NULL) END)
      FROM pg_proc p JOIN schemas s ON s.oid = pronamespace
      -- A trigger's function cannot be called, and a compiled one cannot be read.
      WHERE p.oid >= 16384 AND probin IS NULL AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype))
    SELECT jsonb_strip_nulls(jsonb_object_agg(node, entry)) FROM entries);
END $$;

-- The earlier snapshot under the later one's nodes. A view or function that was dropped and made again is found by its
-- name. One that now does something else is left out, and so is a new object.
CREATE OR REPLACE FUNCTION undodb._carried_over(before jsonb, after jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
  WITH gone AS (SELECT value ->> 'name' AS name, value AS entry FROM jsonb_each(before)
                WHERE NOT after ? key AND value ? 'is_definer')
  SELECT jsonb_object_agg(now.key, was || jsonb_strip_nulls(jsonb_build_object(
           'name', now.value -> 'name', 'version', now.value -> 'version', 'definition', now.value -> 'definition')))
  FROM jsonb_each(after) now LEFT JOIN gone ON gone.name = now.value ->> 'name' AND now.value ? 'is_definer',
       coalesce(before -> now.key, gone.entry) was
  WHERE NOT was ? 'is_definer' OR was -> 'version' = now.value -> 'version' OR was -> 'definition' = now.value -> 'definition'
$$;
