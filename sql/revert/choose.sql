-- Which of the actions that an undo is given it takes.

-- The actions, and all that those among them that are undos have undone or redone.
CREATE OR REPLACE FUNCTION undodb._with_reversed(handles text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT handles || ARRAY(SELECT action FROM undodb.reversals WHERE undo = ANY (handles)));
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
  ELSIF action.left_by IS NOT NULL AND NOT undodb._has_own_remainder(action) THEN
    code := 'UD001';
    reason := 'an undo that concerns it has been undone, or rewound, only in part';
  ELSIF NOT is_operator AND action.undo_until < clock_timestamp() THEN
    code := 'UD002';
    reason := format('its time for undo ended at %s', date_trunc('second', action.undo_until));
  END IF;
END $$;

-- A second undo of the same action waits here, and then finds it undone.
CREATE OR REPLACE FUNCTION undodb._lock_actions(handles text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM FROM undodb.actions WHERE handle = ANY (ARRAY(SELECT unnest(undodb._with_reversed(handles)))) ORDER BY id FOR UPDATE;
END $$;

-- Whether an undo's effect has been taken back by other means: after undo, redo and a second undo of the action, undoing
-- the redo must not apply the inverse again. It must if that second undo is among the "handles" and goes first.
CREATE OR REPLACE FUNCTION undodb._is_superseded(undo undodb.actions, handles text[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN coalesce((SELECT bool_and(undodb._has_state(a, r.was_undone, r.was_left_by))
                   FROM undodb.reversals r JOIN undodb.actions a ON a.handle = r.action
                   WHERE r.undo = _is_superseded.undo.handle AND NOT a.is_undo), false)
     AND NOT EXISTS (SELECT FROM undodb.reversals r JOIN undodb.reversals again USING (action) JOIN undodb.actions later ON later.handle = again.undo
                     WHERE r.undo = _is_superseded.undo.handle AND again.undo = ANY (handles) AND later.undone_by IS NULL
                       AND later.created_at > _is_superseded.undo.created_at);
END $$;

-- The actions that are still in effect, wholly or in part. An undo of another action in the set is left out: that one's
-- own state already says whether it counts.
CREATE OR REPLACE FUNCTION undodb._in_effect(handles text[]) RETURNS SETOF undodb.actions
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT * FROM undodb.actions a
  WHERE a.handle = ANY (handles) AND a.undone_by IS NULL AND NOT undodb._is_blank(a)
    AND NOT (a.is_undo AND (undodb._is_superseded(a, handles) OR EXISTS (
      SELECT FROM undodb.reversals r WHERE r.undo = a.handle AND r.action = ANY (handles))))
  ORDER BY a.created_at, a.id;
END $$;

-- The undos that _in_effect leaves out although they also changed, for good, the state of an action outside the set.
CREATE OR REPLACE FUNCTION undodb._straddling_undos(handles text[]) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  WITH members AS MATERIALIZED (SELECT unnest(handles) COLLATE "C" AS handle), undos AS MATERIALIZED (
    SELECT handle, created_at FROM undodb.actions u WHERE u.handle = ANY (handles) AND u.is_undo
      AND EXISTS (SELECT FROM undodb.reversals r WHERE r.undo = u.handle AND r.action IN (TABLE members))
  ), outsiders AS (
    SELECT DISTINCT ON (r.action) r.action, r.was_undone, r.was_left_by, r.undo
    FROM undos u JOIN undodb.reversals r ON r.undo = u.handle
    WHERE r.action NOT IN (TABLE members) AND NOT EXISTS (  -- one that an undo in the set does reach
      SELECT FROM undodb.reversals other WHERE other.undo = ANY (handles) AND other.action = r.action AND other.undo NOT IN (SELECT handle FROM undos))
    ORDER BY r.action, u.created_at
  )
  SELECT DISTINCT o.undo::text COLLATE "default" FROM outsiders o JOIN undodb.actions a ON a.handle = o.action
  WHERE NOT a.is_undo AND NOT undodb._has_state(a, o.was_undone, o.was_left_by);
END $$;

CREATE OR REPLACE FUNCTION undodb._refuse(code text, message text, handle text, reason text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail(code, message, CASE WHEN code = 'UD001' THEN jsonb_build_array(jsonb_build_object('handle', handle, 'reason', reason))::text
                                          ELSE '' END)
$$;

-- The actions to take back, and what is left out. Without "leaves_out", one that cannot be undone is an error.
CREATE OR REPLACE FUNCTION undodb._choose(plan undodb.plan, named text, leaves_out boolean, OUT chosen text[], OUT left_out jsonb[])
LANGUAGE plpgsql AS $$
DECLARE
  is_operator boolean := undodb._caller_is_operator();
  action undodb.actions;
  obstacle record;
BEGIN
  IF plan.moment IS NOT NULL THEN
    PERFORM undodb._require_rewindable(plan.handles);
    SELECT plan.handles, '{}' INTO chosen, left_out;
    RETURN;
  END IF;
  chosen := '{}';
  left_out := '{}';
  IF undodb._has_an_undo(plan.handles) THEN
    left_out := ARRAY(SELECT jsonb_build_object('handle', handle, 'reason', 'it also took back earlier work; undo it by its own handle')
                      FROM undodb._straddling_undos(plan.handles) handle
                      WHERE named IS NULL OR cardinality(plan.handles) > 1 AND NOT EXISTS (SELECT FROM undodb.task_runs t WHERE t.handle = named));
  END IF;
  FOR action IN SELECT * FROM undodb._in_effect(plan.handles) LOOP
    obstacle := undodb._why_not_undoable(action, is_operator);
    IF obstacle.code IS NULL OR (undodb._skips(plan) AND is_operator AND undodb._is_rescuable(action)) THEN
      chosen := chosen || action.handle;
      IF obstacle.code = 'UD007' THEN
        left_out := left_out || ARRAY(SELECT jsonb_build_object('reason', r) FROM undodb._reasons_beside_schema_changes(action) r);
      END IF;
    ELSIF leaves_out THEN
      left_out := left_out || jsonb_build_object('handle', action.handle, 'reason', obstacle.reason);
    ELSE
      PERFORM undodb._refuse(obstacle.code, format('%s cannot be undone, because %s. %s', coalesce(named, action.handle), obstacle.reason,
        CASE obstacle.code
          WHEN 'UD001' THEN 'Undo the rest of that undo, or whatever took it back, first.'
          WHEN 'UD002' THEN 'An operator can still undo it.'
          WHEN CASE WHEN undodb._is_rescuable(action) THEN 'UD007' END THEN 'An operator can bring back the rest with on_conflict ''skip''.'
          WHEN CASE WHEN named = action.task THEN 'UD007' END THEN 'on_conflict ''skip'' undoes the rest of the task.'
          WHEN CASE WHEN EXISTS (SELECT FROM undodb.tool_calls WHERE handle = action.handle) THEN 'UD007' END THEN 'Put it right by hand.'
          ELSE 'Repair the data by hand, or from a backup. undodb.salvage copies out what it saved.' END), action.handle, obstacle.reason);
    END IF;
  END LOOP;
END $$;

-- Those of the actions that may have changed what is selected.
CREATE OR REPLACE FUNCTION undodb._touching(handles text[], selection undodb.selection) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  ids bigint[] := ARRAY(SELECT id FROM undodb.actions WHERE handle = ANY (handles));
  layout_ids bigint[];
BEGIN
  IF selection.row_key IS NOT NULL THEN
    ids := ARRAY(SELECT action FROM undodb._row_places(undodb._find_table(selection.table_id), selection.row_key, ids));
  ELSIF selection.table_id IS NOT NULL THEN
    layout_ids := undodb._selected_layouts(selection);
    ids := ARRAY(SELECT c.action FROM undodb.actions a JOIN undodb.all_changes c ON c.action = a.id
                 WHERE a.handle = ANY (handles) AND (c.layout = ANY (layout_ids) OR c.op = 'schema' AND a.tier = 'reversible'));
  END IF;
  RETURN ARRAY(SELECT handle FROM undodb.actions WHERE handle = ANY (handles) AND id IN (SELECT unnest(ids)));
END $$;

-- What a rewind takes back. A tool call is outside the database, and stays as it is.
CREATE OR REPLACE FUNCTION undodb._rewound_actions(plan undodb.plan) RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT undodb._touching(ARRAY(
    SELECT a.handle FROM undodb._actions_after(plan.moment) a
    WHERE a.id IS DISTINCT FROM plan.undo AND NOT undodb._is_blank(a)
      AND NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = a.handle)), plan.selection)
$$;

-- An undo that took back a tool call is irreversible too, but all its rows were recorded.
CREATE OR REPLACE FUNCTION undodb._is_beyond_the_log(action undodb.actions) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT action.tier = 'irreversible' AND NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = $1.handle)
     AND NOT (action.is_undo AND EXISTS (SELECT FROM undodb.reversals r JOIN undodb.tool_calls c ON c.handle = r.action WHERE r.undo = $1.handle))
$$;

CREATE OR REPLACE FUNCTION undodb._require_rewindable(handles text[]) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD007', format('The action %s, by %s, cannot be taken back, because %s. Nothing was changed. Choose a later moment, '
                                      'or rewind a table that it did not touch.', a.handle, a.actor, why.reason))
  FROM undodb.actions a, undodb._why_not_undoable(a, true) why
  WHERE a.handle = ANY (handles) AND CASE WHEN a.is_erased OR a.tier = 'irreversible' THEN a.is_erased OR undodb._is_beyond_the_log(a) END
$$;
