-- Reads recorded images as rows of the table as it is today.

-- From the text of an array of one. A cast to text[] would split a box at its commas.
CREATE OR REPLACE FUNCTION undodb._only_element(array_text text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN array_text LIKE '{"%' THEN (array_text::text[])[1] ELSE substr(array_text, 2, length(array_text) - 2) END
$$;

-- SQL for the value that a column takes in a row that is older than the column.
CREATE OR REPLACE FUNCTION undodb._backfill_sql(root oid, col pg_attribute) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT coalesce(
    (SELECT format('%L::%s', undodb._only_element(textin(array_out(a.attmissingval))), format_type(col.atttypid, col.atttypmod))
     FROM undodb._with_partitions(root) part JOIN pg_attribute a ON a.attrelid = part
     WHERE a.attname = col.attname AND a.atthasmissing LIMIT 1),
    (SELECT format('(%s)::%s', pg_get_expr(adbin, adrelid), format_type(col.atttypid, col.atttypmod))
     FROM pg_attrdef WHERE adrelid = root AND adnum = col.attnum AND col.attgenerated = ''),
    (SELECT format('pg_catalog.nextval(%s::pg_catalog.oid)', sequence_id)
     FROM undodb._owned_sequences(root) WHERE column_number = col.attnum AND col.attidentity <> ''),
    (SELECT format('(%s)::%s', pg_get_expr(typdefaultbin, 0), format_type(oid, NULL))
     FROM pg_type WHERE oid = col.atttypid AND typdefaultbin IS NOT NULL AND col.attgenerated = ''),
    'NULL')
$$;

-- SQL for an image that holds the backfill at these positions, and nothing elsewhere.
CREATE OR REPLACE FUNCTION undodb._backfill_image_sql(root oid, positions int[]) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('pg_catalog.textin(pg_catalog.record_out(ROW(%s)))',
                string_agg(CASE WHEN n = ANY (positions) THEN undodb._backfill_sql(root, a) ELSE 'NULL' END, ', ' ORDER BY n))
  FROM (SELECT attnum, row_number() OVER (ORDER BY attnum) AS n FROM pg_attribute
        WHERE attrelid = root AND attnum > 0 AND NOT attisdropped) placed
  JOIN pg_attribute a ON a.attrelid = root AND a.attnum = placed.attnum
$$;

CREATE OR REPLACE FUNCTION undodb._blanks_generated(root oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM pg_temp.undodb_targets WHERE relid = root AND blanks_generated);
END $$;

-- How to turn a layout's images into those of its root today: {layout, relid, positions, fill}, with no
-- positions where they are the same already.
CREATE OR REPLACE FUNCTION undodb._map(layout undodb.layouts, rel oid) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  root oid := undodb._partition_root(rel);
  positions int[] := undodb._positions(layout, rel);
  newer int[] := array_positions(positions, 0);
  fill text[] := array_fill(''::text, ARRAY[cardinality(positions)]);
  map jsonb := jsonb_build_object('layout', layout.id, 'relid', root::bigint);
BEGIN
  IF newer <> '{}' THEN
    SELECT undodb._fields(value) INTO fill
    FROM undodb._as_owner(root, 'SELECT 0::pg_catalog.int8, ' || undodb._backfill_image_sql(root, newer));
  END IF;
  IF undodb._blanks_generated(root) THEN
    positions := ARRAY(SELECT CASE WHEN c ? 'generated' THEN 0 ELSE positions[n] END
                       FROM jsonb_array_elements(undodb._columns(root)) WITH ORDINALITY e (c, n));
  END IF;
  IF positions = ARRAY(SELECT generate_series(1, jsonb_array_length(layout.columns))) THEN
    RETURN map;
  END IF;
  RETURN map || jsonb_build_object('positions', positions, 'fill', fill);
END $$;

-- The maps of those layouts that have one.
CREATE OR REPLACE FUNCTION undodb._maps(layout_ids bigint[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(undodb._map(l, rel)), '[]') FROM undodb.layouts l, undodb._layout_table(l) rel
    WHERE l.id = ANY (layout_ids) AND undodb._why_unmappable(l, rel) IS NULL);
END $$;

CREATE OR REPLACE FUNCTION undodb._mapped(image text, positions int[], fill text[]) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN positions IS NULL OR image IS NULL THEN image ELSE undodb._rearrange(image, positions, fill) END
$$;

-- The actions' rows before and after, in today's layout.
CREATE OR REPLACE FUNCTION undodb._image_pairs(span undodb.span, maps jsonb)
RETURNS TABLE (relid oid, op text, before text, after text, action bigint, change bigint)
LANGUAGE sql STABLE AS $$
  SELECT relid, op, undodb._mapped(before, positions, fill), undodb._mapped(after, positions, fill), action, id
  FROM (SELECT m.relid, m.positions, m.fill, c.op, unnest(c.before) AS before, unnest(c.after) AS after, c.action, c.id
        FROM undodb._changes_in(span) c
        JOIN jsonb_to_recordset(maps) m (layout bigint, relid oid, positions int[], fill text[]) USING (layout)) pairs
$$;

-- The same as single images, counting 1 if added and -1 if removed, each also as it was recorded.
CREATE OR REPLACE FUNCTION undodb._images(span undodb.span, maps jsonb)
RETURNS TABLE (relid oid, side int, image text, action bigint, change bigint, layout bigint, recorded text)
LANGUAGE sql STABLE AS $$
  SELECT relid, side, undodb._mapped(image, positions, fill), action, id, layout, image
  FROM (SELECT m.relid, m.positions, m.fill, s.side, unnest(CASE s.side WHEN 1 THEN c.after ELSE c.before END) AS image,
               c.action, c.id, c.layout
        FROM undodb._changes_in(span) c
        JOIN jsonb_to_recordset(maps) m (layout bigint, relid oid, positions int[], fill text[]) USING (layout),
        (VALUES (-1), (1)) s (side) OFFSET 0) images
  WHERE image IS NOT NULL
$$;
