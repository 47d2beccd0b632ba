-- An undo as an action: which actions it takes, and how it marks them.

-- The actions, and all that those among them that are undos have undone or redone.
CREATE OR REPLACE FUNCTION undodb._with_reversed(handles text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT handles || ARRAY(SELECT action FROM undodb.reversals WHERE undo = ANY (handles)));
END $$;

-- Whether an undo's effect has been taken back by other means: after undo, redo and a second undo of the
-- action, undoing the redo must not apply the inverse again.
CREATE OR REPLACE FUNCTION undodb._is_superseded(undo_handle text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT EXISTS (SELECT FROM undodb.reversals r JOIN undodb.actions a ON a.handle = r.action
                   WHERE r.undo = undo_handle AND NOT a.is_undo AND (a.undone_by IS NOT NULL) <> r.left_undone));
END $$;

-- The actions that are still in effect. An undo of another action in the set is left out: that one's own
-- state already says whether it counts.
CREATE OR REPLACE FUNCTION undodb._in_effect(handles text[]) RETURNS SETOF undodb.actions
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT * FROM undodb.actions a
  WHERE a.handle = ANY (handles) AND a.undone_by IS NULL AND NOT undodb._is_blank(a)
    AND NOT (a.is_undo AND (undodb._is_superseded(a.handle) OR EXISTS (
      SELECT FROM undodb.reversals r WHERE r.undo = a.handle AND r.action = ANY (handles))))
  ORDER BY a.created_at, a.id;
END $$;

CREATE OR REPLACE FUNCTION undodb._why_not_undoable(action undodb.actions, is_operator boolean, OUT code text, OUT reason text)
LANGUAGE plpgsql AS $$
DECLARE
  call undodb.tool_calls;
BEGIN
  IF action.tier <> 'reversible' THEN
    SELECT * INTO call FROM undodb.tool_calls c WHERE c.handle = action.handle;
  END IF;
  IF undodb._is_unsent(call) THEN
    RETURN;
  ELSIF undodb._why_not_compensable(call) IS NOT NULL THEN
    code := 'UD007';
    reason := undodb._why_not_compensable(call);
  ELSIF action.is_erased THEN
    code := 'UD007';
    reason := 'some of its rows were erased from the history';
  ELSIF action.tier = 'irreversible' THEN
    code := 'UD007';
    reason := 'it was irreversible: ' || array_to_string(action.reasons, '; ');
  ELSIF NOT is_operator AND action.undo_until < clock_timestamp() THEN
    code := 'UD002';
    reason := format('its time for undo ended at %s', date_trunc('second', action.undo_until));
  END IF;
END $$;

-- The action that the undo's own writes go to. One that was begun and is still blank becomes the undo.
CREATE OR REPLACE FUNCTION undodb._start_undo(named text) RETURNS undodb.actions
LANGUAGE plpgsql AS $$
DECLARE
  latest undodb.actions := undodb._latest_action();
  pointer text;
BEGIN
  IF (latest.is_open AND undodb._is_blank(latest)) IS NOT TRUE THEN
    PERFORM undodb._start_action(NULL, NULL, false);
  END IF;
  UPDATE undodb.actions a SET is_undo = true, counts_rows = true, undoes = named,
         statement = CASE WHEN named IS NULL THEN 'SELECT undodb.undo_since(?, ?)' ELSE 'SELECT undo(?)' END
  WHERE a.ctid = undodb._action_address()
  RETURNING undodb._point_at(a.ctid) INTO pointer;
  RETURN undodb._latest_action();
END $$;

