-- A merge is replayed too: each batch of updates is first rebased on its rows as they are now. That equals merging the
-- net effect only while each row is in one change, and has kept its key ever since.

CREATE OR REPLACE FUNCTION undodb._replay_key_positions(root oid) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT undodb._key_positions(root, columns) FROM undodb._keys(root) WHERE index_id = undodb._replay_key(root));
END $$;

-- The key of the row in each of the table's changes, or NULL for one that changed the key.
CREATE OR REPLACE FUNCTION undodb._steady_keys(span undodb.span, maps jsonb, root oid, positions int[])
RETURNS TABLE (key text, change bigint) LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN was = became THEN was END COLLATE "C", change
  FROM (SELECT undodb._key_text(coalesce(before, after), positions), undodb._key_text(coalesce(after, before), positions), change
        FROM (SELECT * FROM undodb._image_pairs(span, maps) WHERE relid = root OFFSET 0) pairs OFFSET 0) keys (was, became, change)
$$;

CREATE OR REPLACE FUNCTION undodb._changes_each_row_once(span undodb.span, maps jsonb, root oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  positions int[] := undodb._replay_key_positions(root);
BEGIN
  RETURN (SELECT count(DISTINCT hashtextextended(key, 0)) = count(*) FROM undodb._steady_keys(span, maps, root, positions));
END $$;

-- A rebased image would hold a generated column's present value, and not the one that the write gives it.
CREATE OR REPLACE FUNCTION undodb._suits_merged_replay(span undodb.span, maps jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  updated oid[] := ARRAY(SELECT DISTINCT m.relid FROM undodb._batches_in(span) c
                         JOIN jsonb_to_recordset(maps) m (layout bigint, relid oid) USING (layout) WHERE c.op = 'update');
BEGIN
  RETURN CASE WHEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = ANY (updated) AND attgenerated <> '' AND NOT attisdropped) THEN false
              ELSE NOT EXISTS (SELECT FROM unnest(updated) root WHERE NOT undodb._changes_each_row_once(span, maps, root)) END;
END $$;

-- For each image in $1, in order, the row that has its key now, which is locked so that the answer stays true.
CREATE OR REPLACE FUNCTION undodb._present_rows_sql(root oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('SELECT s.n, (SELECT %s FROM %s t WHERE %s LIMIT 1 FOR NO KEY UPDATE)
                 FROM (SELECT w.n, %s AS r FROM pg_catalog.unnest($1) WITH ORDINALITY w (image, n) OFFSET 0) s',
                undodb._image_sql(root, 't'), undodb._table_source(root),
                undodb._same_key_sql(root, undodb._replay_key(root), 't', '(s.r)'), undodb._parse_sql(root, 'w.image'))
$$;

-- The batch that leads from the rows to restore to the present ones. NULL if a row cannot be merged, or has grown too
-- large for a batch.
CREATE OR REPLACE FUNCTION undodb._merged_batch(root oid, present_rows text, rules undodb.column_rule[], change undodb.row_changes)
RETURNS undodb.row_changes LANGUAGE plpgsql AS $$
DECLARE
  most_bytes constant int := 16000000 / change.rows;
BEGIN
  SELECT array_agg(CASE WHEN present = added THEN removed ELSE undodb._rebased(removed, added, present, rules) END), array_agg(present)
  INTO change.before, change.after
  FROM ROWS FROM (undodb._as_owner(root, present_rows, true, NULL, change.after), unnest(change.before), unnest(change.after))
       WITH ORDINALITY f (id, present, removed, added, n)
  WHERE id = n AND octet_length(present) <= most_bytes;
  RETURN CASE WHEN cardinality(array_remove(change.before, NULL)) = change.rows THEN change END;
END $$;

-- Raises UDX01 if a key may have passed to another row. It is asked last, when the rows are locked and none can any more.
CREATE OR REPLACE FUNCTION undodb._verify_same_rows(plan undodb.plan, maps jsonb, root oid) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  span undodb.span := plan.span;
  later undodb.span := undodb._later_work(plan, root);
  later_maps jsonb := undodb._unchanged_maps(undodb._layouts_in(later));
  positions int[] := undodb._replay_key_positions(root);
BEGIN
  IF later_maps IS NULL OR EXISTS (
       WITH departed AS MATERIALIZED (SELECT * FROM undodb._departures_in(later, later_maps, positions))
       SELECT FROM undodb._steady_keys(span, maps, root, positions) k JOIN departed d ON d.key = k.key AND d.change > k.change
       WHERE EXISTS (SELECT FROM departed)) THEN
    RAISE SQLSTATE 'UDX01';
  END IF;
END $$;
