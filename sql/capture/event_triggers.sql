-- Making and dropping the event triggers, where the installer may.

CREATE OR REPLACE FUNCTION undodb._follows_ddl() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_event_trigger WHERE evtfoid = 'undodb._after_ddl'::regproc AND evtenabled IN ('A', 'O'))
$$;

CREATE OR REPLACE FUNCTION undodb._saves_drops() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT count(*) = 3 AND NOT undodb._skips_event_triggers(coalesce(nullif(current_setting('role'), 'none'), session_user)::name)
  FROM pg_event_trigger
  WHERE evtfoid IN ('undodb._before_client_ddl'::regproc, 'undodb._after_client_drop'::regproc, 'undodb._after_client_ddl'::regproc)
    AND evtenabled IN ('A', 'O')
$$;

CREATE OR REPLACE FUNCTION undodb._drop_event_triggers() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  trigger_name name;
BEGIN
  FOR trigger_name IN
    SELECT evtname FROM pg_event_trigger JOIN pg_proc p ON p.oid = evtfoid WHERE p.pronamespace = 'undodb'::regnamespace
  LOOP
    EXECUTE format('DROP EVENT TRIGGER %I', trigger_name);
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION undodb._create_event_triggers() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._drop_event_triggers();
  CREATE EVENT TRIGGER undodb_after_ddl ON ddl_command_end
  WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA', 'ALTER TABLE',
               'ALTER FOREIGN TABLE')
  EXECUTE FUNCTION undodb._after_ddl();
  ALTER EVENT TRIGGER undodb_after_ddl ENABLE ALWAYS;
  CREATE EVENT TRIGGER undodb_after_trigger ON ddl_command_end WHEN TAG IN ('CREATE TRIGGER')
  EXECUTE FUNCTION undodb._after_trigger();
  CREATE EVENT TRIGGER undodb_before_rewrite ON table_rewrite EXECUTE FUNCTION undodb._before_rewrite();
  ALTER EVENT TRIGGER undodb_before_rewrite ENABLE ALWAYS;
  CREATE EVENT TRIGGER undodb_after_constraint_drop ON sql_drop WHEN TAG IN ('ALTER TABLE')
  EXECUTE FUNCTION undodb._after_constraint_drop();
  ALTER EVENT TRIGGER undodb_after_constraint_drop ENABLE ALWAYS;
  CREATE EVENT TRIGGER undodb_keep_objects ON sql_drop EXECUTE FUNCTION undodb._keep_own_objects();
  ALTER EVENT TRIGGER undodb_keep_objects ENABLE ALWAYS;
  -- Event triggers fire in order of name, so a new table is tracked before its schema change closes.
  CREATE EVENT TRIGGER undodb_open_change ON ddl_command_start EXECUTE FUNCTION undodb._before_client_ddl();
  CREATE EVENT TRIGGER undodb_record_drop ON sql_drop EXECUTE FUNCTION undodb._after_client_drop();
  CREATE EVENT TRIGGER undodb_record_change ON ddl_command_end EXECUTE FUNCTION undodb._after_client_ddl();
  ALTER EVENT TRIGGER undodb_open_change ENABLE ALWAYS;
  ALTER EVENT TRIGGER undodb_record_drop ENABLE ALWAYS;
  ALTER EVENT TRIGGER undodb_record_change ENABLE ALWAYS;
EXCEPTION WHEN insufficient_privilege THEN
  NULL;  -- undodb.status() says what that leaves uncovered
END $$;
