-- The end of CREATE EXTENSION and of an update: makes pg_dump keep the history, and starts tracking.
DO $$
DECLARE
  outer_settings jsonb := current_setting('undodb.outer');
  rel oid;
  bare regprocedure;
BEGIN
  -- One statement each, since each call updates the same catalog row.
  FOR rel IN SELECT oid FROM pg_class WHERE relnamespace = 'undodb'::regnamespace AND relkind IN ('r', 'S') LOOP
    PERFORM pg_extension_config_dump(rel, '');
  END LOOP;
  -- A dump brings its own scope, triggers and bare undo.
  IF undodb._is_restoring() THEN
    RETURN;
  END IF;
  PERFORM undodb._set_up('{}', '{}', '{}');
  PERFORM undodb._cover_all();
  -- The extension belongs to whoever creates it, who need not be the schema's owner.
  PERFORM set_config('role', outer_settings ->> 'role', true);
  FOR bare IN
    SELECT function_id FROM undodb._bare_undos() JOIN pg_depend ON classid = 'pg_proc'::regclass AND objid = function_id
    WHERE is_ours AND deptype = 'e'
  LOOP
    EXECUTE format('ALTER EXTENSION undodb DROP FUNCTION %s', bare);
  END LOOP;
END $$;
