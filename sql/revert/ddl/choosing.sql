-- Taking back less than a whole schema change: one table or column of it, or all that can be.

-- The differences of these items. A table's or any other object's main item stands for all of its items, and a column for
-- those that are about it.
CREATE OR REPLACE FUNCTION undodb._differences_about(differences jsonb, names jsonb) RETURNS bigint[]
LANGUAGE sql IMMUTABLE AS $$
  WITH d AS MATERIALIZED (
    SELECT *, substring(item ->> 'key' FROM '[0-9]+/[0-9]+$') AS column_key, names ? (before ->> 'name') OR names ? (after ->> 'name') AS is_named
    FROM undodb._each_difference(differences))
  SELECT ARRAY(SELECT n FROM d WHERE is_named OR item -> 'object_oid' IN (SELECT item -> 'object_oid' FROM d WHERE is_named AND (item ? 'is_main' OR fate = 'created'))
                                    OR column_key IN (SELECT column_key FROM d WHERE is_named AND kind = 'column')
                                    OR item -> 'oid' IN (SELECT item -> 'oid' FROM d WHERE is_named AND kind = 'index'))
$$;

CREATE OR REPLACE FUNCTION undodb._split_differences(differences jsonb, places bigint[], OUT those jsonb, OUT others jsonb)
LANGUAGE sql STABLE AS $$
  SELECT coalesce(jsonb_agg(d) FILTER (WHERE n = ANY (places)), '[]'), coalesce(jsonb_agg(d) FILTER (WHERE n <> ALL (places)), '[]')
  FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n)
$$;

