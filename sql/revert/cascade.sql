-- on_conflict 'cascade': the later actions that are in the way join the plan, until nothing is.

-- The actions still in effect that have written under these layouts since a change.
CREATE OR REPLACE FUNCTION undodb._in_effect_since(plan undodb.plan, layout_ids bigint[], since bigint)
RETURNS TABLE (id bigint, handle text, reshapes boolean)
LANGUAGE sql STABLE AS $$
  SELECT a.id, a.handle, c.reshapes
  FROM (SELECT action, bool_or(op IN ('drop', 'alter')) FROM undodb.all_changes WHERE layout = ANY (layout_ids) AND id >= since
        GROUP BY action) c (action, reshapes)
  JOIN undodb.actions a ON a.id = c.action AND a.undone_by IS NULL AND a.id <> plan.undo
  WHERE NOT a.is_undo OR a.handle = ANY (plan.handles)
$$;

-- Where each layout's images have their table's key.
CREATE OR REPLACE FUNCTION undodb._key_places(roots oid[]) RETURNS TABLE (layout bigint, root oid, places int[])
LANGUAGE sql STABLE AS $$
  SELECT l.id, root, places FROM unnest(roots) root, undodb._layouts_of(root) l, undodb._positions(l, undodb._layout_table(l)) positions,
         LATERAL (SELECT ARRAY(SELECT positions[n] FROM unnest(undodb._key_positions(root, undodb._key_columns(root))) n)) p (places)
  WHERE places <> '{}' AND 0 < ALL (places)
$$;

-- Follows each row from the plan's actions to its next writer, and on from all that this one wrote. The conflicts would
-- show the same actions, but only one for each row at each attempt.
CREATE OR REPLACE FUNCTION undodb._later_writers_of_rows(plan undodb.plan) RETURNS text[]
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  keyed jsonb := (SELECT jsonb_agg(k) FROM undodb._key_places(undodb._partition_roots(plan.span)) k);
  layout_ids bigint[] := ARRAY(SELECT layout FROM jsonb_to_recordset(keyed) k (layout bigint));
  since bigint := undodb._first_change(plan.span);
  writers jsonb := (SELECT jsonb_object_agg(id, handle) FROM undodb._in_effect_since(plan, layout_ids, since));
  writes undodb.span := undodb._remaining(ARRAY(SELECT value FROM jsonb_each_text(writers)));
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE results AS (
      SELECT DISTINCT ON (root, key, action) root, key, action, id, version
      FROM (SELECT k.root, k.places, c.action, c.id, unnest(c.before) AS before, unnest(c.after) AS after
            FROM undodb._changes_in(writes) c JOIN jsonb_to_recordset(keyed) k (layout bigint, root oid, places int[]) USING (layout)) pairs,
           LATERAL (VALUES (before, NULL), (after, hashtextextended(after, 0))) sides (image, version),
           LATERAL (SELECT undodb._key_text(image, places) COLLATE "C") found (key)
      WHERE image IS NOT NULL AND before IS DISTINCT FROM after ORDER BY root, key, action, id DESC, version NULLS LAST
    ), followers AS MATERIALIZED (
      -- Nobody is in the way of an action whose version the row has come back to.
      SELECT DISTINCT action, follower
      FROM (SELECT action, version, lag(action) OVER newest_first AS follower, first_value(version) OVER newest_first AS latest
            FROM results WINDOW newest_first AS (PARTITION BY root, key ORDER BY id DESC)) ordered
      WHERE version IS DISTINCT FROM latest
    ), reached (action) AS (
      SELECT unnest(undodb._actions_in(plan.span))
      UNION
      SELECT follower FROM reached JOIN followers USING (action)
    )
    SELECT writers ->> action::text FROM reached WHERE writers ? action::text);
END $$;

