-- A key that the action passed from one row to another goes back without breaking any constraint. A child
-- that has since been hung on it would silently come to mean another row, so this is checked before writing.

CREATE OR REPLACE FUNCTION undodb._key_positions(root oid, columns text[]) RETURNS int[]
LANGUAGE sql STABLE AS $$
  SELECT undodb._places(undodb._present_layout(root), columns)
$$;

CREATE OR REPLACE FUNCTION undodb._key_text(image text, positions int[]) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  -- A key in the first column needs no parsing, and that is most keys.
  SELECT CASE WHEN positions = '{1}' AND substr(image, 2, 1) <> '"' THEN split_part(image, ',', 1)
              WHEN positions IS NOT NULL THEN undodb._rearrange(image, positions, '{}') END  -- a table may have no key
$$;

-- The ids of the added rows whose key came or went other than by an update that left it in place. An undo
-- pairs rows by key, so for a redo it is the original actions that tell. Once they are purged, any key may have moved.
CREATE OR REPLACE FUNCTION undodb._rows_on_moved_keys(handles text[], root oid, columns text[]) RETURNS SETOF bigint
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  originals bigint[] := ARRAY(SELECT id FROM undodb.actions WHERE NOT is_undo
                              AND handle = ANY (ARRAY(SELECT unnest(undodb._with_reversed(handles)))));
  positions int[] := undodb._key_positions(root, columns);
  maps jsonb := undodb._maps(ARRAY(SELECT id FROM undodb._layouts_of(root) INTERSECT SELECT unnest(undodb._layouts_in(undodb._whole(originals)))));
BEGIN
  IF EXISTS (SELECT FROM undodb.reversals r WHERE r.undo = ANY (handles)
             AND NOT EXISTS (SELECT FROM undodb.actions a WHERE a.handle = r.action)) THEN
    RETURN QUERY SELECT w.id FROM pg_temp.undodb_rows w WHERE w.relid = root AND w.side = 1;
    RETURN;
  END IF;
  RETURN QUERY
  WITH moved (key, action) AS MATERIALIZED (
    SELECT unnest(ARRAY[was, became]), action
    FROM (SELECT undodb._key_text(before, positions), undodb._key_text(after, positions), action
          FROM (SELECT * FROM undodb._image_pairs(undodb._whole(originals), maps) OFFSET 0) pairs OFFSET 0) keys (was, became, action)
    WHERE was IS DISTINCT FROM became)
  SELECT DISTINCT w.id FROM pg_temp.undodb_rows w JOIN moved ON moved.key = undodb._key_text(w.image, positions)
  WHERE EXISTS (SELECT FROM moved) AND w.relid = root AND w.side = 1
    AND NOT EXISTS (SELECT FROM pg_temp.undodb_links l WHERE (l.chain, l.action) = (w.chain, moved.action) AND l.is_left);
END $$;

-- The actions that have written to a table since these began to, these included, and the maps of their layouts. No
-- maps unless that is all that was written to the columns, and it can be read.
CREATE OR REPLACE FUNCTION undodb._writes_since(span undodb.span, root oid, columns text[], OUT actions bigint[], OUT maps jsonb)
LANGUAGE plpgsql AS $$
DECLARE
  layout_ids bigint[] := ARRAY(SELECT id FROM undodb._layouts_of(root));
BEGIN
  IF NOT undodb._is_recorded_since(span, root, columns) THEN
    RETURN;
  END IF;
  SELECT array_agg(DISTINCT action), array_agg(DISTINCT layout) INTO actions, layout_ids FROM undodb.row_changes
  WHERE layout = ANY (layout_ids) AND id >= undodb._first_change(span);
  maps := undodb._maps(layout_ids);
  IF jsonb_array_length(maps) < cardinality(layout_ids) OR EXISTS (
       SELECT FROM undodb.actions a WHERE a.id = ANY (actions) AND a.id <> ALL (undodb._actions_in(span)) AND (is_erased OR tier = 'irreversible')) THEN
    maps := NULL;
  END IF;
END $$;

-- Of the children that were noted since a moment, clears those that the history shows to be older than the action.
CREATE OR REPLACE FUNCTION undodb._clear_older_children(span undodb.span, f pg_constraint, noted_since timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  child oid := undodb._partition_root(f.conrelid);
  columns text[] := undodb._column_names(f.conrelid, f.conkey);
  positions int[] := undodb._key_positions(child, columns);
  later record;
  others bigint[];
BEGIN
  IF NOT EXISTS (SELECT FROM pg_temp.undodb_conflicts WHERE found_at >= noted_since) THEN
    RETURN;
  END IF;
  later := undodb._writes_since(span, child, columns);
  others := ARRAY(SELECT unnest(later.actions) EXCEPT SELECT unnest(undodb._actions_in(span)));
  DELETE FROM pg_temp.undodb_conflicts c WHERE found_at >= noted_since AND later.maps IS NOT NULL AND NOT EXISTS (
    SELECT FROM (SELECT image COLLATE "C" FROM undodb._images(undodb._whole(others), later.maps) GROUP BY 1 HAVING sum(side) > 0) newer
    WHERE undodb._key_text(newer.image, positions) = undodb._key_text(c.witness, positions));
END $$;

CREATE OR REPLACE FUNCTION undodb._find_children_of_moved_keys(span undodb.span, handles text[], root oid, f pg_constraint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  child oid := undodb._partition_root(f.conrelid);
  columns text[] := undodb._column_names(f.confrelid, f.confkey);
  moved bigint[] := ARRAY(SELECT undodb._rows_on_moved_keys(handles, root, columns));
  started timestamptz := clock_timestamp();
BEGIN
  IF moved = '{}' OR NOT undodb._stage_probes(root, undodb._staged_keys_sql(root, 1, columns, format(
       's.id = ANY (%L::pg_catalog.int8[]) AND %s', moved, undodb._key_remains_sql(root, f))), child) THEN
    RETURN;
  END IF;
  IF undodb._keeps_one_snapshot() THEN
    PERFORM undodb._fail('UD005', 'This undo moves keys, so it must see the newest rows. Run it at READ COMMITTED.');
  END IF;
  PERFORM undodb._lock_late(child, 'EXCLUSIVE');
  INSERT INTO pg_temp.undodb_conflicts (row_id, relid, image, reason, witness_relid, witness)
  SELECT w.id, w.relid, w.image, format('its key would pass to another row, and a row of %s has come to refer to it', child::regclass),
         child, hit.value
  FROM undodb._as_owner(child, undodb._children_sql(f)) hit JOIN pg_temp.undodb_rows w ON w.id = hit.id AND w.side = 1;
  PERFORM undodb._clear_older_children(span, f, started);
EXCEPTION WHEN insufficient_privilege THEN
  PERFORM undodb._raise_failure(ARRAY[root], format(
    'keys of %s would pass to other rows, and %s, which refers to them, cannot be read', root::regclass, child::regclass));
END $$;

CREATE OR REPLACE FUNCTION undodb._find_moved_keys(span undodb.span, handles text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  -- Read beforehand: the work table cannot be shared with a child's owner while a query has it open.
  roots oid[] := ARRAY(SELECT relid FROM pg_temp.undodb_targets t
                       WHERE EXISTS (SELECT FROM pg_temp.undodb_rows w WHERE w.relid = t.relid AND w.side = 1)
                         AND EXISTS (SELECT FROM pg_temp.undodb_rows w WHERE w.relid = t.relid AND w.side = -1));
BEGIN
  PERFORM undodb._find_children_of_moved_keys(span, handles, root, f) FROM unnest(roots) root, undodb._references_to(root) f;
END $$;
