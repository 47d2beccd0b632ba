-- A read runs read-only, so the server objects if it turns out to write.

CREATE OR REPLACE FUNCTION undodb._transaction_ids_held() RETURNS text
LANGUAGE sql AS $$
  SELECT CASE WHEN pg_catalog.pg_current_xact_id_if_assigned() IS NULL THEN '0' ELSE (
    SELECT pg_catalog.count(*)::text FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'transactionid') END
$$;

CREATE OR REPLACE FUNCTION undodb._begin_read(is_fresh boolean, takes_locks boolean, calls_code boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  setting text;
BEGIN
  IF NOT is_fresh THEN
    RAISE SQLSTATE 'UDX03' USING MESSAGE = 'The catalog has changed, so undodb judges the statement again.';
  END IF;
  IF NOT takes_locks THEN
    setting := pg_catalog.set_config('transaction_read_only', 'on', true);
  END IF;
  IF calls_code THEN
    setting := pg_catalog.set_config('undodb.reading', undodb._transaction_ids_held(), true);
  END IF;
END $$;

-- A few writes get past read-only mode, but none without a transaction id.
CREATE OR REPLACE FUNCTION undodb._finish_read() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._transaction_ids_held() IS DISTINCT FROM pg_catalog.current_setting('undodb.reading', true) THEN
    RAISE read_only_sql_transaction USING MESSAGE = 'The statement wrote, so undodb judges it again as a write.';
  END IF;
END $$;