-- The names of the items that belong to the selected table, with its partitions and sequences, or to its selected columns.
CREATE OR REPLACE FUNCTION undodb._selected_items(selection undodb.selection, differences jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  WITH RECURSIVE d AS MATERIALIZED (SELECT *, undodb._object_name(item) AS object FROM undodb._each_difference(differences)),
  tables (name) AS (
    SELECT object FROM d WHERE item ->> 'table_id' = selection.table_id::text
    UNION
    SELECT object FROM tables JOIN d ON item ->> 'parent' = name OR kind = 'column' AND item @> '{"is_inherited": true}'
  ), chosen AS (
    SELECT * FROM d WHERE object IN (SELECT name FROM tables) AND (selection.columns IS NULL OR fate IS NULL AND CASE
      WHEN kind = 'column' THEN ARRAY[before ->> 'own_name', after ->> 'own_name'] && selection.columns
      WHEN kind IN ('constraint', 'index') AND after IS NULL THEN EXISTS (
        SELECT FROM undodb._statements(item ->> 'make') tokens, unnest(tokens[array_position(tokens, '('):]) token
        WHERE undodb._as_name(token) = ANY (selection.columns)) END))
  SELECT coalesce(jsonb_agg(name), '[]') FROM (
    SELECT item -> 'name' FROM chosen
    UNION ALL
    SELECT s.main -> 'name' FROM d s JOIN chosen c ON c.kind = 'column' AND s.main @> '{"follows_table": true}'
    WHERE s.item ->> 'make' LIKE '% OWNED BY ' || substr(c.item ->> 'name', length('column ') + 1)
       OR starts_with(s.item ->> 'make', format('ALTER TABLE %s ALTER %I ADD ', c.object, c.item ->> 'own_name'))) names (name)
  WHERE selection.row_key IS NULL
$$;

-- The names of the items that are known not to come back. An invalid index is among them, since it usually cannot be
-- built. A table whose rows were not saved comes back empty, and such a column does not.
CREATE OR REPLACE FUNCTION undodb._lost_items(change undodb.schema_changes) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT coalesce(jsonb_agg(before -> 'name'), '[]') FROM undodb._each_difference(change.differences)
  WHERE before ->> 'caveat' LIKE '% invalid' OR EXISTS (
    SELECT FROM unnest(change.obstacles) obstacle
    WHERE starts_with(obstacle, format('undodb cannot bring back %s as it was', before ->> 'name'))
       OR starts_with(obstacle, 'the rows of ') AND kind = 'column' AND fate IS NULL AND before IS NOT NULL AND before ->> 'conversion' IS DISTINCT FROM 'kept')
$$;

-- The later action that last changed the object of a conflict, or made something that names it.
CREATE OR REPLACE FUNCTION undodb._with_later_action(conflict jsonb, plan undodb.plan, change undodb.schema_changes) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT conflict - '{items,is_in_rows}'::text[] || coalesce((
    SELECT jsonb_build_object('action', a.handle, 'changed_by', a.actor)
    FROM undodb.schema_changes c JOIN undodb.reachable_actions a ON a.id = c.action
    WHERE NOT conflict ? 'is_in_rows' AND c.id > change.id AND a.undone_by IS NULL AND NOT a.is_undo AND a.id <> ALL (plan.undone_actions)
      AND strpos(c.differences::text, btrim((conflict -> 'table_name')::text, '"')) > 0
    ORDER BY EXISTS (SELECT FROM undodb._each_difference(c.differences) WHERE conflict -> 'items' ? (item ->> 'name')) DESC, c.id DESC LIMIT 1), '{}')
$$;

-- Tries the change with a merge, and rolls that back.
CREATE OR REPLACE FUNCTION undodb._would_merge(plan undodb.plan, change undodb.schema_changes, to_restore jsonb) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF plan.on_conflict <> 'fail' THEN
    RETURN false;
  END IF;
  plan.on_conflict := 'merge';
  PERFORM undodb._undo_schema_change(plan, change, to_restore, '[]');
  RAISE SQLSTATE 'UDX02';
EXCEPTION WHEN SQLSTATE 'UDX02' OR SQLSTATE 'UD001' THEN
  RETURN SQLSTATE = 'UDX02';
END $$;

-- Takes back what the plan selects of a change. Under skip, whatever is in a conflict is left out and the rest is tried
-- again, so one object never keeps the others.
CREATE OR REPLACE FUNCTION undodb._undo_what_can_be(plan undodb.plan, change undodb.schema_changes, to_restore jsonb,
                                                    INOUT waiting jsonb, OUT skipped jsonb)
LANGUAGE plpgsql AS $$
DECLARE
  left_over jsonb := '[]';
  split record;
  conflicts text;
BEGIN
  skipped := (SELECT coalesce(jsonb_agg(jsonb_build_object('reason', obstacle)), '[]') FROM unnest(change.obstacles) obstacle);
  IF (plan.selection).table_id IS NOT NULL THEN
    SELECT those, others INTO change.differences, left_over FROM undodb._split_differences(
      change.differences, undodb._differences_about(change.differences, undodb._selected_items(plan.selection, change.differences)));
  END IF;
  split := undodb._split_differences(change.differences, CASE WHEN skipped = '[]' THEN '{}'
                                                              ELSE undodb._differences_about(change.differences, undodb._lost_items(change)) END);
  LOOP
    left_over := left_over || split.those;
    change.differences := split.others;
    EXIT WHEN change.differences = '[]';
    BEGIN
      waiting := undodb._undo_schema_change(plan, change, to_restore, waiting);
      EXIT;
    EXCEPTION WHEN SQLSTATE 'UD001' THEN
      GET STACKED DIAGNOSTICS conflicts = PG_EXCEPTION_DETAIL;
    END;
    IF NOT undodb._skips(plan) THEN
      PERFORM undodb._raise_schema_conflicts(jsonb_build_array(conflict || jsonb_build_object('next', CASE
        WHEN undodb._would_merge(plan, change, to_restore) THEN 'merge'
        WHEN conflict ? 'action' OR conflicts::jsonb -> 0 ? 'is_in_rows' THEN 'cascade'
        WHEN EXISTS (SELECT FROM undodb.saved_rows WHERE action = change.action AND rows > 0) THEN 'salvage' END)))
      FROM undodb._with_later_action(conflicts::jsonb -> 0, plan, change) conflict;
    END IF;
    skipped := skipped || (SELECT jsonb_agg(c) FROM (SELECT DISTINCT ON (c -> 'table_name') c - '{items,is_in_rows}'::text[]
                                                     FROM jsonb_array_elements(conflicts::jsonb) WITH ORDINALITY e (c, n)
                                                     ORDER BY c -> 'table_name', n) firsts (c));
    split := undodb._split_differences(change.differences, undodb._differences_about(
      change.differences, jsonb_path_query_array(conflicts::jsonb, '$[*].items[*]')));
    IF split.those = '[]' THEN  -- the conflict is in something that the change did not touch
      split := undodb._split_differences(change.differences, ARRAY(SELECT generate_series(1, jsonb_array_length(change.differences))::bigint));
    END IF;
  END LOOP;
  IF left_over <> '[]' OR skipped <> '[]' THEN
    PERFORM undodb._leave_schema_change(plan, change, change.differences = '[]');
    UPDATE undodb.remaining_schema_changes SET differences = left_over WHERE (action, left_by, id) = (change.action, plan.undo, change.id);
  END IF;
END $$;
