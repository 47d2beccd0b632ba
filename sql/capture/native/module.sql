-- The extension undodb_native, which holds the C recorder. It is in a database only while that recorder is in use, since
-- a restore and pg_upgrade need the module for it.

-- See PROTOCOL in native/native.h.
CREATE OR REPLACE FUNCTION undodb._wanted_protocol() RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT 1 $$;

CREATE OR REPLACE FUNCTION undodb._wants_native() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT undodb._native_recorder() <> 0 AND undodb._policy('recorder') = 'native'
$$;

CREATE OR REPLACE FUNCTION undodb._does_not_load(cause text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT 'its module does not load (' || cause || '). On the server, run: undodb extension --native'
$$;

-- Tries the module of a database that has the extension. Returns what is wrong with it, or NULL.
CREATE OR REPLACE FUNCTION undodb._module_fault() RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  protocol int;
BEGIN
  EXECUTE format('SELECT %s()', to_regproc('undodb._native_protocol')) INTO protocol;
  RETURN CASE WHEN protocol <> undodb._wanted_protocol() THEN undodb._does_not_load('it is from another release') END;
EXCEPTION WHEN undefined_file OR undefined_function OR internal_error THEN
  RETURN undodb._does_not_load(SQLERRM);
END $$;

-- Adds the extension and tries it. Returns why it cannot be used, or NULL.
CREATE OR REPLACE FUNCTION undodb._load_native() RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN
    RETURN 'it does not work on a Citus cluster';
  ELSIF undodb._native_recorder() = 0 THEN
    IF NOT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'undodb_native') THEN
      RETURN 'this server does not have the module. On the server, run: undodb extension --native';
    END IF;
    PERFORM undodb._own_ddl('CREATE EXTENSION undodb_native');
  END IF;
  RETURN undodb._module_fault();
EXCEPTION
  WHEN undefined_file OR undefined_function OR internal_error THEN
    RETURN undodb._does_not_load(SQLERRM);
  WHEN insufficient_privilege THEN
    RETURN format('%s, who installed undodb, may not add its extension. As a superuser, run: CREATE EXTENSION undodb_native',
                  undodb._installer()::regrole);
END $$;

-- For an install, which may follow a restore or a failover to a server that lacks the module.
CREATE OR REPLACE FUNCTION undodb._fall_back_without_native() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  obstacle text := CASE WHEN undodb._policy('recorder') = 'native' THEN undodb._load_native() END;
BEGIN
  IF obstacle IS NOT NULL THEN
    DELETE FROM undodb.settings WHERE name = 'recorder';
    RAISE WARNING 'The SQL recorder takes over from the native one, because %. Then run: undodb policy recorder native', obstacle;
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._drop_unused_native() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._own_ddl('DROP EXTENSION undodb_native') FROM pg_extension
  WHERE extname = 'undodb_native' AND pg_has_role(extowner, 'USAGE') AND NOT undodb._wants_native()
    AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgfoid = (SELECT undodb._native_recorder()));
END $$;
