-- From a handle to the actions that it names.

-- The caller's actions under a handle, which may name an action, a transaction or a task.
CREATE OR REPLACE FUNCTION undodb._actions_under(wanted text) RETURNS SETOF undodb.actions
LANGUAGE plpgsql STABLE AS $$
DECLARE
  cleaned text COLLATE "C" := lower(btrim(wanted));
BEGIN
  RETURN QUERY SELECT * FROM undodb.reachable_actions a WHERE a.handle = cleaned OR a.transaction = cleaned
  ORDER BY a.created_at, a.id;
  IF FOUND THEN
    RETURN;
  ELSIF NOT EXISTS (SELECT FROM undodb.task_runs t WHERE t.handle = cleaned AND undodb._caller_may_see(t.db_user))
        OR undodb._reach() = 'none'
        OR undodb._reach() = 'role' AND NOT undodb._task_actions(cleaned) <@ ARRAY(
          SELECT handle FROM undodb.reachable_actions WHERE handle = ANY (undodb._task_actions(cleaned))) THEN
    PERFORM undodb._fail_unknown(wanted);
  END IF;
  RETURN QUERY SELECT a.* FROM unnest(undodb._task_actions(cleaned)) WITH ORDINALITY step (handle, n)
  JOIN undodb.actions a ON a.handle = step.handle ORDER BY step.n;
END $$;

CREATE OR REPLACE FUNCTION undodb._fail_unknown(handle text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD003', format(
    'No action of yours has the handle %L. It may have been rolled back or purged; look it up in undodb.history.',
    left(handle, 80)))
$$;