-- The actions that the conflicts name. Where one names only a table, it is those that dropped or retyped it, or else all
-- that wrote to it.
CREATE OR REPLACE FUNCTION undodb._named_in(plan undodb.plan, conflicts jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  tables text[] := ARRAY(SELECT DISTINCT c ->> 'table_name' FROM jsonb_array_elements(conflicts) c
                         WHERE num_nonnulls(c ->> 'key', c ->> 'action', c ->> 'actions') = 0);
  layout_ids bigint[] := ARRAY(SELECT id FROM undodb.layouts l
                               WHERE tables <> '{}' AND coalesce(undodb._table_name(undodb._layout_table(l)), table_name) = ANY (tables));
  since bigint := (SELECT min(id) FROM undodb.all_changes WHERE action = ANY (undodb._actions_in(plan.span)));
BEGIN
  RETURN ARRAY(
    SELECT named FROM jsonb_array_elements(conflicts) c, unnest(undodb._text_array(c -> 'actions') || (c ->> 'action')) named
    WHERE named IS NOT NULL
    UNION
    SELECT handle FROM (SELECT *, bool_or(reshapes) OVER () AS any_reshapes FROM undodb._in_effect_since(plan, layout_ids, since)
                        WHERE handle <> ALL (plan.handles) AND layout_ids <> '{}') later
    WHERE reshapes OR NOT any_reshapes);
END $$;

-- The actions to add to the plan after these conflicts. They are locked, and can be undone.
CREATE OR REPLACE FUNCTION undodb._dependants(plan undodb.plan, conflicts jsonb) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  later text[] := ARRAY(
    SELECT unnest(CASE WHEN plan.moment IS NULL THEN undodb._named_in(plan, conflicts) || undodb._later_writers_of_rows(plan)
                       ELSE undodb._rewound_actions(plan) END) EXCEPT SELECT unnest(plan.handles));
BEGIN
  PERFORM undodb._lock_actions(later);
  IF plan.moment IS NOT NULL THEN
    PERFORM undodb._require_rewindable(later);
    RETURN later;
  END IF;
  -- Taking back an undo would put someone's mistake back.
  later := ARRAY(SELECT handle FROM undodb._in_effect(later) WHERE NOT is_undo);
  PERFORM undodb._refuse(why.code, format('The later action %s, by %s, is in the way and cannot be undone, because %s. Nothing was changed. '
                                          'on_conflict ''merge_or_skip'' undoes what it can.', a.handle, a.actor, why.reason), a.handle, why.reason)
  FROM undodb.actions a, undodb._why_not_undoable(a, true) why WHERE a.handle = ANY (later) AND why.code IS NOT NULL;
  RETURN later;
END $$;

-- The list of whose work goes would not be complete otherwise. A rewind has checked its tables already.
CREATE OR REPLACE FUNCTION undodb._require_recorded(plan undodb.plan) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD007', format('What came after it was not wholly recorded: %s. Nothing was changed. '
                                      'on_conflict ''merge_or_skip'' undoes what it can.', why))
  FROM unnest(undodb._partition_roots(undodb._remaining(plan.handles))) root,
       undodb._why_unrecorded_since(root, (SELECT min(created_at) FROM undodb.actions WHERE handle = ANY (plan.handles))) why
  WHERE plan.moment IS NULL AND why IS NOT NULL
$$;

-- Returns all the actions that it took back, and what it skipped.
CREATE OR REPLACE FUNCTION undodb._reverse_with_dependants(plan undodb.plan, OUT handles text[], OUT skipped jsonb)
LANGUAGE plpgsql AS $$
DECLARE
  conflicts text;
  refusal text;
  dependants text[];
BEGIN
  handles := plan.handles;
  IF plan.on_conflict <> 'cascade' THEN
    skipped := undodb._reverse_in_parts(plan);
    RETURN;
  END IF;
  FOR round IN 1 .. 200 LOOP
    BEGIN
      skipped := undodb._reverse_in_parts(plan);
      PERFORM undodb._require_recorded(plan) WHERE round > 1;
      RETURN;
    EXCEPTION WHEN SQLSTATE 'UD001' THEN
      GET STACKED DIAGNOSTICS conflicts = PG_EXCEPTION_DETAIL, refusal = MESSAGE_TEXT;
    END;
    plan.span := undodb._span_of(plan, handles);
    IF round >= 3 THEN  -- or the application could add to them for ever
      PERFORM undodb._lock_tables(undodb._partition_roots(plan.span), 'EXCLUSIVE');
    END IF;
    dependants := undodb._dependants(plan, conflicts::jsonb);
    IF dependants = '{}' THEN
      PERFORM undodb._require_recorded(plan);
      EXIT WHEN plan.moment IS NOT NULL OR undodb._merges(plan);
      -- What is left in the way is the mark of other undos, and a merge steps over that.
      plan.on_conflict := 'merge';
    END IF;
    handles := handles || dependants;
    plan.handles := handles;
  END LOOP;
  PERFORM undodb._fail('UD001', refusal, conflicts);
END $$;

-- {dependants, taken_from}: the first 1,000 of the actions, and how many of them each actor loses.
CREATE OR REPLACE FUNCTION undodb._whose_work(handles text[]) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  WITH taken AS MATERIALIZED (SELECT handle, actor, db_user, created_at, statement FROM undodb.actions WHERE handle = ANY (handles))
  SELECT jsonb_build_object(
    'dependants', ARRAY(SELECT to_jsonb(t) FROM taken t ORDER BY created_at LIMIT 1000),
    'taken_from', (SELECT coalesce(jsonb_object_agg(actor, n), '{}') FROM (SELECT actor, count(*) AS n FROM taken GROUP BY actor) by_actor))
$$;
