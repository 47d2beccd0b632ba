-- Masked columns. A mask holds for a table's whole tree, and follows its column through a rename.

-- Today's name of the column that a mask was set on, going by its number. A restore numbers the columns anew,
-- in the order that they last had.
CREATE OR REPLACE FUNCTION undodb._masked_column(mask undodb.masks, rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT attname::text FROM pg_attribute
  WHERE attrelid = rel AND NOT attisdropped AND attnum = (SELECT CASE
    WHEN mask.origin = undodb._origin(rel) THEN mask.column_number
    ELSE (SELECT n::int FROM jsonb_array_elements((
            SELECT columns FROM undodb.layouts WHERE table_id = mask.table_id AND origin = mask.origin ORDER BY id DESC LIMIT 1
          )) WITH ORDINALITY e (c, n) WHERE (c -> 'number')::int = mask.column_number) END)
$$;

-- The masked column names of a table's whole tree, as they were set and as they are today.
CREATE OR REPLACE FUNCTION undodb._masked_names(rel oid, own_id uuid DEFAULT NULL) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM undodb.masks) THEN
    RETURN '{}';
  END IF;
  RETURN ARRAY(
    SELECT name FROM undodb._family(rel) tree, coalesce(undodb._table_id(tree), undodb._exclusion(tree)) id
    JOIN undodb.masks m ON m.table_id = id, unnest(ARRAY[m.column_name, undodb._masked_column(m, tree)]) name
    WHERE name IS NOT NULL
    UNION
    SELECT column_name FROM undodb.masks WHERE table_id = own_id);
END $$;

-- As schema.table.column.
CREATE OR REPLACE FUNCTION undodb._masked_columns() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  WITH masked AS MATERIALIZED (
    SELECT oid, undodb._masked_names(oid) AS names FROM undodb._user_tables()
    WHERE CASE WHEN NOT relispartition THEN undodb._table_id(oid) IN (SELECT table_id FROM undodb.masks) END)
  SELECT format('%s.%I', undodb._table_name(oid), attname) FROM masked JOIN pg_attribute ON attrelid = oid AND attname::text = ANY (names)
$$;

CREATE OR REPLACE FUNCTION undodb._store_masks(rel oid, id uuid, names text[]) RETURNS void
LANGUAGE sql AS $$
  INSERT INTO undodb.masks (table_id, column_name, column_number, origin)
  SELECT id, attname::text COLLATE "default", attnum, undodb._origin(rel) FROM pg_attribute WHERE attrelid = rel AND attname::text = ANY (names)
  EXCEPT
  SELECT table_id, column_name, column_number, origin FROM undodb.masks WHERE table_id = id
  ON CONFLICT (table_id, column_name) DO UPDATE SET column_number = EXCLUDED.column_number, origin = EXCLUDED.origin
$$;
