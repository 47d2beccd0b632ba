-- Fires the deferred constraints of the tables that this transaction has written, and defers them again.
-- It runs with the caller's rights and search path, as the commit would: a definer must never fire them.
CREATE OR REPLACE FUNCTION undodb._fire_deferred(kinds "char"[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  every_name text;
  deferred_names text;
BEGIN
  IF pg_catalog.pg_current_xact_id_if_assigned() IS NULL THEN
    RETURN;
  END IF;
  SELECT pg_catalog.string_agg(DISTINCT name, ', '), pg_catalog.string_agg(DISTINCT name, ', ') FILTER (
    -- SET CONSTRAINTS goes by name, and will defer none if one of that name cannot be deferred.
    WHERE condeferred AND NOT EXISTS (
      SELECT FROM pg_catalog.pg_constraint namesake
      WHERE namesake.conname = c.conname AND namesake.connamespace = n.oid AND NOT namesake.condeferrable))
  INTO every_name, deferred_names
  FROM undodb._write_locked_tables() locked
  JOIN pg_catalog.pg_trigger t ON t.tgrelid = locked AND t.tgdeferrable
  JOIN pg_catalog.pg_constraint c ON c.oid = t.tgconstraint AND c.contype = ANY (kinds)
  JOIN pg_catalog.pg_namespace n ON n.oid = c.connamespace,
  pg_catalog.format('%I.%I', n.nspname, c.conname) name
  WHERE n.nspname <> 'undodb' AND pg_catalog.has_schema_privilege(n.oid, 'USAGE');
  IF every_name IS NOT NULL THEN
    EXECUTE 'SET CONSTRAINTS ' || every_name || ' IMMEDIATE';
  END IF;
  IF deferred_names IS NOT NULL THEN
    EXECUTE 'SET CONSTRAINTS ' || deferred_names || ' DEFERRED';
  END IF;
END $$;
