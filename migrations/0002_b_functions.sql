-- CREATE OR REPLACE cannot change a function's arguments or result, so the private functions go, and the install makes
-- them anew. Those that a trigger or a view uses stay, and are replaced in place.
DO $$
DECLARE
  unused text := (
    SELECT string_agg(p.oid::regprocedure::text, ', ') FROM pg_proc p
    WHERE p.pronamespace = 'undodb'::regnamespace AND starts_with(p.proname, '_')
      AND NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_proc'::regclass AND refobjid = p.oid));
BEGIN
  IF unused IS NOT NULL THEN
    EXECUTE 'DROP FUNCTION ' || unused;
  END IF;
END $$;
