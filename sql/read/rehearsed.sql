-- What a dry run of an undo has written, read just before it is rolled back. Only the console's review asks for it.
CREATE OR REPLACE FUNCTION undodb._rehearsed(undo_handle text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  most bigint := nullif(current_setting('undodb.rehearsed_rows', true), '');
BEGIN
  IF most IS NULL THEN
    RETURN '{}';
  END IF;
  RETURN jsonb_build_object('rehearsed', (
    SELECT to_jsonb(o) || jsonb_build_object(
      'sample', ARRAY(SELECT to_jsonb(d) FROM undodb._diff_page(undo_handle, most, 0) d),
      'definitions', ARRAY(SELECT to_jsonb(d) FROM undodb.schema_diff(undo_handle) d LIMIT most))
    FROM undodb._outlines(ARRAY[undo_handle]) o));
END $$;
