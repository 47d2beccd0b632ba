-- Works out which changes lie between a moment and now, and refuses wherever the answer would be a guess.

CREATE OR REPLACE FUNCTION undodb._fail_unreadable(rel oid, why text) RETURNS void
LANGUAGE sql STABLE STRICT AS $$
  SELECT undodb._fail('UD007', format('%s cannot be read as it was then: %s. Choose a later time, or see what one action '
                                      'changed with undodb show.', rel::regclass, why))
$$;

-- The layouts that can hold the table's rows, each with the table that has its columns today.
CREATE OR REPLACE FUNCTION undodb._past_layouts(rel oid)
RETURNS TABLE (layout undodb.layouts, relid oid, joined bigint, is_dropped boolean)
LANGUAGE sql STABLE ROWS 3 AS $$
  SELECT l, coalesce(t.relid, rel), t.joined, t.relid IS NULL FROM undodb._recording_tables(rel) t JOIN undodb.layouts l USING (table_id)
$$;

-- The rows that the actions saved from those tables, by the batch.
CREATE OR REPLACE FUNCTION undodb._past_saves(rel oid, action_ids bigint[])
RETURNS TABLE (action bigint, id bigint, schema_change bigint, loss undodb.loss, layout undodb.layouts, relid oid, is_dropped boolean)
LANGUAGE sql STABLE ROWS 3 AS $$
  SELECT s.action, s.id, s.schema_change, s.loss, p.layout, p.relid, p.is_dropped
  FROM undodb.saved_rows s JOIN undodb._past_layouts(rel) p ON (p.layout).id = s.layout
  WHERE s.loss IS NOT NULL AND s.action IN (SELECT unnest(action_ids))
$$;

-- A column whose stored text may differ from what it was under this layout, or NULL. Widening keeps the text.
CREATE OR REPLACE FUNCTION undodb._converted_column(layout undodb.layouts, rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT min(new ->> 'name') FROM undodb._column_pairs(layout, rel)
  WHERE old IS NOT NULL AND new IS NOT NULL AND NOT (
    undodb._shapes_agree(old -> 'shapes', new -> 'shapes', false) AND (
      old -> 'type' = new -> 'type' OR undodb._types_agree(old ->> 'base', new ->> 'base') AND (
        new ->> 'type' IN ('text', 'numeric') OR starts_with(new ->> 'type', 'character varying')
        OR old ->> 'base' <> 'numeric' AND new ->> 'type' IN ('smallint', 'integer', 'bigint'))))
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
  WHERE s.loss = 'alter' AND (a.is_undo OR a.undone_by IS NOT NULL OR a.left_by IS NOT NULL OR s.id < recomputed
                              OR undodb._converted_column(s.layout, s.relid) IS NOT NULL)
  ORDER BY s.id LIMIT 1;
  IF recomputed < coalesce(first.id, recomputed + 1) OR first.tier <> 'reversible' THEN
    PERFORM undodb._fail_unreadable(rel, 'a migration has given a column new values since, and the old ones were not saved');
  ELSIF first.id IS NOT NULL AND (SELECT count(*) FROM undodb._recording_tables(rel)) > 1 THEN
    PERFORM undodb._fail_unreadable(rel, 'a migration has given a column new values since, in each partition or child by itself');
  END IF;
  RETURN first.id;
END $$;

-- Why the table, or a part of it, is not the one that stood at the moment. NULL if it is.
CREATE OR REPLACE FUNCTION undodb._why_another_table(rel oid, moment timestamptz, later undodb.actions[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  undone_since bigint[] := ARRAY(
    SELECT a.id FROM unnest(later) u JOIN undodb.reversals r ON r.undo = u.handle JOIN undodb.actions a ON a.handle = r.action
    WHERE u.is_undo EXCEPT SELECT id FROM unnest(later));
BEGIN
  RETURN CASE
    WHEN EXISTS (SELECT FROM undodb._past_saves(rel, undone_since) WHERE loss = 'drop')
      THEN 'it, or a partition of it, was in a dropped state'
    WHEN EXISTS (SELECT FROM undodb._past_saves(rel, ARRAY(SELECT id FROM unnest(later) WHERE tier <> 'reversible')) WHERE loss = 'drop')
      THEN 'an irreversible action has dropped a partition or child of it since'
    WHEN EXISTS (SELECT FROM undodb._with_ancestors(rel) a JOIN pg_partitioned_table p ON p.partdefid = a.relid
                 JOIN undodb.children c ON c.parent = undodb._table_id(p.partrelid) WHERE c.joined > undodb._id_at(moment))
      THEN 'it is a default partition, and a newer partition has taken over some of its range'
  END;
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
    WHERE a.attnum > 0 AND NOT a.attisdropped AND age(a.xmin) < age_then AND (c.relfilenode NOT IN (c.oid, 0) OR a.atthasmissing)
      AND age(a.xmin) < (SELECT age(xmin) FROM pg_type WHERE oid = c.reltype));
END $$;

CREATE OR REPLACE FUNCTION undodb._plan_past(rel oid, moment timestamptz) RETURNS undodb.past
LANGUAGE plpgsql STABLE AS $$
DECLARE
  later undodb.actions[];
  layout_then undodb.layouts;
  past undodb.past;
BEGIN
  PERFORM undodb._fail_unreadable(rel, undodb._why_unrecorded_since(rel, moment));
  SELECT * INTO layout_then FROM undodb.layouts WHERE table_id = undodb._table_id(rel) AND id <= undodb._id_at(moment) ORDER BY id DESC LIMIT 1;
  IF NOT FOUND THEN
    PERFORM undodb._fail_unreadable(rel, 'its history starts only at ' || undodb._time_in_words(coalesce(
      (SELECT min(id) FROM undodb.layouts WHERE table_id = undodb._table_id(rel)), undodb._id_at(now()))));
  END IF;
  past.rel := rel;
  SELECT coalesce(array_agg(id), '{}'), coalesce(array_agg(a) FILTER (WHERE is_undo OR id IN (SELECT action FROM undodb.saved_rows)), '{}')
  INTO past.actions, later FROM undodb._actions_after(moment) a;
  PERFORM undodb._fail_unreadable(rel, undodb._why_another_table(rel, moment, later));
  past.snapshot := undodb._past_snapshot(rel, moment, later);
  past.columns := ARRAY(SELECT new ->> 'name' FROM undodb._column_pairs(layout_then, rel) WHERE old IS NOT NULL AND new IS NOT NULL);
  IF past.snapshot IS NULL AND undodb._may_have_migrated(rel, moment, layout_then.id) THEN
    PERFORM undodb._fail_unreadable(rel, 'its columns may have been rewritten since, which undodb cannot tell without event triggers');
  END IF;
  -- A layout is stored once, so after a change and its undo an older one is in force again.
  IF coalesce(undodb._stored_layout(undodb._signature(rel, undodb._table_id(rel))) > layout_then.id, true) THEN
    PERFORM undodb._require_readable_layout(past, layout_then, rel);
  END IF;
  RETURN past;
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
