-- Only ALTER EXTENSION may change what belongs to an extension.
DO $$
BEGIN
  IF current_setting('undodb.found_format')::int < /* format */ AND EXISTS (SELECT FROM pg_extension WHERE extname = 'undodb') THEN
    RAISE SQLSTATE 'UD008' USING MESSAGE = 'undodb is an extension here, in an older version. On the server, run: undodb extension. '
                                           'Then run: ALTER EXTENSION undodb UPDATE';
  END IF;
END $$;
