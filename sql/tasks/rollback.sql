-- Rolling a task back, newest step first. Each step commits by itself, so that a compensation sees the database as its
-- call left it, and another process can go on where this one stops.

-- Undoes the actions as undodb itself. Returns NULL, or why it could not, in words that hold no row's values.
CREATE OR REPLACE FUNCTION undodb._undo_for_task(task_handle text, handles text[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  obstacle text := (SELECT min(why.reason) FROM undodb.actions a, undodb._why_not_undoable(a, undodb._caller_is_operator()) why
                    WHERE a.handle = ANY (handles));
  conflicts text;
BEGIN
  IF obstacle IS NULL AND handles <> '{}' THEN
    PERFORM undodb._start_action('undodb', NULL, false);
    PERFORM undodb._undo(handles, task_handle, 'fail', false, false);
  END IF;
  RETURN obstacle;
EXCEPTION
  WHEN SQLSTATE 'UD001' THEN
    GET STACKED DIAGNOSTICS conflicts = PG_EXCEPTION_DETAIL;
    RETURN format('a later change to %s is in conflict with its undo; on_conflict ''skip'' undoes the other rows',
                  coalesce(nullif(conflicts, '')::jsonb -> 0 ->> 'table_name', 'the schema'));
  WHEN lock_not_available THEN
    RETURN 'other transactions held the locks that its undo needs';
  WHEN OTHERS THEN
    RETURN format('its undo failed with SQLSTATE %s', SQLSTATE);
END $$;

-- From this commit on, none of the task's held effects can be sent.
CREATE OR REPLACE FUNCTION undodb._reject_task(task_handle text, lease_id text, why text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM FROM undodb.task_runs WHERE handle = task_handle AND lease = lease_id AND verdict IS NULL AND undodb._caller_may_see(db_user)
  FOR UPDATE;
  IF FOUND THEN
    UPDATE undodb.task_runs SET verdict = 'rolled_back', reasons = undodb._short_reasons(why) WHERE handle = task_handle;
    PERFORM undodb._undo_for_task(task_handle, ARRAY(SELECT handle FROM undodb.tool_calls WHERE task = task_handle AND state = 'held'));
  END IF;
END $$;

-- Undoes the newest transaction of the task that has not been tried. False if there is none.
CREATE OR REPLACE FUNCTION undodb._undo_newest_step(task_handle text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  newest text := (SELECT transaction FROM undodb.task_calls WHERE task = task_handle AND transaction IS NOT NULL AND NOT is_rolled_back
                  ORDER BY id DESC LIMIT 1);
  handles text[] := ARRAY(SELECT handle FROM undodb.actions WHERE transaction = newest AND task = task_handle);
  why text;
BEGIN
  -- Whether an undo counts depends on the task's other actions.
  IF EXISTS (SELECT FROM undodb.actions WHERE handle = ANY (handles) AND is_undo) THEN
    handles := undodb._task_actions(task_handle);
  END IF;
  why := undodb._undo_for_task(task_handle, ARRAY(SELECT handle FROM undodb._lasting(handles) WHERE transaction = newest));
  UPDATE undodb.task_calls SET is_rolled_back = true, obstacle = why WHERE task = task_handle AND transaction = newest;
  RETURN newest IS NOT NULL;
END $$;

-- Takes one step. Returns NULL once the rollback has ended, else {effect} with any compensation that it has claimed for the caller.
CREATE OR REPLACE FUNCTION undodb._roll_back_next(task_handle text, lease_id text, tools text[]) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  effect json;
BEGIN
  PERFORM FROM undodb.task_runs
  WHERE handle = task_handle AND lease = lease_id AND verdict = 'rolled_back' AND undodb._caller_may_see(db_user) FOR UPDATE;
  IF NOT FOUND THEN
    RETURN NULL;
  END IF;
  PERFORM undodb._require_unpaused(NULL);
  effect := undodb._claim_effect(lease_id, tools, task_handle);
  IF effect IS NOT NULL THEN
    RETURN json_build_object('effect', effect);
  ELSIF undodb._undo_newest_step(task_handle) THEN
    RETURN json_build_object('effect', undodb._claim_effect(lease_id, tools, task_handle));
  END IF;
  UPDATE undodb.task_runs SET ended_at = clock_timestamp(), lease = NULL WHERE handle = task_handle;
  PERFORM undodb._free_keys(task_handle);
  RETURN NULL;
END $$;

-- Takes over one abandoned or unanswered task, to roll it back. One with a key gets its whole lease in which to be resumed.
CREATE OR REPLACE FUNCTION undodb._adopt_task(lease_id text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  adopted text;
BEGIN
  PERFORM undodb._require_unpaused(NULL);
  UPDATE undodb.task_runs SET lease = lease_id WHERE handle = (
    SELECT handle FROM undodb.task_runs
    WHERE ended_at IS NULL AND undodb._caller_may_see(db_user) AND NOT undodb._is_leased(lease, key IS NOT NULL AND verdict IS NULL)
      AND (verdict IS NULL AND review_until > clock_timestamp()) IS NOT TRUE
    ORDER BY created_at DESC LIMIT 1 FOR UPDATE SKIP LOCKED)
  RETURNING handle INTO adopted;
  PERFORM undodb._reject_reviewed_task(adopted, lease_id, NULL);
  PERFORM undodb._reject_task(adopted, lease_id, '{its process stopped before it ended}');
  RETURN adopted;
END $$;

-- For undo(handle). Waits for a step at hand, which the undo would otherwise miss.
CREATE OR REPLACE FUNCTION undodb._lock_task(task_handle text) RETURNS undodb.task_runs
LANGUAGE plpgsql SET lock_timeout = 0 AS $$
DECLARE
  task undodb.task_runs;
BEGIN
  IF EXISTS (SELECT FROM undodb.task_runs WHERE handle = task_handle) THEN
    PERFORM undodb._limit_lock_waits();
    SELECT * INTO task FROM undodb.task_runs WHERE handle = task_handle AND undodb._caller_may_see(db_user) FOR UPDATE;
    PERFORM set_config('lock_timeout', '0', true);
  END IF;
  RETURN task;
EXCEPTION WHEN lock_not_available THEN
  PERFORM undodb._fail('55P03', 'A step of the task is still running. Nothing was changed. Pause its actor, or try again when it has finished.');
  RETURN NULL;
END $$;

-- An undo of a task that is still open is its verdict.
CREATE OR REPLACE FUNCTION undodb._note_task_undone(task_handle text) RETURNS void
LANGUAGE sql AS $$
  UPDATE undodb.task_runs
  SET verdict = coalesce(verdict, 'rolled_back'), ended_at = coalesce(ended_at, clock_timestamp()), lease = NULL, resolved_by = NULL,
      reasons = CASE WHEN verdict IS NULL THEN ARRAY[format('%s undid it', session_user)] ELSE reasons END
  WHERE handle = task_handle;
  SELECT undodb._free_keys(task_handle);
$$;

-- A task that is rolled back gives back the keys of the steps that are gone, so that its next run makes them again.
CREATE OR REPLACE FUNCTION undodb._free_keys(task_handle text) RETURNS void
LANGUAGE sql AS $$
  WITH freed AS (
    UPDATE undodb.task_calls c SET key = NULL FROM undodb.task_calls old, undodb.task_runs t
    WHERE t.handle = task_handle AND t.verdict = 'rolled_back' AND c.task = t.handle AND (old.task, old.id) = (c.task, c.id)
      AND c.key IS NOT NULL AND NOT EXISTS (SELECT FROM undodb.actions a WHERE a.handle = c.action AND a.undone_by IS NULL)
    RETURNING t.db_user, old.key)
  DELETE FROM undodb.idempotency_keys k USING freed WHERE (k.db_user, k.key) = (freed.db_user, freed.key)
$$;
