-- How a task stands. It is worked out from its actions and effects, so it stays true whoever undoes or resolves them.

-- Those of the actions that are in effect, without the tool calls that came to nothing.
CREATE OR REPLACE FUNCTION undodb._lasting(handles text[]) RETURNS SETOF undodb.actions
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb._in_effect(handles) a
  WHERE NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = a.handle AND c.state IN ('failed', 'cancelled'))
$$;

-- The task's undos of a period that took in both steps of its own and earlier work. _in_effect leaves them out.
CREATE OR REPLACE FUNCTION undodb._mixed_undos(handles text[]) RETURNS SETOF undodb.actions
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.actions a
  WHERE a.handle = ANY (handles) AND a.is_undo AND a.undoes IS NULL AND a.undone_by IS NULL
    AND (SELECT bool_or(r.action = ANY (handles)) AND NOT bool_and(r.action = ANY (handles)) FROM undodb.reversals r WHERE r.undo = a.handle)
$$;

-- The approvals of statements that no rollback reaches, and that were begun but left no action.
CREATE OR REPLACE FUNCTION undodb._stray_approvals(task_handle text) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT c.approval FROM undodb.task_calls c
  WHERE c.task = task_handle AND c.approval IS NOT NULL
    AND NOT EXISTS (SELECT FROM undodb.task_calls made JOIN undodb.actions a ON a.handle = made.action
                    WHERE made.task = c.task AND a.approval = c.approval)
$$;

-- Noted with the task, so that the tasks in trouble are found without reading every task's actions.
CREATE OR REPLACE FUNCTION undodb._note_skipping(task_handle text, result jsonb) RETURNS void
LANGUAGE sql AS $$
  INSERT INTO undodb.task_calls (task, outcome, obstacle)
  SELECT task_handle, jsonb_build_object('undo', result -> 'handle', 'is_of_task', true, 'has_remainder', true),
         format('the undo %s skipped some rows, and left them as they were', result ->> 'handle')
  WHERE result ->> 'handle' IS NOT NULL
    AND EXISTS (SELECT FROM jsonb_array_elements(result -> 'skipped') s WHERE s ->> 'handle' IS NULL)  -- a row, not a whole action
$$;

-- The undos that skipped rows, may have left some of the task's, and have not been undone themselves. Format 1 kept no
-- remainders, so its notes stand even when all the actions are marked undone.
CREATE OR REPLACE FUNCTION undodb._skippings(task_handle text) RETURNS TABLE (what text, is_of_task boolean)
LANGUAGE sql STABLE AS $$
  SELECT c.obstacle, (c.outcome -> 'is_of_task')::boolean FROM undodb.task_calls c
  WHERE c.task = task_handle AND c.transaction IS NULL AND c.obstacle IS NOT NULL
    AND NOT EXISTS (SELECT FROM undodb.actions undo WHERE undo.handle = c.outcome ->> 'undo' AND undo.undone_by IS NOT NULL)
    AND (NOT c.outcome ? 'has_remainder' OR EXISTS (SELECT FROM undodb._lasting(undodb._task_actions(task_handle))))
$$;

-- What a person must see to about a call, or NULL.
CREATE OR REPLACE FUNCTION undodb._trouble(call undodb.tool_calls) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN call.state = 'unknown' THEN 'may or may not have happened'
              WHEN call.state = 'failed' AND call.was_held THEN 'could not be sent'
              WHEN call.state = 'done' OR (call.state IN ('running', 'compensating') AND call.undone_by IS NOT NULL) THEN 'is not compensated'
         END || ': ' || call.error
$$;

CREATE OR REPLACE FUNCTION undodb._remains(task undodb.task_runs) RETURNS TABLE (what text, is_trouble boolean)
LANGUAGE sql STABLE AS $$
  (SELECT format('%s (%s) %s', c.tool, c.handle, coalesce(trouble, 'waits for a worker to compensate it')), trouble IS NOT NULL
   FROM undodb.tool_calls c, undodb._trouble(c) trouble
   WHERE c.task = _remains.task.handle AND (trouble IS NOT NULL OR (c.undone_by IS NOT NULL AND c.state IN ('running', 'compensating')))
   ORDER BY c.created_at DESC)
  UNION ALL
  (SELECT format('%s (%s) is still in effect%s', left(a.statement, 80), a.handle, ': ' || (
            SELECT min(c.obstacle) FROM undodb.task_calls c WHERE c.task = a.task AND c.transaction = a.transaction)), true
   FROM (SELECT undodb._task_actions(task.handle) WHERE task.verdict = 'rolled_back' AND task.ended_at IS NOT NULL) ended (handles),
        LATERAL (SELECT * FROM undodb._lasting(handles) UNION ALL SELECT * FROM undodb._mixed_undos(handles)) a
   WHERE NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = a.handle AND undodb._trouble(c) IS NOT NULL)
     AND (a.left_by IS NULL OR NOT EXISTS (SELECT FROM undodb._skippings(task.handle)))
   ORDER BY a.created_at DESC)
  UNION ALL
  SELECT format('the statement that was approved as %s was begun, and no rollback reaches its effects', approval), true
  FROM undodb._stray_approvals(task.handle) approval WHERE task.verdict = 'rolled_back'
  UNION ALL
  SELECT what, true FROM undodb._skippings(task.handle) WHERE is_of_task OR task.verdict = 'rolled_back'
