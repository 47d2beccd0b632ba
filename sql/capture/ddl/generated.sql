-- Replacing a function leaves the stored values of a generated column as they were. Nothing can write such values again.

CREATE OR REPLACE FUNCTION undodb._generated_by_functions() RETURNS TABLE (rel oid, column_name name, function_id oid, expression text)
LANGUAGE sql STABLE AS $$
  SELECT attrelid, attname, called, format('(%s)::%s', pg_get_expr(adbin, adrelid), format_type(atttypid, atttypmod))
  FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum), regexp_matches(adbin::text, ':(?:op)?funcid ([0-9]+)', 'g') m,
       CAST(m[1] AS oid) called
  WHERE attgenerated = 's' AND called >= 16384
$$;

CREATE OR REPLACE FUNCTION undodb._is_stale(rel oid, column_name name, expression text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN undodb._ask_table(rel, format('pg_catalog.bool_or(%s OPERATOR(pg_catalog.<>) %s)', undodb._values_sql(rel, ARRAY[column_name]),
                                       undodb._printed_sql(format('ROW(%s)', expression), false)))::boolean;
EXCEPTION WHEN OTHERS THEN
  RETURN true;
END $$;

-- The generated columns of a locked table that hold other values than they would be given now.
CREATE OR REPLACE FUNCTION undodb._stale_columns(table_oid oid) RETURNS name[]
LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    SELECT column_name FROM (SELECT DISTINCT column_name, expression FROM undodb._generated_by_functions() WHERE rel = table_oid OFFSET 0) g
    WHERE undodb._is_stale(table_oid, column_name, expression));
END $$;

-- "saved" is from undodb._save_tables.
CREATE OR REPLACE FUNCTION undodb._stale_losses(differences jsonb, saved jsonb) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT format('undodb cannot bring back %s as it was: its function no longer gives the values that it held', before ->> 'name')
  FROM undodb._each_difference(differences)
  WHERE kind = 'column' AND after IS NULL AND saved -> (before ->> 'object_oid') -> 'stale' ? (before ->> 'own_name')
$$;
