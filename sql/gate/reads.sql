-- A read runs read-only, so the server objects if it turns out to write.

-- A few writes get past read-only mode, but none without a transaction id. A change of replica mode is judged as a write too.
CREATE OR REPLACE FUNCTION undodb._traces_of_writes() RETURNS text
LANGUAGE sql AS $$
  SELECT pg_catalog.current_setting('session_replication_role')
    || CASE WHEN pg_catalog.pg_current_xact_id_if_assigned() IS NULL THEN '0' ELSE (
    SELECT pg_catalog.count(*)::text FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'transactionid') END
$$;

-- For a read that runs the application's code.
CREATE OR REPLACE FUNCTION undodb._begin_read() RETURNS text
LANGUAGE sql AS $$
  SELECT pg_catalog.set_config('undodb.reading', undodb._traces_of_writes(), true)
$$;

CREATE OR REPLACE FUNCTION undodb._finish_read() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._traces_of_writes() IS DISTINCT FROM pg_catalog.current_setting('undodb.reading', true) THEN
    RAISE read_only_sql_transaction USING MESSAGE = 'The statement wrote, so undodb judges it again as a write.';
  END IF;
END $$;
