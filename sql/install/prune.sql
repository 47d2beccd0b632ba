-- Drops the functions of an earlier release that this install has not written again.
DO $$
DECLARE
  untouched text[] := current_setting('undodb.found_functions');
  stale text := (SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
                 WHERE pronamespace = 'undodb'::regnamespace AND concat(oid, ctid, xmin) = ANY (untouched)
                   AND probin IS NULL);  -- the C recorder's belong to its extension
BEGIN
  IF stale IS NOT NULL THEN
    EXECUTE 'DROP FUNCTION ' || stale;
  END IF;
END $$;
