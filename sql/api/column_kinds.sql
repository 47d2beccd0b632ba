-- Declaring what a merge may do with a column.

CREATE OR REPLACE FUNCTION undodb.set_column(tbl regclass, column_name text, kind text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off /* pinned settings */ AS $$
DECLARE
  root oid := undodb._partition_root(tbl);
  wanted text := lower(btrim(kind));
BEGIN
  PERFORM undodb._require_operator('declare a column''s kind');
  PERFORM undodb._require_column(tbl, column_name);
  IF wanted = ANY (enum_range(NULL::undodb.column_kind)::text[]) IS NOT TRUE THEN
    PERFORM undodb._fail('22023', format('A column''s kind is plain, bookkeeping or counter, not %L.', kind));
  ELSIF undodb._table_id(root) IS NULL THEN
    PERFORM undodb._fail('42809', format('%s is not tracked, so nothing is merged in it. First run: undodb track %1$s', tbl));
  ELSIF wanted = 'counter' AND NOT (SELECT undodb._can_count(undodb._base_type(atttypid)) FROM pg_attribute
                                    WHERE attrelid = root AND attname::text = column_name) THEN
    PERFORM undodb._fail('42804', format('%I cannot be a counter, since its differences would not be exact. '
                                         'Choose a column of an integer type or numeric.', column_name));
  ELSIF wanted <> 'plain' AND column_name = ANY (undodb._key_columns(root)) THEN
    PERFORM undodb._fail('22023', format('%I is in the key by which rows of %s are known. Leave it plain.', column_name, tbl));
  END IF;
  DELETE FROM undodb.column_kinds k USING undodb._declared_kinds(root) d
  WHERE (k.layout, k.place) = (d.layout, d.place) AND d.column_name = set_column.column_name;
  INSERT INTO undodb.column_kinds
  VALUES (undodb._layout(root, undodb._table_id(root)), array_position(undodb._column_order(root), column_name), wanted::undodb.column_kind);
END $$;

-- The columns that are not plain, or were declared, in the tracked tables that the caller may read.
CREATE OR REPLACE FUNCTION undodb.column_kinds() RETURNS TABLE (table_name text, column_name text, kind text, is_declared boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT undodb._table_name(t.oid), k.column_name, k.kind::text, k.is_declared
  FROM (SELECT oid FROM undodb._user_tables() WHERE NOT relispartition AND undodb._table_id(oid) IS NOT NULL OFFSET 0) t,
       undodb._column_kinds(t.oid) k
  WHERE (k.is_declared OR k.kind <> 'plain') AND (undodb._caller_is_operator() OR undodb._caller_may_select(t.oid))
  ORDER BY 1, k.number
$$;
