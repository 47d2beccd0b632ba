-- The gate's proof that a schema change can be taken back: its undo is tried.

-- Undoes the open action, and rolls that back. It runs as the caller, who must fire the deferred triggers.
CREATE OR REPLACE FUNCTION undodb._rehearse_undo() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  listed text;
BEGIN
  IF undodb._needs_rehearsal() THEN
    PERFORM undodb.undo(undodb.current_handle(), 'fail', true);
    RAISE SQLSTATE 'UDX02';
  END IF;
EXCEPTION
  WHEN SQLSTATE 'UDX02' THEN
    NULL;
  WHEN SQLSTATE 'UD001' THEN
    GET STACKED DIAGNOSTICS listed = PG_EXCEPTION_DETAIL;
    PERFORM undodb._fail_rehearsal(pg_catalog.jsonb_extract_path_text(listed::pg_catalog.jsonb, '0', 'reason'));
  WHEN lock_not_available OR deadlock_detected THEN
    RAISE;
  WHEN OTHERS THEN
    PERFORM undodb._fail_rehearsal(SQLERRM);
END $$;
