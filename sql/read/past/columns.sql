-- Which of today's columns the table had at the moment, and whether a migration has changed their values since.

-- Whether a value prints the same after a cast from one column's type to the other's, provided that the cast lost nothing.
CREATE OR REPLACE FUNCTION undodb._cast_keeps_text(old jsonb, new jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE
    WHEN old -> 'type_oid' = new -> 'type_oid' AND old -> 'type' = new -> 'type' THEN undodb._shapes_agree(old -> 'shapes', new -> 'shapes', true)
    WHEN new ->> 'base' IN ('text', 'character varying') OR new_is_enum
      THEN old ->> 'base' IN ('text', 'character varying', 'smallint', 'integer', 'bigint', 'numeric', 'uuid') OR old_is_enum
    WHEN new ->> 'type' IN ('smallint', 'integer', 'bigint') THEN old ->> 'base' IN ('smallint', 'integer', 'bigint')
    WHEN new ->> 'base' = 'numeric' THEN old ->> 'base' IN ('smallint', 'integer', 'bigint', 'numeric') AND (
      new ->> 'type' = 'numeric' OR split_part(new ->> 'type', ',', 2) = split_part(old ->> 'type', ',', 2) AND new ->> 'type' LIKE 'numeric(%')
    ELSE old -> 'type' = new -> 'type' AND undodb._shapes_agree(old -> 'shapes', new -> 'shapes', false) END
  FROM (SELECT old -> 'shapes' -> 0 ? 'labels' AND jsonb_array_length(old -> 'shapes') = 1 AND old ->> 'base' NOT LIKE '%[]',
               new -> 'shapes' -> 0 ? 'labels' AND jsonb_array_length(new -> 'shapes') = 1 AND new ->> 'base' NOT LIKE '%[]'
       ) kinds (old_is_enum, new_is_enum)
$$;

-- A column whose stored text may differ from what it was under this layout, or NULL.
CREATE OR REPLACE FUNCTION undodb._converted_column(layout undodb.layouts, rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT min(new ->> 'name') FROM undodb._column_pairs(layout, rel)
  WHERE old IS NOT NULL AND new IS NOT NULL AND undodb._cast_keeps_text(old, new) IS NOT TRUE
$$;

-- A schema change that gives a column other values, or an undo that brings some back, leaves no row changes. The rows
-- that were saved before the first of those then stand in for the table. Returns their first batch, or NULL for none.
CREATE OR REPLACE FUNCTION undodb._past_snapshot(rel oid, moment timestamptz, later undodb.actions[]) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
  recomputed bigint := (SELECT min(e.moment) FROM undodb.table_events e JOIN undodb._recording_tables(rel) USING (table_id)
                        WHERE CASE WHEN e.event = 'recomputed' THEN undodb._event_is_after(e, _past_snapshot.moment) END);
  first record;
BEGIN
  SELECT s.id, a.tier INTO first
  FROM undodb._past_saves(rel, ARRAY(SELECT id FROM unnest(later))) s JOIN unnest(later) a ON a.id = s.action
  WHERE s.loss = 'alter' AND (a.is_undo OR a.undone_by IS NOT NULL OR a.left_by IS NOT NULL OR EXISTS (
    SELECT FROM undodb.schema_changes c, undodb._each_difference(c.differences) d
    WHERE (c.action, c.id) = (s.action, s.schema_change) AND d.kind = 'column' AND d.before ->> 'conversion' <> 'kept'))
  ORDER BY s.id LIMIT 1;
  IF recomputed < coalesce(first.id, recomputed + 1) OR first.tier <> 'reversible' THEN
    PERFORM undodb._fail_unreadable(rel, 'a migration has given a column new values since, and the old ones were not saved');
  ELSIF first.id IS NOT NULL AND (SELECT count(*) FROM undodb._recording_tables(rel)) > 1 THEN
    PERFORM undodb._fail_unreadable(rel, 'a migration has given a column new values since, in each partition or child by itself');
  END IF;
  RETURN first.id;
END $$;

-- Without event triggers a migration leaves no date, but the catalog's rows still have the xid that wrote them.
CREATE OR REPLACE FUNCTION undodb._may_have_migrated(rel oid, moment timestamptz, layout_then bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  age_then int := least(
    (SELECT age(xmin) FROM undodb.layouts WHERE id = layout_then),
    (SELECT age(xid::xid) FROM undodb.actions WHERE created_at <= moment AND age(xid::xid) >= age(xmin) ORDER BY created_at DESC LIMIT 1));
BEGIN
  RETURN NOT undodb._follows_ddl() AND EXISTS (
    SELECT FROM undodb._family(rel) member JOIN pg_class c ON c.oid = member JOIN pg_attribute a ON a.attrelid = c.oid
    WHERE a.attnum > 0 AND NOT a.attisdropped AND age(a.xmin) < age_then AND (c.relfilenode NOT IN (c.oid, 0) OR a.atthasmissing));
END $$;

-- The newest layout at the moment. If a restore came next, its twin from after the restore, whose numbers still hold.
CREATE OR REPLACE FUNCTION undodb._layout_at(rel oid, moment timestamptz) RETURNS undodb.layouts
LANGUAGE plpgsql STABLE AS $$
DECLARE
  wanted uuid := undodb._table_id(rel);
  earlier undodb.layouts := (SELECT l FROM undodb.layouts l WHERE table_id = wanted AND id <= undodb._id_at(moment) ORDER BY id DESC LIMIT 1);
  following undodb.layouts := (SELECT l FROM undodb.layouts l WHERE table_id = wanted AND id > undodb._id_at(moment) ORDER BY id LIMIT 1);
BEGIN
  IF earlier.id IS NULL THEN
    PERFORM undodb._fail_unreadable(rel, 'its history starts only at ' || undodb._time_in_words(coalesce(following.id, undodb._id_at(now()))));
  END IF;
  IF earlier.origin <> following.origin AND (
    SELECT bool_and(jsonb_path_query_array(earlier.columns, field) = jsonb_path_query_array(following.columns, field))
    FROM unnest(ARRAY['$.name', '$.type', '$.shapes.labels[*][1]']::jsonpath[]) field) THEN
    RETURN following;
  END IF;
  RETURN earlier;
END $$;

-- A layout is stored once, so a column that was dropped and brought back is only in older ones than the newest.
CREATE OR REPLACE FUNCTION undodb._columns_at(rel oid, newest undodb.layouts, later undodb.actions[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  is_restored_later boolean := EXISTS (SELECT FROM undodb._past_saves(rel, undodb._undone_by_any(later)));
BEGIN
  RETURN ARRAY(
    SELECT DISTINCT new ->> 'name' FROM undodb.layouts l, undodb._column_pairs(l, rel)
    WHERE l.table_id = newest.table_id AND (l.id = newest.id OR l.id < newest.id AND l.origin = newest.origin AND NOT is_restored_later)
      AND old IS NOT NULL AND new IS NOT NULL);
END $$;

CREATE OR REPLACE FUNCTION undodb._require_readable_layout(past undodb.past, layout undodb.layouts, relid oid) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
  PERFORM undodb._fail_unreadable(past.rel, CASE
    -- A dropped child's columns go by name, in whatever order it had them.
    WHEN layout.table_id = undodb._table_id(relid) AND undodb._columns_are_ambiguous(layout, relid)
      THEN 'its columns cannot be matched with those that it had'
    WHEN past.snapshot IS NULL
      THEN 'the type of its column ' || quote_ident(undodb._converted_column(layout, relid)) || ' has changed, and the old values were not saved'
  END);
END $$;
