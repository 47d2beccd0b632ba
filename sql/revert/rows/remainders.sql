-- Keeps what an undo leaves in effect, as the images that were recorded, so that a later undo can take it back.

-- All the changes of the plan that are not under these layouts.
CREATE OR REPLACE FUNCTION undodb._leave_other_tables(plan undodb.plan, layout_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO undodb.remainders (action, left_by, id, layout, rows, op, before, after)
  SELECT action, plan.undo, id, layout, rows, op, before, after FROM undodb._changes_in(plan.span)
  WHERE layout <> ALL (layout_ids) AND rows > 0;
END $$;

-- The layouts of the selected table and of those below it.
CREATE OR REPLACE FUNCTION undodb._selected_layouts(selection undodb.selection) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  rel oid := undodb._find_table(selection.table_id);
BEGIN
  RETURN ARRAY(SELECT id FROM undodb.layouts WHERE table_id = selection.table_id
               UNION SELECT id FROM undodb._layouts_holding(rel) WHERE rel IS NOT NULL);
END $$;

-- What remains of an update once some of today's columns have been put back, under the layout that it was recorded in.
CREATE OR REPLACE FUNCTION undodb._partly_restored(before text, after text, positions int[], rules undodb.column_rule[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  old_fields text[] := undodb._fields(before);
  result text[] := undodb._fields(after);
  place int;
BEGIN
  FOR n IN 1 .. cardinality(rules) LOOP
    place := coalesce(positions[n], n);
    IF rules[n] NOT IN ('kept', 'guarded') AND place > 0 THEN
      result[place] := old_fields[place];
    END IF;
  END LOOP;
  RETURN undodb._from_fields(result);
END $$;

-- The links that were left, and the other columns of those that were taken back only in some.
CREATE OR REPLACE FUNCTION undodb._leave_links(plan undodb.plan, maps jsonb) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_temp.undodb_links WHERE is_left OR in_part IS NOT NULL) THEN
    RETURN;
  END IF;
  WITH links AS MATERIALIZED (
    SELECT * FROM pg_temp.undodb_links WHERE is_left OR in_part IS NOT NULL
  ), recorded AS MATERIALIZED (
    SELECT DISTINCT ON (1, 2, 3) action, relid, image COLLATE "C", layout, recorded FROM undodb._images(plan.span, maps) i
    WHERE (action, relid, image COLLATE "C") IN (SELECT action, relid, unnest(ARRAY[removed, added]) FROM links)
    ORDER BY 1, 2, 3, change DESC
  ), pairs AS (
    SELECT l.action, l.change, b.layout AS old_layout, a.layout AS new_layout, b.recorded AS before,
           CASE WHEN l.is_left THEN a.recorded ELSE undodb._partly_restored(b.recorded, a.recorded, m.positions, l.in_part) END AS after,
           l.is_left OR undodb._rebased(l.removed, l.added, l.added, l.in_part) <> l.removed AS has_rest
    FROM links l
    LEFT JOIN recorded b ON (b.action, b.relid, b.image) = (l.action, l.relid, l.removed)
    LEFT JOIN recorded a ON (a.action, a.relid, a.image) = (l.action, l.relid, l.added)
    LEFT JOIN jsonb_to_recordset(maps) m (layout bigint, positions int[]) ON m.layout = a.layout
  )
  INSERT INTO undodb.remainders (action, left_by, id, layout, rows, op, before, after)
  SELECT action, plan.undo, change, layout, count(*), op, array_agg(old) FILTER (WHERE op <> 'insert'),
         array_agg(new) FILTER (WHERE op <> 'delete')
  FROM pairs, LATERAL (
    SELECT 'update', new_layout, before, after WHERE old_layout = new_layout
    UNION ALL
    SELECT 'delete', old_layout, before, NULL WHERE old_layout IS DISTINCT FROM new_layout AND old_layout IS NOT NULL
    UNION ALL
    SELECT 'insert', new_layout, NULL, after WHERE old_layout IS DISTINCT FROM new_layout AND new_layout IS NOT NULL
  ) kept (op, layout, old, new)
  WHERE has_rest GROUP BY action, change, layout, op;
END $$;

-- A row that a newer part of this undo has skipped is skipped here too.
CREATE OR REPLACE FUNCTION undodb._find_skipped_rows(plan undodb.plan) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  skipped undodb.span := undodb._left_by(plan.undo);
  maps jsonb;
BEGIN
  IF skipped.remainders = '{}' OR NOT undodb._skips(plan) OR (plan.selection).columns IS NOT NULL THEN
    RETURN;
  END IF;
  maps := undodb._maps(undodb._layouts_in(skipped));
  WITH keyed AS MATERIALIZED (SELECT relid, positions FROM pg_temp.undodb_targets, undodb._identifying_positions(relid) positions
                              WHERE positions IS NOT NULL)
  INSERT INTO pg_temp.undodb_conflicts (row_id, relid, image, reason)
  SELECT w.id, relid, w.image, 'a later change to the row was skipped' FROM pg_temp.undodb_rows w JOIN keyed USING (relid)
  WHERE w.side <> 0 AND (relid, undodb._key_text(w.image, positions)) IN (
    SELECT relid, undodb._key_text(i.image, k.positions) COLLATE "C" FROM undodb._images(skipped, maps) i JOIN keyed k USING (relid));
END $$;
