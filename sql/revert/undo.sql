-- An undo as an action of its own, from its plan to its result.

-- The action that the undo's own writes go to. One that was begun and is still blank becomes the undo.
CREATE OR REPLACE FUNCTION undodb._start_undo(named text, call text) RETURNS undodb.actions
LANGUAGE plpgsql AS $$
DECLARE
  latest undodb.actions := undodb._latest_action();
  pointer text;
BEGIN
  IF (latest.is_open AND undodb._is_blank(latest)) IS NOT TRUE THEN
    PERFORM undodb._start_action(NULL, NULL, false);
  END IF;
  UPDATE undodb.actions a SET is_undo = true, counts_rows = true, undoes = named, statement = call
  WHERE a.ctid = undodb._action_address()
  RETURNING undodb._point_at(a.ctid) INTO pointer;
  RETURN undodb._latest_action();
END $$;

CREATE OR REPLACE FUNCTION undodb._row_count(action_ids bigint[]) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(sum(rows), 0) FROM undodb.all_changes WHERE action = ANY (action_ids));
END $$;

-- A row that had to be deleted and inserted again counts once. So does each that a schema change's undo brought back.
CREATE OR REPLACE FUNCTION undodb._rows_restored(span undodb.span, undo_id bigint) RETURNS bigint
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
  RETURN least((SELECT coalesce(sum(rows), 0) FROM undodb.row_changes WHERE action = undo_id),
               (SELECT coalesce(sum(rows), 0) FROM undodb._changes_in(span)))
       + (SELECT coalesce(sum(s.rows), 0) FROM undodb._schema_changes_in(span) c
          JOIN undodb.saved_rows s ON (s.action, s.schema_change) = (c.action, c.id)
          WHERE NOT EXISTS (SELECT FROM undodb.remaining_schema_changes r
                            WHERE (r.action, r.left_by, r.id) = (c.action, undo_id, c.id) AND r.is_whole));
END $$;

-- Reverses the actions and records that it did. If it takes nothing back, it leaves no trace.
-- {handle, rows, skipped, taken, is_whole}, with a dry run's "rehearsed".
CREATE OR REPLACE FUNCTION undodb._apply_undo(plan undodb.plan, named text, call text, dry_run boolean) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  calls text[] := ARRAY(SELECT handle FROM undodb.tool_calls WHERE handle = ANY (plan.handles));
  undo undodb.actions;
  skipped jsonb := '[]';
  taken text[];
  result jsonb;
BEGIN
  undo := undodb._start_undo(named, call);
  plan.undo := undo.id;
  plan.handles := ARRAY(SELECT unnest(plan.handles) EXCEPT SELECT unnest(calls));
  IF plan.handles <> '{}' THEN
    SELECT * INTO plan.handles, skipped FROM undodb._reverse_patiently(plan);
  END IF;
  plan.span := undodb._span_of(plan, plan.handles);
  result := jsonb_build_object('skipped', skipped, 'rows', undodb._rows_restored(plan.span, undo.id));
  taken := undodb._mark(plan, undo, plan.handles || calls);
  result := result || jsonb_build_object('taken', taken, 'is_whole', NOT EXISTS (
    SELECT FROM undodb.actions WHERE handle = ANY (plan.handles) AND undone_by IS NULL));
  IF dry_run OR taken = '{}' THEN
    result := result || undodb._rehearsed(undo.handle);
    RAISE SQLSTATE 'UDX02';
  END IF;
  IF calls <> '{}' THEN
    PERFORM undodb._take_back_effects(calls, undo.handle);
  END IF;
  PERFORM undodb._advance_sequences(undodb._actions_in(plan.span));
  PERFORM undodb._latest_action();
  RETURN result || jsonb_build_object('handle', undo.handle);
EXCEPTION WHEN SQLSTATE 'UDX02' THEN
  RETURN result || '{"handle": null}';
END $$;

CREATE OR REPLACE FUNCTION undodb._plan(handles text[], on_conflict text, selection undodb.selection DEFAULT NULL,
                                        moment timestamptz DEFAULT NULL)