$$;

-- Whether a kept task has been undone as a whole, by its handle or with its actor's other work.
CREATE OR REPLACE FUNCTION undodb._is_undone_task(task_handle text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  handles text[] := undodb._task_actions(task_handle);
BEGIN
  RETURN EXISTS (SELECT FROM undodb.actions a JOIN undodb.actions undo ON undo.handle = a.undone_by
                 WHERE a.handle = ANY (handles) AND coalesce(undo.undoes, task_handle) = task_handle)
     AND NOT EXISTS (SELECT FROM undodb._lasting(handles));
END $$;

-- A task keeps its earlier state until its rollback is whole, or has met trouble.
CREATE OR REPLACE FUNCTION undodb._task_progress(task_handle text, OUT state text, OUT remaining text[])
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  task undodb.task_runs;
  has_trouble boolean;
BEGIN
  SELECT * INTO task FROM undodb.task_runs WHERE handle = task_handle AND undodb._caller_may_see(db_user);
  IF NOT FOUND THEN
    RETURN;
  END IF;
  SELECT coalesce(array_agg(what), '{}'), bool_or(is_trouble) INTO remaining, has_trouble FROM undodb._remains(task)
  WHERE task.resolved_by IS NULL;
  state := CASE WHEN undodb._is_in_review(task) THEN 'in_review'
                WHEN task.ended_at IS NULL THEN 'open'
                WHEN has_trouble THEN 'needs_attention'
                WHEN task.verdict = 'rolled_back' THEN CASE WHEN remaining = '{}' THEN 'rolled_back' ELSE 'open' END
                WHEN task.resolved_by IS NOT NULL AND EXISTS (SELECT FROM undodb._skippings(task_handle) WHERE is_of_task) THEN 'rolled_back'
                WHEN remaining = '{}' AND undodb._is_undone_task(task_handle)
                     AND (task.resolved_by IS NOT NULL OR NOT EXISTS (SELECT FROM undodb._skippings(task_handle))) THEN 'rolled_back'
                ELSE 'kept' END;
END $$;

CREATE OR REPLACE FUNCTION undodb._shown_task_actions(task_handle text) RETURNS text[]
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._task_actions(handle) FROM undodb.task_runs WHERE handle = task_handle AND undodb._caller_may_see(db_user)
$$;

CREATE OR REPLACE FUNCTION undodb._troubled_effects() RETURNS SETOF undodb.tool_calls
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.tool_calls c WHERE error IS NOT NULL AND undodb._trouble(c) IS NOT NULL
$$;

-- A task's state is dear to work out, so it is only asked of those in which something has failed.
CREATE OR REPLACE FUNCTION undodb._troubled_tasks() RETURNS SETOF undodb.task_runs
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.task_runs t
  WHERE CASE WHEN t.verdict = 'rolled_back' OR t.handle IN (SELECT task FROM undodb.tool_calls WHERE error IS NOT NULL)
                  OR t.handle IN (SELECT task FROM undodb.task_calls WHERE obstacle IS NOT NULL)
             THEN (undodb._task_progress(t.handle)).state = 'needs_attention' END
$$;

-- For undodb.status(). It lists the workers that are alive, or else the last one that was.
CREATE OR REPLACE FUNCTION undodb._work_status() RETURNS jsonb
LANGUAGE sql AS $$
  SELECT jsonb_build_object(
    'workers', ARRAY(SELECT jsonb_build_object('name', worker, 'seen_at', seen_at, 'is_alive', is_alive)
                     FROM (SELECT *, row_number() OVER (ORDER BY is_alive DESC, seen_at DESC) AS n
                           FROM undodb.leases, undodb._is_leased(id) is_alive WHERE worker IS NOT NULL) ranked
                     WHERE is_alive OR n = 1 ORDER BY n),
    'work', jsonb_build_object(
      'held', count(*) FILTER (WHERE state = 'held'),
      'in_review', (SELECT count(*) FROM undodb.task_runs t WHERE ended_at IS NULL AND undodb._is_in_review(t)),
      'overdue', count(*) FILTER (WHERE CASE WHEN due_at < clock_timestamp() - interval '1 minute'
                                             THEN NOT undodb._is_leased(lease) AND undodb._has_its_turn(c) END),
      'needs_attention', (SELECT count(*) FROM undodb._troubled_effects() WHERE task IS NULL) + (SELECT count(*) FROM undodb._troubled_tasks())))
  FROM undodb.tool_calls c WHERE due_at IS NOT NULL
$$;
