-- Whether a call has opened existing rows to a role that could not reach them: some way to them that the catalog has
-- now is wider than every way that it had before. Inserting reaches no existing row, and so does not count.

-- A policy that calls a function or reads a view whose definition has changed is a new policy.
CREATE OR REPLACE FUNCTION undodb._with_changed_policies(snapshot jsonb, redefined bigint[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  place text[];
BEGIN
  FOR place IN
    SELECT DISTINCT ARRAY[polrelid::text, 'policies', p.oid::text, 'condition']
    FROM unnest(undodb._with_users(redefined)) node, undodb._dependents(node)
    JOIN pg_policy p ON classid = 'pg_policy'::regclass AND p.oid = objid
  LOOP
    snapshot := jsonb_set(snapshot, place, '"redefined"', false);
  END LOOP;
  RETURN snapshot;
END $$;

-- PUBLIC, and each role that may be able to do more than PUBLIC can, though not everything.
CREATE OR REPLACE FUNCTION undodb._roles_to_check(snapshot jsonb) RETURNS oid[]
LANGUAGE sql STABLE AS $$
  SELECT 0::oid || ARRAY(
    SELECT oid FROM pg_roles
    WHERE NOT rolsuper AND rolname <> 'pg_database_owner' AND (
      oid::bigint IN (SELECT jsonb_path_query(snapshot, path)::bigint FROM unnest(
        ARRAY['$.*.owner', 'strict $.*.grants[*][0]', '$.*.schema_users[*]', '$.*.policies.*.roles[*]']::jsonpath[]) path)
      OR (oid >= 16384 AND (rolbypassrls OR oid IN (SELECT member FROM pg_auth_members)))))
$$;

-- Where that cannot be seen, it counts as having some.
CREATE OR REPLACE FUNCTION undodb._has_rows(rel oid) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  kind "char" := (SELECT relkind FROM pg_class WHERE oid = rel);
BEGIN
  IF kind = 'f' OR rel < 16384 OR undodb._is_elsewhere(rel) THEN
    RETURN true;
  ELSIF pg_relation_size(rel) = 0 THEN
    RETURN false;
  END IF;
  RETURN undodb._keeps_one_snapshot() OR EXISTS (SELECT FROM undodb._as_owner(rel, format(
    'SELECT 0::pg_catalog.int8, NULL::pg_catalog.text FROM ONLY %s LIMIT 1', rel::regclass)));
EXCEPTION WHEN insufficient_privilege OR SQLSTATE 'UDX01' THEN
  RETURN true;
END $$;

CREATE OR REPLACE FUNCTION undodb._new_ways(before jsonb, after jsonb, changed bigint[])
RETURNS TABLE (role_id oid, entered bigint, rel bigint, privilege text, door bigint)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
  starts bigint[] := undodb._with_users(changed);
  graph jsonb := undodb._use_graph(starts);
  roles oid[] := undodb._roles_to_check(after);
  -- Earlier, the same rows may have been within reach by anything on the way, or by a child or a parent.
  earlier_starts bigint[] := ARRAY(
    SELECT node::bigint FROM jsonb_object_keys(graph) node
    UNION
    SELECT relid::bigint FROM jsonb_object_keys(graph) node, undodb._shown_tables(after, node::bigint) shown,
                              undodb._with_ancestors(greatest(shown, 0)::oid));
BEGIN
  RETURN QUERY
  WITH earlier AS MATERIALIZED (SELECT * FROM undodb._ways(before, graph, earlier_starts, roles))
  SELECT role_id, entered, rel, privilege, door FROM undodb._ways(after, graph, starts, roles) now
  WHERE before ? rel::text AND (before -> rel::text ->> 'was_empty')::boolean IS NOT TRUE AND NOT EXISTS (
    SELECT FROM earlier
    WHERE (earlier.role_id, earlier.rel, earlier.privilege) = (now.role_id, now.rel, now.privilege)
      AND (earlier.column_number IS NULL OR earlier.column_number = now.column_number) AND now.conditions @> earlier.conditions);
END $$;

-- A sentence for each table that has been opened since the snapshot was taken.
CREATE OR REPLACE FUNCTION undodb._opened_since(snapshot jsonb, named name[]) RETURNS text[]
LANGUAGE plpgsql SET jit = off SET enable_seqscan = on AS $$
DECLARE
  after jsonb := undodb._access_snapshot(named, snapshot);
  before jsonb;
  changed bigint[];
BEGIN
  IF after = snapshot THEN
    RETURN '{}';
  END IF;
  before := undodb._carried_over(snapshot, after);
  after := undodb._with_changed_policies(after, ARRAY(
    SELECT key::bigint FROM jsonb_each(after)
    WHERE value ? 'is_definer' AND NOT before ? key
      AND (snapshot ? key OR value ->> 'name' IN (SELECT was ->> 'name' FROM jsonb_each(snapshot) earlier (node, was)))));
  changed := ARRAY(SELECT key::bigint FROM jsonb_each(after)
                   WHERE coalesce(value <> before -> key, value ?| '{is_definer,children}'));
  IF changed = '{}' THEN
    RETURN '{}';
  END IF;
  RETURN ARRAY(
    WITH ways AS MATERIALIZED (SELECT * FROM undodb._new_ways(before, after, changed)),
    tables AS MATERIALIZED (SELECT rel, undodb._has_rows(rel::oid) AS has_rows FROM ways GROUP BY rel),
    opened AS (
      SELECT after -> entered::text ->> 'name' AS name, after -> door::text ->> 'name' AS through, privilege,
             CASE role_id WHEN 0 THEN 'PUBLIC' ELSE role_id::regrole::text END AS role_name
      FROM ways JOIN tables USING (rel) WHERE has_rows)
    SELECT format('it opens existing rows of %s to %s (%s%s)', name, string_agg(DISTINCT role_name, ', '),
                  string_agg(DISTINCT privilege, ', '), ' through ' || string_agg(DISTINCT through, ', '))
    FROM opened GROUP BY name ORDER BY name);
END $$;