RETURNS undodb.plan LANGUAGE plpgsql AS $$
BEGIN
  IF on_conflict = ANY (enum_range(NULL::undodb.on_conflict)::text[]) IS NOT TRUE THEN
    PERFORM undodb._fail('22023', format('on_conflict is fail, skip, merge, merge_or_skip, merge_by_column or cascade, not %L. '
                                         'There is no force.', on_conflict));
  ELSIF on_conflict = 'cascade' THEN
    PERFORM undodb._require_operator('undo later work along with an action');
  END IF;
  RETURN ROW(handles, NULL, NULL, selection, moment, on_conflict, NULL, NULL)::undodb.plan;
END $$;

-- "named" is the handle that the caller gave, and "call" what the history shows of the undo. With "leaves_out", what
-- cannot be undone is listed and left out. The result also has "taken", and whether nothing of those remains.
-- No setting of the caller's may change how images are read, or have plans with values in them sent back.
CREATE OR REPLACE FUNCTION undodb._carry_out(plan undodb.plan, named text, call text, dry_run boolean, leaves_out boolean)
RETURNS jsonb LANGUAGE plpgsql SET jit = off SET work_mem = '8MB' SET hash_mem_multiplier = 2 SET array_nulls = on SET xmloption = content
SET enable_nestloop = on SET enable_hashjoin = on SET enable_indexscan = on SET standard_conforming_strings = on
SET transform_null_equals = off SET client_min_messages = warning /* pinned settings */ AS $$
DECLARE
  handles text[] := plan.handles;
  left_out jsonb[];
  result jsonb := '{"handle": null, "rows": 0, "skipped": [], "taken": [], "is_whole": true}';
  compensates boolean;
BEGIN
  IF current_setting('session_replication_role') = 'replica' THEN
    PERFORM undodb._fail('UD005', 'No foreign key is checked while session_replication_role is replica. Reset it, then undo.');
  END IF;
  PERFORM undodb._lock_actions(handles);
  -- No worker can claim one of these from here on, and one that has is seen.
  PERFORM FROM undodb.tool_calls WHERE handle = ANY (handles) ORDER BY handle FOR UPDATE;
  SELECT * INTO plan.handles, left_out FROM undodb._choose(plan, named, leaves_out);

  compensates := undodb._leaves_compensations(handles, plan.handles);
  IF compensates AND dry_run IS NOT TRUE THEN
    PERFORM undodb._retry_compensations(handles);
  END IF;
  IF plan.handles <> '{}' THEN
    result := undodb._apply_undo(plan, named, call, coalesce(dry_run, false));
  END IF;
  IF dry_run THEN
    result := result || '{"dry_run": true}';
  END IF;
  IF plan.on_conflict = 'cascade' THEN
    result := result || undodb._whose_work(ARRAY(SELECT jsonb_array_elements_text(result -> 'taken') EXCEPT SELECT unnest(handles)));
  END IF;
  IF left_out <> '{}' OR result -> 'skipped' <> '[]' THEN
    RETURN result || jsonb_build_object('status', 'partial', 'skipped', to_jsonb(left_out) || (result -> 'skipped'));
  END IF;
  RETURN result - 'skipped' || jsonb_build_object('status', CASE
    WHEN compensates THEN 'compensating' WHEN result -> 'taken' = '[]' THEN 'already_undone'
    WHEN result -> 'is_whole' = 'true' THEN 'undone' ELSE 'partial' END);
END $$;

CREATE OR REPLACE FUNCTION undodb._undo(handles text[], named text, on_conflict text, dry_run boolean, leaves_out boolean)
RETURNS jsonb LANGUAGE sql AS $$
  SELECT undodb._carry_out(undodb._plan(handles, on_conflict), named,
                           CASE WHEN named IS NULL THEN 'SELECT undodb.undo_since(?, ?)' ELSE 'SELECT undo(?)' END, dry_run, leaves_out)
         - '{taken,is_whole}'::text[]
$$;
