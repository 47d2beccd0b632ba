-- Choosing between the SQL recorder and the native one.

-- Only stores the choice. Covering the tables then changes their triggers.
CREATE OR REPLACE FUNCTION undodb._choose_recorder(recorder text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  obstacle text;
BEGIN
  PERFORM undodb._begin_installers_work('change the recorder');
  obstacle := CASE WHEN undodb._store_policy('recorder', recorder) = 'native' THEN undodb._load_native() END;
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._fail('55000', format('The native recorder cannot be used, because %s', obstacle));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._recorder_warnings() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT 'The policy names the native recorder, but this database lacks its extension. Run: undodb install'
  WHERE undodb._policy('recorder') = 'native' AND NOT undodb._wants_native()
  UNION ALL
  SELECT format('The native recorder is in use, but %s. Or, to return to the SQL recorder, run: undodb install', fault)
  FROM (SELECT CASE WHEN undodb._wants_native() THEN undodb._module_fault() END OFFSET 0) tried (fault) WHERE fault IS NOT NULL
  UNION ALL
  SELECT format('%s of the tables still have the other recorder. Run: undodb install', count(*))
  FROM pg_trigger WHERE undodb._native_recorder() <> 0 AND starts_with(tgname, 'undodb_') AND split_part(tgname, '_', 2) IN ('insert', 'end')
    AND tgfoid = CASE WHEN undodb._wants_native() THEN 'undodb._record_insert'::regproc ELSE undodb._native_recorder() END
  HAVING count(*) > 0
$$;
