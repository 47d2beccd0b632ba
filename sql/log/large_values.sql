-- Storing an unchanged large value once, and letting it go with the last change that refers to it.

-- A stored copy, locked against purging. It never waits.
CREATE OR REPLACE FUNCTION undodb._locked_value(wanted bytea) RETURNS uuid
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT id FROM undodb.large_values WHERE digest = wanted LIMIT 1 FOR KEY SHARE SKIP LOCKED);
END $$;

-- Under one snapshot a copy may have been purged unseen. And in a SERIALIZABLE transaction, merely looking for one
-- would make writers fail each other.
CREATE OR REPLACE FUNCTION undodb._reusable_value(wanted bytea) RETURNS uuid
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT undodb._keeps_one_snapshot() THEN
    RETURN undodb._locked_value(wanted);
  END IF;
  BEGIN
    RETURN CASE WHEN current_setting('transaction_isolation') <> 'serializable' THEN undodb._locked_value(wanted) END;
  EXCEPTION WHEN serialization_failure THEN
    RETURN NULL;
  END;
END $$;

CREATE OR REPLACE FUNCTION undodb._keep_value(action_id bigint, piece text) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
  wanted bytea := sha256(convert_to(piece, getdatabaseencoding()));
  kept uuid := undodb._reusable_value(wanted);
BEGIN
  IF kept IS NULL THEN
    INSERT INTO undodb.large_values (action, digest, value) VALUES (action_id, wanted, piece) RETURNING id INTO kept;
  ELSE
    INSERT INTO undodb.large_value_reuses VALUES (kept, action_id) ON CONFLICT DO NOTHING;
  END IF;
  RETURN kept;
END $$;

-- Stores one row's update without the large values that both images share. False, with nothing done, if there is none.
CREATE OR REPLACE FUNCTION undodb._store_without_large_values(layout_id bigint, old_image text, new_image text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  old_pieces text[] COLLATE "C";
  new_pieces text[] COLLATE "C";
  action undodb.actions;
  place int;
  kept uuid;
  ids uuid[];
BEGIN
  IF strpos(old_image COLLATE "C", undodb._value_mark()) > 0 OR strpos(new_image COLLATE "C", undodb._value_mark()) > 0 THEN
    RETURN false;
  END IF;
  old_pieces := undodb._pieces(old_image);
  new_pieces := undodb._pieces(new_image);
  FOR n IN 1 .. cardinality(old_pieces) LOOP
    CONTINUE WHEN octet_length(old_pieces[n]) < undodb._large_value_bytes();
    place := array_position(new_pieces, old_pieces[n]);
    CONTINUE WHEN place IS NULL;
    IF ids IS NULL THEN
      action := undodb._open_action();
    END IF;
    kept := undodb._keep_value(action.id, old_pieces[n]);
    ids := ids || kept;
    old_pieces[n] := undodb._value_reference(kept);
    new_pieces[place] := old_pieces[n];
  END LOOP;
  INSERT INTO undodb.changes (action, layout, op, rows, before, after, large_values)
  SELECT action.id, layout_id, 'update', 1, ARRAY[array_to_string(old_pieces, '')], ARRAY[array_to_string(new_pieces, '')], ids
  WHERE ids IS NOT NULL;
  RETURN FOUND;
END $$;

-- Whether an undo is writing back one huge row. See revert/rows/huge_rows.sql.
CREATE OR REPLACE FUNCTION undodb._is_replaying_huge_row() RETURNS boolean
LANGUAGE sql AS $$
  SELECT CASE WHEN current_setting('undodb.huge_row', true) = 'on' THEN (SELECT is_undo AND is_open FROM undodb._latest_action()) END
$$;

-- Stores an update whose two images are each kept whole as a large value, so that they were never in memory together.
CREATE OR REPLACE FUNCTION undodb._store_kept_images(rel oid, layout_id bigint, old_id uuid, new_id uuid) RETURNS void
LANGUAGE sql AS $$
  INSERT INTO undodb.changes (action, layout, op, rows, before, after, large_values)
  VALUES ((undodb._open_action()).id, layout_id, 'update', 1, ARRAY[undodb._value_reference(old_id)],
          ARRAY[undodb._value_reference(new_id)], ARRAY[old_id, new_id]);
  SELECT undodb._tallied(rel, 'update', 1);
$$;

-- Deletes those of the values that nothing refers to. One that a writer has just taken up is left to a later purge.
CREATE OR REPLACE FUNCTION undodb._delete_unused_values(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  ids := ARRAY(SELECT id FROM undodb.large_values v
               WHERE id = ANY (ids) AND action IS NULL AND NOT EXISTS (SELECT FROM undodb.large_value_reuses r WHERE r.value = v.id)
               FOR UPDATE SKIP LOCKED);
  -- Asked again, now that no writer can come in between.
  DELETE FROM undodb.large_values v WHERE id = ANY (ids) AND NOT EXISTS (SELECT FROM undodb.large_value_reuses r WHERE r.value = v.id);
END $$;

-- Each action has lost a change that referred to the value beside it.
CREATE OR REPLACE FUNCTION undodb._release_values(action_ids bigint[], value_ids uuid[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
  WITH released AS (
    SELECT DISTINCT * FROM unnest(action_ids, value_ids) lost (action, value)
    WHERE NOT EXISTS (SELECT FROM undodb.changes c WHERE c.action = lost.action AND lost.value = ANY (c.large_values))
  ), reuses AS (
    DELETE FROM undodb.large_value_reuses r USING released WHERE (r.value, r.action) = (released.value, released.action)
  )
  UPDATE undodb.large_values v SET action = NULL FROM released WHERE (v.id, v.action) = (released.value, released.action);
  PERFORM undodb._delete_unused_values(value_ids);
END $$;
