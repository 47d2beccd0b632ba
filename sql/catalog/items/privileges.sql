-- Privileges and default privileges.

CREATE OR REPLACE FUNCTION undodb._grantee(role_id oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE role_id WHEN 0 THEN 'PUBLIC' ELSE role_id::regrole::text END
$$;

-- Each command is: prefix, GRANT, a privilege, target, TO and a role. The order of the grants is kept, since pg_dump
-- shows it. The definition leaves out who granted them: a restore grants all as the owner.
CREATE OR REPLACE FUNCTION undodb._granting(acl aclitem[], owner oid, prefix text, target text,
                                          OUT sql text, OUT traits jsonb)
LANGUAGE plpgsql STABLE AS $$
BEGIN
  SELECT coalesce(string_agg(concat(prefix, 'GRANT ', privilege_type, ' ', target, ' TO ', role_name,
                                    CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '; '), ''),
         jsonb_build_object(
           'definition', coalesce(string_agg(DISTINCT concat_ws(' ', role_name, privilege_type, is_grantable), ', '), ''),
           'grantees', string_agg(DISTINCT role_name, ', '),
           'caveat', CASE WHEN bool_or(grantor <> owner) THEN 'the owner would grant what another role has granted' END)
  INTO sql, traits
  FROM (SELECT *, undodb._grantee(grantee) AS role_name FROM aclexplode(nullif(acl, '{}'))) granted;
END $$;

CREATE OR REPLACE FUNCTION undodb._privileges_item(key text, object text, granted text, owner oid, acl aclitem[],
                                                   acl_kind "char") RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  grants record := undodb._granting(coalesce(acl, acldefault(acl_kind, owner)), owner, '', 'ON ' || granted);
BEGIN
  RETURN undodb._item('privileges on', key, object, 90, grants.sql, NULL, grants.traits || jsonb_build_object(
    'granted', granted, 'is_default', acl IS NULL, 'is_incidental', true, 'by_installer', true));
END $$;

CREATE OR REPLACE FUNCTION undodb._column_privileges_items(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT undodb._item('privileges on column', c.oid || '/' || attnum, format('%s.%I', c.oid::regclass, attname), 91, sql,
                      format('REVOKE ALL %s FROM %s', target, traits ->> 'grantees'),
                      traits || jsonb_build_object('is_incidental', true, 'by_installer', true, 'writer', xmin))
  FROM pg_attribute, format('(%I) ON %s', attname, c.oid::regclass) target, undodb._granting(attacl, c.relowner, '', target)
  WHERE attrelid = c.oid AND attacl <> '{}' AND NOT attisdropped;
END $$;

-- Those of one schema add to the general ones. The general ones, of "schema" 0, replace what Postgres grants by itself.
CREATE OR REPLACE FUNCTION undodb._default_privileges_items(schema_id oid) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT undodb._item('default privileges', concat_ws('/', schema_id, defaclrole, defaclobjtype),
                      concat('of ', defaclrole::regrole, ' on ', objects, ' in ' || place), 95,
                      concat(revoking || (usual.traits ->> 'grantees') || '; ', present.sql),
                      concat(revoking || (present.traits ->> 'grantees') || '; ', usual.sql),
                      jsonb_build_object('definition', present.traits -> 'definition', 'writer', d.xmin))
  FROM pg_default_acl d, LATERAL (VALUES (
         'SCHEMA ' || nullif(schema_id, 0)::regnamespace,
         CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS' WHEN 'T' THEN 'TYPES'
                            WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END)) named (place, objects),
       concat('ALTER DEFAULT PRIVILEGES FOR ROLE ', defaclrole::regrole, ' IN ' || place, ' ') command,
       format('%sREVOKE ALL ON %s FROM ', command, objects) revoking,
       undodb._granting(defaclacl, defaclrole, command, 'ON ' || objects) present,
       undodb._granting(CASE WHEN schema_id = 0 THEN acldefault(translate(defaclobjtype::text, 'S', 's')::"char", defaclrole) END,
                      defaclrole, command, 'ON ' || objects) usual
  WHERE defaclnamespace = schema_id;
END $$;
