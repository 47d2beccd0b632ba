-- Which views and functions lead to which others, and to which tables. Nodes are as in snapshot.sql.
--
-- Postgres keeps no dependencies for a function's body, so its words are taken for names. That errs toward asking.

CREATE OR REPLACE FUNCTION undodb._uses_of_function(function_id oid) RETURNS TABLE (node bigint, privilege text)
LANGUAGE sql STABLE AS $$
  WITH parts AS (
    SELECT n, undodb._name_in_code(m[1]) AS qualifier, undodb._name_in_code(coalesce(m[2], ',')) AS word
    FROM pg_proc, regexp_matches(coalesce(pg_get_function_sqlbody(oid), prosrc),
                                 $re$(?:(\w+|"[^"']+")\s*\.\s*)?(\w+|"[^"']+")|,$re$, 'g') WITH ORDINALITY found (m, n)
    WHERE oid = function_id),
  words AS (
    SELECT qualifier, word, concat(lag(word, 2) OVER in_order, ' ', lag(word) OVER in_order) AS lead_in,
           bool_or(word = 'conflict') OVER () AS may_upsert
    FROM parts WHERE word <> 'only' WINDOW in_order AS (ORDER BY n))
  SELECT c.oid::bigint, needed
  FROM words JOIN pg_class c ON relname = word AND relkind IN ('r', 'p', 'f', 'v', 'm')
  JOIN pg_namespace s ON s.oid = relnamespace AND nspname = coalesce(qualifier, nspname),
  unnest(CASE WHEN lead_in = 'delete from' THEN '{DELETE}'
              WHEN lead_in ~ '(^| )truncate( table)?$' THEN '{TRUNCATE}'
              WHEN lead_in = 'merge into' THEN '{UPDATE,DELETE}'
              WHEN lead_in ~ ' update$' OR (lead_in = 'insert into' AND may_upsert) THEN '{UPDATE}'
              WHEN lead_in ~ ' (from|join|using|table|,)$' THEN '{SELECT}' END::text[]) needed
  UNION
  SELECT -p.oid::bigint, 'EXECUTE' FROM words JOIN pg_proc p ON proname = word AND p.oid >= 16384
  JOIN pg_namespace s ON s.oid = pronamespace AND nspname = coalesce(qualifier, nspname)
  UNION  -- SQL that is put together may name any table.
  SELECT oid::bigint, 'SELECT' FROM pg_class
  WHERE oid >= 16384 AND relkind IN ('r', 'p', 'f') AND EXISTS (SELECT FROM words WHERE word = 'execute')
$$;

CREATE OR REPLACE FUNCTION undodb._name_in_code(written text) RETURNS name
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN starts_with(written, '"') THEN btrim(written, '"') ELSE lower(written COLLATE "C") END::name
$$;

-- What using the node with the privilege "held" does to other nodes.
CREATE OR REPLACE FUNCTION undodb._uses(used bigint) RETURNS TABLE (held text, node bigint, privilege text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF used < 0 THEN
    RETURN QUERY SELECT 'EXECUTE', * FROM undodb._uses_of_function((-used)::oid);
    RETURN;
  END IF;
  -- The query's tree is read, since pg_depend leaves out the catalogs.
  RETURN QUERY
  SELECT passed.name, m[1]::bigint, passed.name
  FROM pg_rewrite, regexp_matches(ev_action::text, ':relid ([0-9]+)', 'g') m,
       (VALUES ('SELECT', 0), ('UPDATE', 4), ('DELETE', 16)) passed (name, bit)
  WHERE ev_class = used::oid AND ev_type = '1' AND m[1]::bigint <> used
    AND (SELECT pg_relation_is_updatable(used::oid, true)) & passed.bit = passed.bit
  UNION
  SELECT 'SELECT', -called::bigint, 'EXECUTE' FROM pg_rewrite, undodb._functions_in(ev_action::text) called
  WHERE ev_class = used::oid AND ev_type = '1' AND called >= 16384;
END $$;

CREATE OR REPLACE FUNCTION undodb._node(class oid, id oid) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE class WHEN 'pg_class'::regclass THEN id::bigint WHEN 'pg_proc'::regclass THEN -id::bigint END
$$;

-- The rows of pg_depend by which something rests on the node.
CREATE OR REPLACE FUNCTION undodb._dependents(node bigint) RETURNS SETOF pg_depend
LANGUAGE sql STABLE AS $$
  SELECT * FROM pg_depend
  WHERE refclassid = CASE WHEN node < 0 THEN 'pg_proc' ELSE 'pg_class' END::regclass AND refobjid = abs(node)::oid AND deptype = 'n'
$$;

CREATE OR REPLACE FUNCTION undodb._functions_naming(wanted name) RETURNS SETOF bigint
LANGUAGE sql STABLE AS $$
  SELECT -oid::bigint FROM pg_proc
  WHERE oid >= 16384 AND probin IS NULL AND pronamespace <> 'undodb'::regnamespace
    AND CASE WHEN strpos(lower(prosrc), lower(wanted::text COLLATE "default")) > 0
             THEN prosrc ~* format($re$(?<!\w)%s(?!\w)$re$, regexp_replace(wanted, $re$\W$re$, '.', 'g')) END
$$;

-- These nodes, with every view, function and parent table that may lead to one of them.
CREATE OR REPLACE FUNCTION undodb._with_users(nodes bigint[]) RETURNS bigint[]
LANGUAGE sql STABLE AS $$
  WITH RECURSIVE found (node) AS (
    SELECT unnest(nodes)
    UNION
    SELECT user_node FROM found, LATERAL (
      SELECT coalesce(r.ev_class::bigint, undodb._node(classid, objid)) FROM undodb._dependents(node)
      LEFT JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid AND ev_type = '1'
      WHERE r.oid IS NOT NULL OR classid = 'pg_proc'::regclass
      UNION ALL
      SELECT inhparent::bigint FROM pg_inherits WHERE node > 0 AND inhrelid = abs(node)::oid
      UNION ALL
      SELECT undodb._functions_naming(CASE WHEN node < 0 THEN (SELECT proname FROM pg_proc WHERE oid = abs(node)::oid)
                                           ELSE (SELECT relname FROM pg_class WHERE oid = abs(node)::oid) END)) users (user_node))
  SELECT ARRAY(SELECT node FROM found)
$$;

-- node -> its uses, for these nodes and all that they lead to.
CREATE OR REPLACE FUNCTION undodb._use_graph(nodes bigint[]) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  WITH RECURSIVE found (node) AS (SELECT unnest(nodes) UNION SELECT u.node FROM found, undodb._uses(found.node) u)
  SELECT jsonb_object_agg(node, ARRAY(SELECT to_jsonb(u) FROM undodb._uses(found.node) u)) FROM found
$$;

-- The tables whose triggers, defaults, checks, rules or policies may call a function of this name.
CREATE OR REPLACE FUNCTION undodb._tables_calling(wanted name) RETURNS SETOF oid
LANGUAGE sql STABLE AS $$
  SELECT DISTINCT owning.refobjid
  FROM unnest(undodb._with_users(ARRAY(SELECT -oid::bigint FROM pg_proc WHERE proname = wanted
                                       UNION SELECT undodb._functions_naming(wanted)))) node,
       undodb._dependents(node) hook
  JOIN pg_depend owning ON (owning.classid, owning.objid) = (hook.classid, hook.objid)
  WHERE node < 0 AND owning.refclassid = 'pg_class'::regclass AND owning.deptype = 'a'
$$;
