-- Follows schema changes as they happen, where the installer may create event triggers.

-- pg_dump's scripts switch row security off; hardly anything else does.
CREATE OR REPLACE FUNCTION undodb._is_restoring() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT NOT current_setting('row_security')::boolean AND NOT current_setting('check_function_bodies')::boolean
$$;

-- undodb's own ALTER TABLE commands announce themselves, so that the event trigger does not recurse.
CREATE OR REPLACE FUNCTION undodb._own_ddl(command text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  outer_state text := coalesce(current_setting('undodb.own_ddl', true), '');
BEGIN
  PERFORM set_config('undodb.own_ddl', 'on', true);
  EXECUTE command;
  PERFORM set_config('undodb.own_ddl', outer_state, true);
END $$;

CREATE OR REPLACE FUNCTION undodb._after_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp /* pinned settings */ AS $$
DECLARE
  rel oid;
BEGIN
  -- A restore brings its own triggers, one ALTER TABLE at a time.
  IF (TG_TAG = 'ALTER TABLE' AND undodb._is_restoring()) OR current_setting('undodb.own_ddl', true) = 'on' THEN
    RETURN;
  END IF;
  FOR rel IN
    SELECT DISTINCT c.oid FROM pg_event_trigger_ddl_commands() d JOIN pg_class c ON c.oid = d.objid
    WHERE d.classid = 'pg_class'::regclass AND c.relkind IN ('r', 'p', 'f') AND undodb._is_user_schema(d.schema_name::name)
      AND c.relpersistence <> 't'
  LOOP
    BEGIN
      PERFORM undodb._cover_if_wanted(rel, false);
      PERFORM undodb._refresh_names(rel);
      PERFORM undodb._layout(rel, table_id) FROM undodb._table_id(rel) table_id WHERE table_id IS NOT NULL;
    EXCEPTION WHEN OTHERS THEN
      -- The application's migration must not fail because undodb is there.
      RAISE WARNING 'undodb could not track %: %. Run: undodb install', rel::regclass, SQLERRM;
    END;
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION undodb._follows_ddl() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_event_trigger WHERE evtfoid = 'undodb._after_ddl'::regproc AND evtenabled IN ('A', 'O'))
$$;

CREATE OR REPLACE FUNCTION undodb._create_event_triggers() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'undodb_after_ddl') THEN
    CREATE EVENT TRIGGER undodb_after_ddl ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA', 'ALTER TABLE',
                 'ALTER FOREIGN TABLE')
    EXECUTE FUNCTION undodb._after_ddl();
  END IF;
  ALTER EVENT TRIGGER undodb_after_ddl ENABLE ALWAYS;
EXCEPTION WHEN insufficient_privilege THEN
  NULL;  -- undodb.status() says what that leaves uncovered
END $$;
