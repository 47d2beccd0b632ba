-- What comes before the schema is dropped.

-- The user's objects that dropping undodb would take with it.
CREATE OR REPLACE FUNCTION undodb._users_dependents() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  WITH dependent AS MATERIALIZED (
    SELECT DISTINCT classid, objid, objsubid FROM pg_depend
    WHERE deptype = 'n' AND (refclassid, refobjid) IN (
      SELECT tableoid, oid FROM pg_class WHERE relnamespace = 'undodb'::regnamespace
      UNION ALL
      SELECT tableoid, oid FROM pg_type WHERE typnamespace = 'undodb'::regnamespace
      UNION ALL
      SELECT tableoid, oid FROM pg_proc
      WHERE pronamespace = 'undodb'::regnamespace AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype))
    EXCEPT
    SELECT tableoid, oid, 0 FROM pg_trigger WHERE tgfoid = ANY (undodb._recorders()))
  SELECT pg_describe_object(classid, objid, objsubid) FROM dependent, pg_identify_object_as_address(classid, objid, 0) o
  WHERE o.object_names[1] <> 'undodb' ORDER BY 1
$$;

CREATE OR REPLACE FUNCTION undodb._require_no_users_dependents() RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('2BP01', format('These depend on undodb: %s. Drop or change them, then uninstall.', string_agg(name, ', ')))
  FROM undodb._users_dependents() name HAVING count(*) > 0
$$;

CREATE OR REPLACE FUNCTION undodb._tables_with_triggers() RETURNS oid[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT DISTINCT tgrelid FROM pg_trigger WHERE tgfoid = ANY (undodb._recorders()) ORDER BY 1)
$$;

CREATE OR REPLACE FUNCTION undodb._prepare_uninstall() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  bare regprocedure;
BEGIN
  PERFORM undodb._require_installer('uninstall undodb');
  PERFORM undodb._require_no_users_dependents();
  PERFORM undodb._lock_for_triggers(undodb._tables_with_triggers(), 'ACCESS EXCLUSIVE');
  PERFORM set_config('undodb.own_ddl', 'on', true);  -- lets the drops past undodb's own event triggers
  FOR bare IN SELECT function_id FROM undodb._bare_undos() WHERE is_ours LOOP
    EXECUTE format('DROP FUNCTION %s', bare);
  END LOOP;
END $$;
