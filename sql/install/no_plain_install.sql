-- An extension cannot take over objects that are there already.
DO $$
BEGIN
  IF current_setting('undodb.found_format') <> '0' THEN
    RAISE duplicate_schema USING MESSAGE = 'undodb is installed here already, not as an extension. Keep it, or first run: undodb uninstall';
  END IF;
END $$;
