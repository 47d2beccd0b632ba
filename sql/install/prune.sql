-- Drops the functions of an earlier release that this install has not written again.
DO $$
DECLARE
  stale text := (SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
                 WHERE pronamespace = 'undodb'::regnamespace AND age(xmin) > 0);
BEGIN
  IF stale IS NOT NULL THEN
    EXECUTE 'DROP FUNCTION ' || stale;
  END IF;
END $$;
