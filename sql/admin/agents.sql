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

-- The privileges on a relation that would let a role change something with no record of it.
CREATE OR REPLACE FUNCTION undodb._unrecorded_privileges(rel oid) RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN relkind = 'S' THEN '{UPDATE}'
              WHEN relkind IN ('v', 'm') OR undodb._is_recorded(rel) OR undodb._is_allowed_table(rel) THEN '{TRIGGER}'
              ELSE '{INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER}' END::text[]
  FROM pg_class WHERE oid = rel
$$;

-- Those that the role has, by any grant.
CREATE OR REPLACE FUNCTION undodb._open_doors(role_name text) RETURNS TABLE (rel oid, privilege text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
  reachable oid[] := ARRAY(SELECT oid FROM undodb._roles_within_reach(role_name));
BEGIN
  RETURN QUERY
  SELECT c.oid, p FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, unnest(undodb._unrecorded_privileges(c.oid)) p
  WHERE c.relkind IN ('r', 'p', 'f', 'v', 'S') AND undodb._is_user_schema(n.nspname) AND EXISTS (
    SELECT FROM unnest(reachable) r WHERE CASE
      WHEN c.relkind = 'S' THEN has_sequence_privilege(r, c.oid, 'UPDATE')
      WHEN p IN ('INSERT', 'UPDATE') THEN has_any_column_privilege(r, c.oid, p)
      ELSE has_table_privilege(r, c.oid, p) END)
  ORDER BY 1, 2;
END $$;

CREATE OR REPLACE FUNCTION undodb._revoke_writes(role_name text, rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._can_act_as_owner(rel) AND EXISTS (SELECT FROM pg_roles WHERE rolname::text = role_name) THEN
    EXECUTE format('REVOKE %s ON %s FROM %I CASCADE', array_to_string(undodb._unrecorded_privileges(rel), ', '),
                   rel::regclass, role_name);
  END IF;
END $$;

-- Lets the role read and write every recorded table, and draw from the sequences that their defaults use.
CREATE OR REPLACE FUNCTION undodb._grant_recorded(role_name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  command text;
BEGIN
  FOR command IN
    WITH granted AS (
      SELECT oid, relnamespace FROM undodb._user_tables() WHERE undodb._is_recorded(oid) AND undodb._can_act_as_owner(oid))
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
    EXECUTE command;
  END LOOP;
END $$;

-- With "grant_tables" NULL, a role that has no table privileges yet gets them, and any other keeps its own.
CREATE OR REPLACE FUNCTION undodb.add_agent(role_name text, grant_tables boolean DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  obstacle text;
BEGIN
  PERFORM undodb._require_installer('add an agent role');
  PERFORM undodb._set_kind(role_name, 'agent', true);
  obstacle := undodb._why_unconfinable(role_name);
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._fail('UD005', format('%I cannot be confined: %s. Take that away, or give the agent a new role.', role_name, obstacle));
  END IF;
  IF coalesce(grant_tables, NOT EXISTS (
       SELECT FROM undodb._user_tables() t, aclexplode(t.relacl) acl
       WHERE acl.grantee IN (SELECT oid FROM undodb._roles_within_reach(role_name)))) THEN
    PERFORM undodb._grant_recorded(role_name);
  END IF;
  PERFORM undodb._revoke_writes(role_name, rel) FROM (SELECT DISTINCT rel FROM undodb._open_doors(role_name)) doors;
  SELECT format('%s on %s', privilege, rel::regclass) INTO obstacle FROM undodb._open_doors(role_name) LIMIT 1;
  IF FOUND THEN
    PERFORM undodb._fail('UD005', format('%I cannot be confined: it has %s, which is not recorded, through PUBLIC or another role. '
                                         'Revoke that, or run undodb track or undodb allow table.', role_name, obstacle));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb.remove_agent(role_name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._require_installer('remove an agent role');
  SELECT undodb._set_kind(role_name, 'agent', false);
$$;
