-- Which actions belong to a task.

CREATE OR REPLACE FUNCTION undodb._checked_key(key text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  IF length(key) NOT BETWEEN 1 AND 500 THEN
    RAISE invalid_parameter_value USING MESSAGE = 'A key has 1 to 500 characters. Choose one such as refund-7.';
  END IF;
  RETURN key;
END $$;

-- The caller's open task. The lock makes its rollback wait for the step at hand. A staged task needs none, since
-- its steps commit only together with its verdict.
CREATE OR REPLACE FUNCTION undodb._open_task(task_handle text, lease_id text) RETURNS undodb.task_runs
LANGUAGE plpgsql AS $$
DECLARE
  task undodb.task_runs;
BEGIN
  PERFORM FROM undodb.task_runs WHERE handle = task_handle AND lease = lease_id AND NOT is_staged FOR KEY SHARE;
  SELECT * INTO task FROM undodb.task_runs WHERE handle = task_handle AND db_user = session_user::text COLLATE "default";
  IF task.verdict = 'rolled_back' THEN
    PERFORM undodb._fail('UD005', format('The task %s has been rolled back: %s. End it, and begin another if there is still work to do.',
                                         task_handle, array_to_string(task.reasons, '; ')));
  ELSIF (task.lease = lease_id AND task.verdict IS NULL) IS NOT TRUE THEN
    PERFORM undodb._fail('UD005', format('The task %s has ended, or another process has taken it over. Stop, and see undodb.tasks.',
                                         task_handle));
  END IF;
  RETURN task;
END $$;

-- Makes the open action a step of the task, which carries on the task's count toward max_rows.
CREATE OR REPLACE FUNCTION undodb._join_task(task_handle text, lease_id text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  pointer text;
BEGIN
  PERFORM undodb._open_task(task_handle, lease_id);
  UPDATE undodb.actions a SET task = task_handle, overwritten = greatest(a.overwritten, (
    SELECT earlier.overwritten FROM undodb.task_calls c JOIN undodb.actions earlier ON earlier.handle = c.action
    WHERE c.task = task_handle AND c.tool IS NULL ORDER BY c.id DESC LIMIT 1))
  WHERE a.ctid = undodb._action_address() RETURNING undodb._point_at(a.ctid) INTO pointer;
END $$;

-- Oldest first. It goes by transaction, since what deferred triggers write at commit may be an action of its own.
CREATE OR REPLACE FUNCTION undodb._task_actions(task_handle text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT a.handle FROM undodb.actions a
    WHERE a.transaction = ANY (ARRAY(SELECT c.transaction FROM undodb.task_calls c WHERE c.task = task_handle)) AND a.task = task_handle
    ORDER BY a.created_at, a.id);
END $$;
