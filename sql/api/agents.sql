-- Agent roles: login roles that the database itself confines, whatever client they use.

-- The roles whose rights this one has, or can take with SET ROLE.
CREATE OR REPLACE FUNCTION undodb._roles_within_reach(role_name text) RETURNS SETOF pg_roles
LANGUAGE sql STABLE AS $$
  SELECT r.* FROM pg_roles me JOIN pg_roles r ON pg_has_role(me.oid, r.oid, 'MEMBER')
  WHERE me.rolname::text = role_name ORDER BY r.oid <> me.oid, r.rolname
$$;

-- What would let the role get round the recorder, or NULL.
CREATE OR REPLACE FUNCTION undodb._why_unconfinable(role_name text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN rolname::text = role_name THEN 'it ' ELSE format('it is a member of %I, which ', rolname) END || power
  FROM undodb._roles_within_reach(role_name) r, LATERAL (SELECT CASE
    WHEN rolsuper THEN 'is a superuser'
    WHEN undodb._is_operator(rolname) THEN 'is an operator'
    WHEN rolcreaterole THEN 'has CREATEROLE'
    WHEN rolreplication THEN 'has REPLICATION'
    WHEN rolname IN ('pg_write_all_data', 'pg_read_all_data', 'pg_read_server_files', 'pg_write_server_files',
                     'pg_execute_server_program') THEN 'reaches undodb''s own tables'
    WHEN r.oid = (SELECT datdba FROM pg_database WHERE datname = current_database()) THEN 'owns the database'
    ELSE (SELECT format('owns the %s %s', o.type, o.identity)
          FROM pg_shdepend d, pg_identify_object(d.classid, d.objid, 0) o
          WHERE d.dbid = (SELECT oid FROM pg_database WHERE datname = current_database()) AND d.refobjid = r.oid
            AND d.deptype = 'o' AND coalesce(o.schema, '') !~ '^pg_(toast_)?temp' LIMIT 1)
  END) powers (power)
  WHERE power IS NOT NULL LIMIT 1
$$;

-- Whether all that a write to the relation changes is recorded, or was declared harmless. A view passes the
-- write on with its owner's rights, so it is judged by every table under it.
CREATE OR REPLACE FUNCTION undodb._is_safe_to_write(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN undodb._is_allowed_table(rel) OR NOT EXISTS (
    WITH RECURSIVE reached (relid) AS (
      SELECT rel
      UNION
      SELECT d.refobjid FROM reached JOIN pg_class v ON v.oid = relid AND v.relkind = 'v' JOIN pg_rewrite w ON w.ev_class = v.oid
      JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = w.oid AND d.refclassid = 'pg_class'::regclass)
    SELECT FROM reached JOIN pg_class c ON c.oid = relid, undodb._with_partitions(c.oid) part
    WHERE CASE WHEN c.relkind NOT IN ('r', 'p', 'f') OR undodb._is_allowed_table(part) THEN false
               -- A parent records what it passes on to a new partition, but not to a foreign one.
               ELSE NOT undodb._is_recorded(c.oid) OR (SELECT relkind = 'f' FROM pg_class WHERE oid = part) END);
END $$;

-- The privileges, by any grant, that let the role change something with no record of it, and that nobody has allowed.
CREATE OR REPLACE FUNCTION undodb._open_doors(role_name text) RETURNS TABLE (rel oid, privilege text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
  reachable oid[] := ARRAY(SELECT oid FROM undodb._roles_within_reach(role_name));
BEGIN
  RETURN QUERY
  WITH held AS MATERIALIZED (
    SELECT c.oid, c.relkind, array_agg(p) AS privileges
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, unnest('{INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER}'::text[]) p
    WHERE c.relkind IN ('r', 'p', 'f', 'v', 'S')
      AND (undodb._is_user_schema(n.nspname) OR n.nspname = 'undodb') AND EXISTS (
        SELECT FROM unnest(reachable) r WHERE CASE
          WHEN c.relkind = 'S' THEN p = 'UPDATE' AND has_sequence_privilege(r, c.oid, 'UPDATE')
          WHEN p IN ('INSERT', 'UPDATE') THEN has_any_column_privilege(r, c.oid, p)
          ELSE has_table_privilege(r, c.oid, p) END)
    GROUP BY c.oid, c.relkind)
  SELECT h.oid, p FROM held h, undodb._is_safe_to_write(h.oid) is_safe, unnest(h.privileges) p
  WHERE CASE WHEN h.relkind = 'S' THEN NOT undodb._is_allowed_table(h.oid)
             WHEN p = 'TRIGGER' THEN undodb._can_act_as_owner(h.oid) OR NOT undodb._is_allowed_table(h.oid)
             ELSE NOT is_safe END
  ORDER BY 1, 2;
END $$;

-- Takes back those that were granted to the role itself. That is no action, or a rewind would give them back.
CREATE OR REPLACE FUNCTION undodb._close_doors(role_name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  command text;
BEGIN
  FOR command IN
    SELECT format('REVOKE %s ON %s FROM %I CASCADE', string_agg(privilege, ', '), rel::regclass, role_name)
    FROM undodb._open_doors(role_name) WHERE undodb._can_act_as_owner(rel) GROUP BY rel
  LOOP
    PERFORM undodb._own_ddl(command);
  END LOOP;
END $$;

-- Where the role may create objects, whose code others might then run, or NULL.
CREATE OR REPLACE FUNCTION undodb._may_create_in(role_name text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('SCHEMA %I', nspname) FROM undodb._roles_within_reach(role_name) r, pg_namespace n
  WHERE undodb._is_user_schema(nspname) AND has_schema_privilege(r.oid, n.oid, 'CREATE')
  UNION ALL
  SELECT format('DATABASE %I', current_database()) FROM undodb._roles_within_reach(role_name) r
  WHERE has_database_privilege(r.oid, current_database(), 'CREATE')
  LIMIT 1
$$;

-- Whether someone has chosen what the role may use, be it one view or one column.
CREATE OR REPLACE FUNCTION undodb._has_grants(role_name text) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (
    SELECT FROM (SELECT oid, relacl FROM pg_class UNION ALL SELECT attrelid, attacl FROM pg_attribute) granted (rel, acl)
    JOIN pg_class c ON c.oid = rel JOIN pg_namespace n ON n.oid = c.relnamespace, aclexplode(acl)
    WHERE acl IS NOT NULL AND undodb._is_user_schema(n.nspname) AND grantee IN (SELECT oid FROM undodb._roles_within_reach(role_name)))
$$;

-- Lets the role read and write every recorded table, and draw from the sequences that their defaults use.
CREATE OR REPLACE FUNCTION undodb._grant_recorded(role_name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  command text;
BEGIN
  FOR command IN
    WITH granted AS (
      SELECT oid, relnamespace FROM undodb._user_tables() WHERE undodb._is_recorded(oid) AND undodb._can_act_as_owner(oid))
    SELECT format('GRANT CONNECT ON DATABASE %I TO %I', current_database(), role_name)
    WHERE NOT has_database_privilege(role_name, current_database(), 'CONNECT')
    UNION
    SELECT format('GRANT USAGE ON SCHEMA %s TO %I', relnamespace::regnamespace, role_name) FROM granted
    WHERE NOT has_schema_privilege(role_name, relnamespace, 'USAGE')
    UNION
    SELECT format('GRANT SELECT, INSERT, UPDATE, DELETE ON %s TO %I', oid::regclass, role_name) FROM granted
    UNION
    SELECT format('GRANT USAGE ON SEQUENCE %s TO %I', s.seqrelid::regclass, role_name)
    FROM granted JOIN pg_attrdef a ON a.adrelid = granted.oid
    JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = a.oid AND d.refclassid = 'pg_class'::regclass
    JOIN pg_sequence s ON s.seqrelid = d.refobjid WHERE undodb._can_act_as_owner(s.seqrelid)
  LOOP
    PERFORM undodb._own_ddl(command);
  END LOOP;
END $$;

-- Why the role can still write unrecorded, with the commands that would end that, or NULL. What a provider grants to
-- everyone does not count, since nobody else can take it back.
CREATE OR REPLACE FUNCTION undodb._why_unconfined(role_name text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('it has %s on %s, through PUBLIC or another role, and so could write unrecorded. ', privileges, rel::regclass)
         || CASE WHEN undodb._can_act_as_owner(rel) THEN 'Revoke that' ELSE format('Have %s revoke that', c.relowner::regrole) END
         || CASE WHEN privileges ~ 'TRIGGER' AND undodb._can_act_as_owner(rel) THEN '' ELSE concat(
              ', or run: undodb ', CASE WHEN undodb._why_untrackable(rel) IS NULL THEN 'track ' ELSE 'allow table ' END, rel::regclass) END
  FROM (SELECT rel, string_agg(privilege, ', ') AS privileges FROM undodb._open_doors(role_name)
        WHERE NOT undodb._is_providers(rel) GROUP BY rel ORDER BY rel LIMIT 1) door JOIN pg_class c ON c.oid = rel
$$;

CREATE OR REPLACE FUNCTION undodb._providers_doors_warning(role_name text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('The agent role %I can write unrecorded to %s, which the provider opens to everyone. To accept that, run '
                'undodb allow table on each.', role_name, string_agg(DISTINCT rel::regclass::text, ', '))
  FROM undodb._open_doors(role_name) WHERE undodb._is_providers(rel) HAVING count(*) > 0
$$;

-- A policy for PUBLIC usually tests a claim of the application's users, which the agent lacks.
CREATE OR REPLACE FUNCTION undodb._row_security_warning(role_name text) RETURNS text
LANGUAGE sql STABLE AS $$
  WITH hidden AS (
    SELECT t.oid::regclass::text AS name FROM undodb._user_tables() t JOIN pg_roles r ON r.rolname::text = role_name
    WHERE t.relrowsecurity AND NOT r.rolbypassrls AND has_any_column_privilege(r.oid, t.oid, 'SELECT') AND NOT EXISTS (
      SELECT FROM pg_policy p, unnest(p.polroles) grantee
      WHERE p.polrelid = t.oid AND p.polpermissive AND p.polcmd IN ('r', '*') AND CASE grantee
        WHEN 0 THEN pg_get_expr(p.polqual, p.polrelid) = 'true' ELSE pg_has_role(r.oid, grantee, 'USAGE') END))
  SELECT format('Row security is on for %s%s, with no policy for %I, so it may see no rows there. Give it one, such as: '
                'CREATE POLICY agent ON %s TO %3$I USING (true)', array_to_string((array_agg(name ORDER BY name))[:5], ', '),
                CASE WHEN count(*) > 5 THEN format(' and %s more', count(*) - 5) END, role_name, min(name))
  FROM hidden HAVING count(*) > 0
$$;

-- With "grant_tables" NULL, a role that has no table privileges yet gets them, and any other keeps its own.
CREATE OR REPLACE FUNCTION undodb.add_agent(role_name text, grant_tables boolean DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  obstacle text;
  warning text;
BEGIN
  PERFORM undodb._require_installer('add an agent role');
  PERFORM undodb._set_kind(role_name, 'agent', true);
  obstacle := undodb._why_unconfinable(role_name);
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._fail('UD005', format('%I cannot be confined: %s. Take that away, or give the agent a new role.', role_name, obstacle));
  END IF;
  IF coalesce(grant_tables, NOT undodb._has_grants(role_name)) THEN
    PERFORM undodb._grant_recorded(role_name);
  END IF;
  PERFORM undodb._close_doors(role_name);
  obstacle := undodb._why_unconfined(role_name);
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._fail('UD005', format('%I cannot be confined: %s', role_name, obstacle));
  END IF;
  FOREACH warning IN ARRAY array_remove(ARRAY[undodb._providers_doors_warning(role_name), undodb._row_security_warning(role_name)], NULL) LOOP
    RAISE WARNING '%', warning;
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION undodb.remove_agent(role_name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._require_installer('remove an agent role');
  SELECT undodb._set_kind(role_name, 'agent', false);
$$;
