-- Citus gives a new worker the schema undodb with the recorder's trigger functions in it, which is no foreign schema.
DO $$
BEGIN
  IF pg_catalog.to_regnamespace('undodb') IS NOT NULL AND pg_catalog.to_regproc('undodb._format_version') IS NULL THEN
    CREATE FUNCTION undodb._format_version() RETURNS int LANGUAGE sql AS 'SELECT 0';
  END IF;
END $$;