-- Undoing an undo puts what it had undone back in effect, and so on down.
CREATE OR REPLACE FUNCTION undodb._mark_undone(handles text[], undo_handle text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  WITH reversed AS (
    INSERT INTO undodb.reversals (undo, action, left_undone, was_undone, is_direct)
    SELECT undo_handle, handle, true, false, true FROM unnest(handles) handle
    UNION ALL
    SELECT undo_handle, action, NOT left_undone, left_undone, false FROM undodb.reversals WHERE undo = ANY (handles)
    ON CONFLICT DO NOTHING
    RETURNING action, left_undone
  )
  UPDATE undodb.actions a SET undone_by = CASE WHEN r.left_undone THEN undo_handle END, is_open = false
  FROM reversed r WHERE a.handle = r.action;
  UPDATE undodb.actions SET is_open = false WHERE handle = undo_handle;
END $$;

CREATE OR REPLACE FUNCTION undodb._row_count(action_ids bigint[]) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(sum(rows), 0) FROM undodb.all_changes WHERE action = ANY (action_ids));
END $$;

-- Reverses the actions and records that it did. With nothing left to write, it leaves no trace.
CREATE OR REPLACE FUNCTION undodb._apply_undo(handles text[], named text, on_conflict text, dry_run boolean) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  calls text[] := ARRAY(SELECT handle FROM undodb.tool_calls WHERE handle = ANY (handles));
  ids bigint[] := ARRAY(SELECT id FROM undodb.actions WHERE handle = ANY (handles) AND handle NOT IN (SELECT unnest(calls)));
  undo undodb.actions;
  plan undodb.plan;
  skipped jsonb := '[]';
  written bigint;
BEGIN
  undo := undodb._start_undo(named);
  IF ids <> '{}' THEN
    plan.handles := ARRAY(SELECT unnest(handles) EXCEPT SELECT unnest(calls));
    plan.undo := undo.id;
    plan.on_conflict := on_conflict;
    skipped := undodb._reverse_patiently(plan);
  END IF;
  -- A row that had to be deleted and inserted again still counts once.
  written := least(undodb._row_count(ARRAY[undo.id]), undodb._row_count(ids));
  IF EXISTS (SELECT FROM undodb.all_changes WHERE action = ANY (ids) AND op = 'schema') THEN
    written := undodb._row_count(ids) - jsonb_array_length(jsonb_path_query_array(skipped, '$.table_name'));  -- a restore is not recorded row by row
  END IF;
  IF dry_run OR (skipped <> '[]' AND calls = '{}' AND NOT EXISTS (SELECT FROM undodb.all_changes WHERE action = undo.id)) THEN
    RAISE SQLSTATE 'UDX02';
  END IF;
  PERFORM undodb._mark_undone(handles, undo.handle);
  PERFORM undodb._note_skipping(ids, undo) WHERE skipped <> '[]';
  IF calls <> '{}' THEN
    PERFORM undodb._take_back_effects(calls, undo.handle);
  END IF;
  PERFORM undodb._advance_sequences(ids);
  PERFORM undodb._latest_action();
  RETURN jsonb_build_object('handle', undo.handle, 'rows', written, 'skipped', skipped);
EXCEPTION WHEN SQLSTATE 'UDX02' THEN
  RETURN jsonb_build_object('handle', NULL, 'rows', written, 'skipped', skipped);
END $$;

-- "named" is the handle that the caller gave. With "leaves_out", what cannot be undone is listed and left out.
-- No setting of the caller's may change how images are read, or have plans with values in them sent back.
CREATE OR REPLACE FUNCTION undodb._undo(handles text[], named text, on_conflict text, dry_run boolean, leaves_out boolean)
RETURNS jsonb LANGUAGE plpgsql SET jit = off SET work_mem = '8MB' SET hash_mem_multiplier = 2 SET array_nulls = on SET xmloption = content
SET enable_nestloop = on SET enable_hashjoin = on SET enable_indexscan = on SET standard_conforming_strings = on
SET transform_null_equals = off SET client_min_messages = warning /* pinned settings */ AS $$
DECLARE
  is_operator boolean := undodb._caller_is_operator();
  action undodb.actions;
  obstacle record;
  chosen text[] := '{}';
  left_out jsonb[] := '{}';
  result jsonb := '{"handle": null, "rows": 0, "skipped": []}';
  skipped jsonb;
  compensates boolean;
