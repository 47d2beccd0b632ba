-- Beginning, resuming and keeping a task. Whoever holds its lease may act for it; nobody else's steps get in.

-- What to do about the key's latest task: "start" another, "resume" it, "replay" it, "roll_back" first, or "wait".
CREATE OR REPLACE FUNCTION undodb._way_into(task undodb.task_runs, actor_name text, goal_text text, staged boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  progress record;
BEGIN
  IF task.handle IS NULL THEN
    RETURN 'start';
  ELSIF task.verdict IS DISTINCT FROM 'rolled_back' AND (task.actor, task.goal, task.is_staged) <> (actor_name, goal_text, staged) THEN
    PERFORM undodb._fail('UD009', format('The key %L belongs to the task %s, which has another goal, actor or staging. '
                                         'Give the same ones to resume it, or a new key.', task.key, task.handle));
  ELSIF undodb._is_in_review(task) THEN
    IF task.review_until > clock_timestamp() THEN
      PERFORM undodb._fail('UD005', format('The task under the key %L is done, and waits for a person. See: undodb task show %s',
                                           task.key, task.handle));
    END IF;
    RETURN 'roll_back';
  ELSIF task.ended_at IS NULL THEN
    RETURN CASE WHEN undodb._is_leased(task.lease) THEN 'wait' WHEN task.verdict IS NULL THEN 'resume' ELSE 'roll_back' END;
  END IF;
  progress := undodb._task_progress(task.handle);
  IF task.verdict = 'kept' AND progress.state = 'rolled_back' THEN
    PERFORM undodb._fail('UD005', format('The task under the key %L was kept and then undone. To do it again, give a new key.', task.key));
  ELSIF task.verdict = 'rolled_back' AND progress.state <> 'rolled_back' THEN
    PERFORM undodb._fail('UD005', format('The last task under the key %L is not yet rolled back: %s. See: undodb task show %s',
                                         task.key, array_to_string(progress.remaining, '; '), task.handle));
  END IF;
  RETURN CASE task.verdict WHEN 'kept' THEN 'replay' ELSE 'start' END;
END $$;

-- Returns {way, handle, calls}: see _way_into. "calls" are those that a resumed task has made.
CREATE OR REPLACE FUNCTION undodb._begin_task(actor_name text, goal_text text, task_key text, staged boolean, lease_id text)
RETURNS jsonb LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  task undodb.task_runs;
  way text;
BEGIN
  actor_name := coalesce(undodb._checked_actor(actor_name), session_user);
  PERFORM undodb._require_unpaused(actor_name);
  IF (length(goal_text) BETWEEN 1 AND 100000) IS NOT TRUE THEN
    PERFORM undodb._fail('22023', 'A task''s goal has 1 to 100,000 characters. Say what the task is to do.');
  END IF;
  PERFORM pg_advisory_xact_lock(hashtextextended(session_user || undodb._checked_key(task_key), 0));
  SELECT * INTO task FROM undodb.task_runs WHERE db_user = session_user::text COLLATE "default" AND key = task_key
  ORDER BY attempt DESC LIMIT 1;
  way := undodb._way_into(task, actor_name, goal_text, staged);
  IF way = 'start' THEN
    INSERT INTO undodb.task_runs (db_user, key, attempt, actor, goal, is_staged, lease)
    VALUES (session_user, task_key, coalesce(task.attempt, 0) + 1, actor_name, goal_text, staged, lease_id) RETURNING * INTO task;
  ELSIF way IN ('resume', 'roll_back') THEN
    -- A step that is still on its way from the old holder must commit, or fail, before the calls are read.
    PERFORM FROM undodb.task_runs WHERE handle = task.handle AND lease IS NOT DISTINCT FROM task.lease AND ended_at IS NULL
    FOR UPDATE SKIP LOCKED;
    way := CASE WHEN FOUND THEN way ELSE 'wait' END;
    UPDATE undodb.task_runs SET lease = lease_id WHERE handle = task.handle AND way <> 'wait';
    PERFORM undodb._reject_reviewed_task(task.handle, lease_id, NULL) WHERE way = 'roll_back';
  END IF;
  RETURN jsonb_build_object('way', way, 'handle', task.handle, 'calls', ARRAY(
    SELECT jsonb_build_object('id', c.id, 'tool', c.tool, 'digest', c.digest, 'action', c.action, 'parent', c.parent,
                              'was_undone', a.undone_by IS NOT NULL AND undo.task IS DISTINCT FROM c.task AND e.state IS DISTINCT FROM 'cancelled',
                              'has_failed', CASE WHEN c.tool IS NULL THEN c.outcome IS NULL
                                                 ELSE e.state IN ('failed', 'cancelled') AND e.undone_by IS NULL END)
    FROM undodb.task_calls c LEFT JOIN undodb.tool_calls e ON e.handle = c.action
    LEFT JOIN undodb.actions a ON a.handle = c.action LEFT JOIN undodb.actions undo ON undo.handle = a.undone_by
    WHERE c.task = task.handle AND c.digest IS NOT NULL AND way IN ('resume', 'replay') ORDER BY c.id));
END $$;

CREATE OR REPLACE FUNCTION undodb._keep_task(task_handle text, lease_id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM FROM undodb.task_runs WHERE handle = task_handle AND lease = lease_id FOR UPDATE;
  PERFORM undodb._require_unpaused((undodb._open_task(task_handle, lease_id)).actor);
  UPDATE undodb.task_runs SET verdict = 'kept', ended_at = clock_timestamp(), lease = NULL WHERE handle = task_handle;
END $$;

-- An operator has dealt with what remained of a task.
CREATE OR REPLACE FUNCTION undodb.resolve_task(handle text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  task_handle text := lower(btrim(handle));
  present text;
BEGIN
  PERFORM undodb._require_operator('resolve a task');
  present := (undodb._task_progress(task_handle)).state;
  IF present IS NULL THEN
    PERFORM undodb._fail('UD003', format('No task has the handle %L. Look it up in undodb.tasks.', left(handle, 80)));
  ELSIF present <> 'needs_attention' THEN
    PERFORM undodb._fail('UD005', format('The task %s is %s, and needs no resolving. To take it back, undo it.', task_handle, present));
  ELSIF EXISTS (SELECT FROM undodb.tool_calls c WHERE c.task = task_handle AND c.state IN ('running', 'unknown', 'compensating')) THEN
    PERFORM undodb._fail('UD005', format('Some effects of the task %s are unsettled. See them in undodb.effects, and resolve them first.',
                                         task_handle));
  END IF;
  UPDATE undodb.task_runs t SET resolved_by = session_user WHERE t.handle = task_handle;
END $$;

CREATE OR REPLACE FUNCTION undodb.resolve_task(handle uuid) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb.resolve_task(handle::pg_catalog.text)
$$;
