-- Masking a column, and unmasking it.

CREATE OR REPLACE FUNCTION undodb._require_column(rel oid, column_name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._require_table(rel);
  IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = rel AND attname::text = column_name AND attnum > 0) THEN
    PERFORM undodb._fail('42703', format('%s has no column %L. Check its name and case.', rel::regclass, column_name));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb.mask(tbl regclass, column_name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off /* pinned settings */ AS $$
BEGIN
  PERFORM undodb._require_operator('mask a column');
  PERFORM undodb._require_column(tbl, column_name);
  PERFORM undodb._refresh(tree), undodb._store_masks(tree, id, ARRAY[column_name])
  FROM undodb._family(tbl) tree, coalesce(undodb._table_id(tree), undodb._exclusion(tree)) id WHERE id IS NOT NULL;
  IF NOT FOUND THEN
    PERFORM undodb._fail('42809', format('%s is not tracked, so undodb shows none of its values. First run: undodb track %1$s', tbl));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb.unmask(tbl regclass, column_name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
  PERFORM undodb._require_operator('unmask a column');
  DELETE FROM undodb.masks m USING undodb._family(tbl) tree, coalesce(undodb._table_id(tree), undodb._exclusion(tree)) id
  WHERE m.table_id = id AND unmask.column_name IN (m.column_name, undodb._masked_column(m, tree));
  IF NOT FOUND THEN
    PERFORM undodb._require_column(tbl, column_name);
  END IF;
END $$;
