-- Takes the install lock, checks what is there, and becomes the role that owns it.
DO $$
DECLARE
  schema_owner oid;
  found_format int := 0;
BEGIN
  PERFORM pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('undodb install', 0));
  PERFORM pg_catalog.set_config('undodb.outer', pg_catalog.jsonb_object_agg(name, pg_catalog.current_setting(name, true))::text, true)
  FROM pg_catalog.unnest('{role,search_path,check_function_bodies,lock_timeout,undodb.own_ddl}'::text[]) name;
  PERFORM pg_catalog.set_config('undodb.path', pg_catalog.current_schemas(true)::text, true);
  SET LOCAL search_path = pg_catalog, pg_temp;
  SET LOCAL check_function_bodies = off;
  SET LOCAL undodb.own_ddl = 'on';
  IF current_setting('lock_timeout') = '0' THEN
    SET LOCAL lock_timeout = '10s';
  END IF;
  IF current_setting('server_version_num')::int < 140000 THEN
    RAISE feature_not_supported USING MESSAGE = 'undodb needs Postgres 14 or later. Upgrade the server.';
  END IF;

  SELECT nspowner INTO schema_owner FROM pg_namespace WHERE nspname = 'undodb';
  IF NOT FOUND THEN
    IF NOT has_database_privilege(current_database(), 'CREATE') THEN
      RAISE insufficient_privilege USING MESSAGE = format(
        '%I may not create a schema in this database. Connect as the database''s owner.', current_user);
    END IF;
    CREATE SCHEMA undodb;
  ELSIF NOT pg_has_role(schema_owner, 'MEMBER') THEN
    RAISE insufficient_privilege USING MESSAGE = format(
      'The schema undodb belongs to %s. Connect as that role, or as a superuser.', schema_owner::regrole);
  ELSE
    -- A function that a superuser added here would lend its rights to the schema's owner.
    PERFORM set_config('role', pg_get_userbyid(schema_owner), true);
    IF to_regproc('undodb._format_version') IS NOT NULL THEN
      found_format := undodb._format_version();
    ELSIF EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'undodb'::regnamespace
                    AND deptype = 'n' AND classid <> 'pg_extension'::regclass) THEN
      RAISE duplicate_schema USING MESSAGE = 'A schema named undodb exists, and holds something else. Rename it, then install.';
    END IF;
  END IF;

  IF found_format > /* format */ THEN
    RAISE SQLSTATE 'UD008' USING MESSAGE = format(
      'This database has undodb %s, which is newer than this package. Upgrade the package.', undodb._version());
  END IF;
  PERFORM set_config('undodb.found_format', found_format::text, true);
  -- Replacing a function gives its catalog row a new version, by which the install later tells the stale ones.
  PERFORM set_config('undodb.found_functions', ARRAY(
    SELECT concat(oid, ctid, xmin) FROM pg_proc WHERE pronamespace = 'undodb'::regnamespace)::text, true);
END $$;
