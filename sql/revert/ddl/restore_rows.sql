-- Finds the rows that were saved for a schema change, and loads them into a dropped table that has been made again.

CREATE OR REPLACE FUNCTION undodb._saved_batches(change undodb.schema_changes, table_name text) RETURNS SETOF undodb.saved_rows
LANGUAGE sql STABLE AS $$
  SELECT c.* FROM undodb.saved_rows c JOIN undodb.layouts l ON l.id = c.layout
  WHERE c.action = change.action AND c.schema_change = change.id AND l.table_name = _saved_batches.table_name
  ORDER BY c.id
$$;

-- With the key that the table had when it was saved. A layout's own is that of the day when it was first stored.
CREATE OR REPLACE FUNCTION undodb._saved_layout(change undodb.schema_changes, table_name text) RETURNS undodb.layouts
LANGUAGE sql STABLE AS $$
  SELECT l.id, l.signature, l.table_id, l.table_name, l.relid, l.origin, l.columns, coalesce(c.key_columns, l.key_columns)
  FROM (SELECT layout, key_columns FROM undodb._saved_batches(change, _saved_layout.table_name) LIMIT 1) c
  JOIN undodb.layouts l ON l.id = c.layout
$$;

-- A restored table or column has new numbers in the catalog. This gives them to the layouts that knew the old ones,
-- so that earlier handles work again. A column that is still gone gets a number that no real one has.
CREATE OR REPLACE FUNCTION undodb._renumber_layouts(saved undodb.layouts, rel oid) RETURNS void
LANGUAGE sql AS $$
  UPDATE undodb.layouts l SET relid = rel, origin = undodb._origin(rel), columns = (
    SELECT coalesce(jsonb_agg(c || jsonb_build_object('number', coalesce((
             SELECT attnum FROM jsonb_array_elements(saved.columns) s
             JOIN pg_attribute ON attrelid = rel AND attname = s ->> 'name'
             WHERE s -> 'number' = c -> 'number'),
             (c -> 'number')::int - CASE WHEN saved.origin = undodb._origin(rel) THEN 0 ELSE 2000 END))
           ORDER BY n), '[]')
    FROM jsonb_array_elements(l.columns) WITH ORDINALITY e (c, n))
  WHERE l.table_id = saved.table_id AND l.origin = saved.origin
$$;

-- The table is still bare, so nothing fires.
CREATE OR REPLACE FUNCTION undodb._load_rows(change undodb.schema_changes, table_name text, path text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  rel oid := table_name::regclass;
  saved undodb.layouts := undodb._saved_layout(change, table_name);
  places int[] := nullif(undodb._places(saved, undodb._column_order(rel)),
                         ARRAY(SELECT generate_series(1, jsonb_array_length(saved.columns))));
  columns record := undodb._written_columns(rel);
  loading text := format(
    'INSERT INTO %s %s SELECT %s FROM (SELECT %s AS b FROM pg_catalog.unnest($1) image OFFSET 0) p',
    table_name, columns.names, columns.sources, undodb._parse_sql(rel, 'image'));
  images text[];
  expected numeric := 0;
BEGIN
  FOR images IN
    SELECT CASE WHEN places IS NULL THEN batch.images
                ELSE ARRAY(SELECT undodb._rearrange(image, places, '{}') FROM unnest(batch.images) image) END
    FROM undodb._saved_batches(change, table_name) batch WHERE rows > 0
  LOOP
    PERFORM undodb._as_owner(rel, loading, false, path, images);
    expected := expected + (SELECT sum(hashtextextended(image COLLATE "C", 0)) FROM unnest(images) image);
  END LOOP;
  IF expected <> coalesce(undodb._ask_table(rel, format('pg_catalog.sum(pg_catalog.hashtextextended(%s, 0))',
                                                        undodb._image_sql(rel, 't')))::numeric, 0) THEN
    RAISE SQLSTATE 'UDX01'
      USING MESSAGE = format('the rows of %s would not come back exactly as they were', table_name);
  END IF;
END $$;
