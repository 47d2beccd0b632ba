-- The end of CREATE EXTENSION: makes pg_dump keep the history, and starts tracking.
DO $$
DECLARE
  bare regprocedure;
BEGIN
  PERFORM pg_extension_config_dump(oid, '') FROM pg_class WHERE relnamespace = 'undodb'::regnamespace AND relkind IN ('r', 'S');
  -- A dump brings its own scope, triggers and bare undo.
  IF undodb._is_restoring() THEN
    RETURN;
  END IF;
  PERFORM undodb._set_up('{}', '{}', '{}');
  FOR bare IN SELECT function_id FROM undodb._bare_undos() JOIN pg_depend ON objid = function_id AND deptype = 'e' LOOP
    EXECUTE format('ALTER EXTENSION undodb DROP FUNCTION %s', bare);
  END LOOP;
END $$;
