-- The function undo in the schema public, which spares callers the schema name.

CREATE OR REPLACE FUNCTION undodb._bare_undos() RETURNS TABLE (function_id oid, is_ours boolean)
LANGUAGE sql STABLE AS $$
  SELECT oid, prosrc = 'SELECT undodb.undo($1, $2, $3)'
  FROM pg_proc WHERE proname = 'undo' AND pronamespace = to_regnamespace('public')
$$;