BEGIN
  IF on_conflict IS NULL OR on_conflict NOT IN ('fail', 'skip', 'merge') THEN
    PERFORM undodb._fail('22023', format('on_conflict is fail, skip or merge, not %L. There is no force.', on_conflict));
  ELSIF current_setting('session_replication_role') = 'replica' THEN
    PERFORM undodb._fail('UD005', 'No foreign key is checked while session_replication_role is replica. Reset it, then undo.');
  END IF;
  -- A second undo of the same action waits here, and then finds it undone.
  PERFORM FROM undodb.actions WHERE handle = ANY (ARRAY(SELECT unnest(undodb._with_reversed(handles)))) ORDER BY id FOR UPDATE;
  -- No worker can claim one of these from here on, and one that has is seen.
  PERFORM FROM undodb.tool_calls WHERE handle = ANY (handles) ORDER BY handle FOR UPDATE;

  FOR action IN SELECT * FROM undodb._in_effect(handles) LOOP
    obstacle := undodb._why_not_undoable(action, is_operator);
    IF obstacle.code IS NULL OR (on_conflict = 'skip' AND is_operator AND undodb._is_rescuable(action)) THEN
      chosen := chosen || action.handle;
      IF obstacle.code = 'UD007' THEN
        left_out := left_out || ARRAY(SELECT jsonb_build_object('reason', r) FROM undodb._reasons_beside_steps(action) r);
      END IF;
    ELSIF leaves_out THEN
      left_out := left_out || jsonb_build_object('handle', action.handle, 'reason', obstacle.reason);
    ELSE
      PERFORM undodb._fail(obstacle.code, format('%s cannot be undone, because %s. %s', named, obstacle.reason, CASE obstacle.code
        WHEN 'UD002' THEN 'An operator can still undo it.'
        WHEN CASE WHEN undodb._is_rescuable(action) THEN 'UD007' END THEN 'An operator can bring back the rest with on_conflict ''skip''.'
        WHEN CASE WHEN named = action.task THEN 'UD007' END THEN 'on_conflict ''skip'' undoes the rest of the task.'
        WHEN CASE WHEN EXISTS (SELECT FROM undodb.tool_calls WHERE handle = action.handle) THEN 'UD007' END THEN 'Put it right by hand.'
        ELSE 'Repair the data by hand, or from a backup.' END));
    END IF;
  END LOOP;

  compensates := undodb._leaves_compensations(handles, chosen);
  IF compensates AND dry_run IS NOT TRUE THEN
    PERFORM undodb._retry_compensations(handles);
  END IF;
  IF chosen <> '{}' THEN
    result := undodb._apply_undo(chosen, named, on_conflict, coalesce(dry_run, false));
  END IF;
  IF dry_run THEN
    result := result || '{"dry_run": true}';
  END IF;
  skipped := to_jsonb(left_out) || (result -> 'skipped');
  IF skipped <> '[]' THEN
    RETURN result || jsonb_build_object('status', 'partial', 'skipped', skipped);
  END IF;
  RETURN result - 'skipped' || jsonb_build_object(
    'status', CASE WHEN compensates THEN 'compensating' WHEN chosen = '{}' THEN 'already_undone' ELSE 'undone' END);
END $$;

-- An undo that skips rows still marks its actions undone, so their tasks note it.
CREATE OR REPLACE FUNCTION undodb._note_skipping(action_ids bigint[], undo undodb.actions) RETURNS void
LANGUAGE sql AS $$
  INSERT INTO undodb.task_calls (task, outcome, obstacle)
  SELECT t.handle, jsonb_build_object('undo', undo.handle, 'is_of_task', undo.undoes IS NOT DISTINCT FROM t.handle),
         format('the undo %s skipped some rows, and left them as they were', undo.handle)
  FROM undodb.task_runs t
  WHERE t.handle IN (SELECT a.task FROM undodb.reversals r JOIN undodb.actions a ON a.handle = r.action
                     WHERE r.undo = _note_skipping.undo.handle AND a.id = ANY (action_ids))
$$;
