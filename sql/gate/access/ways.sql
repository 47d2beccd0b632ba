-- Every way in which a role can read, change or remove a table's rows, according to one snapshot.

-- The predefined role that has the privilege everywhere, as a list.
CREATE OR REPLACE FUNCTION undodb._granted_everywhere(privilege text) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN privilege = 'SELECT' THEN jsonb_build_array('pg_read_all_data'::regrole::bigint)
              WHEN privilege IN ('UPDATE', 'DELETE') THEN jsonb_build_array('pg_write_all_data'::regrole::bigint) ELSE '[]' END
$$;

-- The columns on which the role has the privilege. A NULL stands for all of them.
CREATE OR REPLACE FUNCTION undodb._granted_columns(entry jsonb, role_id oid, privilege text) RETURNS SETOF int
LANGUAGE plpgsql STABLE STRICT ROWS 1 AS $$
BEGIN
  IF undodb._is_among(role_id, undodb._granted_everywhere(privilege) || (entry -> 'owner')) THEN
    RETURN NEXT NULL;
  ELSE
    RETURN QUERY SELECT DISTINCT (one ->> 2)::int FROM jsonb_array_elements(entry -> 'grants') one
    WHERE CASE WHEN one ->> 1 = privilege THEN undodb._is_among(role_id, jsonb_build_array(one -> 0)) END;
  END IF;
END $$;

-- Walks from the "starts" through the "graph" of _use_graph. Privileges are checked for one role, and code runs as
-- another, since a view lends its owner's privileges and not its owner's name. "doors" are the first and the last
-- view or function that lent any.
CREATE OR REPLACE FUNCTION undodb._paths(snapshot jsonb, graph jsonb, starts bigint[], roles oid[])
RETURNS TABLE (role_id oid, node bigint, privilege text, checked_for oid, runs_as oid, doors bigint[])
LANGUAGE sql STABLE AS $$
  WITH RECURSIVE paths (role_id, node, privilege, checked_for, runs_as, doors) AS (
    SELECT role_id, node, privilege, role_id, role_id, '{}'::bigint[]
    FROM unnest(starts) node, unnest(roles) role_id,
         unnest(CASE WHEN node > 0 THEN '{SELECT,UPDATE,DELETE,TRUNCATE}'
                     WHEN snapshot -> node::text @> '{"is_definer": true}' THEN '{EXECUTE}' END::text[]) privilege
    WHERE undodb._is_among(role_id, undodb._granted_everywhere(privilege) || (snapshot -> node::text -> 'schema_users'))
    UNION
    SELECT p.role_id, u.node, u.privilege, CASE WHEN u.node > 0 THEN coalesce(lender, next.runs_as) ELSE next.runs_as END,
           next.runs_as, CASE WHEN lender IS NULL THEN p.doors ELSE ARRAY[coalesce(p.doors[1], p.node), p.node] END
    FROM paths p, LATERAL (SELECT snapshot -> p.node::text) here (entry),
         LATERAL (SELECT CASE WHEN entry @> '{"is_definer": true}' THEN (entry ->> 'owner')::oid END) definer (lender),
         LATERAL (SELECT coalesce(CASE WHEN p.node < 0 THEN lender END, p.runs_as)) next (runs_as),
         jsonb_to_recordset(graph -> p.node::text) u (held text, node bigint, privilege text)
    WHERE u.held = p.privilege AND EXISTS (SELECT FROM undodb._granted_columns(entry, p.checked_for, p.privilege)))
  SELECT * FROM paths
$$;

-- The table, and each partition or inheritance child whose rows it shows.
CREATE OR REPLACE FUNCTION undodb._shown_tables(snapshot jsonb, node bigint) RETURNS SETOF bigint
LANGUAGE sql IMMUTABLE AS $$
  WITH RECURSIVE tree (member) AS (
    SELECT node
    UNION
    SELECT jsonb_array_elements_text(snapshot -> member::text -> 'children')::bigint FROM tree)
  SELECT member FROM tree
$$;

-- "entered" is the table that is named, and "rel" the one that holds the rows. A door counts as a condition.
CREATE OR REPLACE FUNCTION undodb._ways(snapshot jsonb, graph jsonb, starts bigint[], roles oid[])
RETURNS TABLE (role_id oid, entered bigint, rel bigint, privilege text, column_number int, door bigint, conditions jsonb)
LANGUAGE sql STABLE AS $$
  WITH granted AS MATERIALIZED (
    SELECT p.*, column_number, undodb._row_filter(entry, p.checked_for, p.privilege) AS filter
    FROM undodb._paths(snapshot, graph, starts, roles) p, LATERAL (SELECT snapshot -> p.node::text) here (entry),
         undodb._granted_columns(entry, p.checked_for, p.privilege) column_number
    WHERE NOT entry ? 'is_definer'),
  filters AS MATERIALIZED (SELECT filter, undodb._alternatives(filter) AS alternatives FROM granted GROUP BY filter)
  -- A condition such as owner = current_user means other rows when it runs as another role.
  SELECT g.role_id, g.node, rel, g.privilege, g.column_number, g.doors[1],
         to_jsonb(g.doors) || to_jsonb(ARRAY(SELECT format('%s: %s', g.runs_as, one) FROM jsonb_array_elements_text(alternative) one))
  FROM granted g JOIN filters USING (filter), jsonb_array_elements(alternatives) alternative,
       undodb._shown_tables(snapshot, g.node) rel
$$;
