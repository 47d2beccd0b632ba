-- The third verdict: a task waits, with its held effects unsent, for a person to keep it or roll it back.

CREATE OR REPLACE FUNCTION undodb._is_in_review(task undodb.task_runs) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT task.review_until IS NOT NULL AND task.verdict IS NULL
$$;

CREATE OR REPLACE FUNCTION undodb._short_reasons(why text[]) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT ARRAY(SELECT left(reason, 2000) FROM unnest(why[1:100]) reason)
$$;

-- Giving up the lease ends the task's work: from here on it takes no step, and cannot keep itself.
CREATE OR REPLACE FUNCTION undodb._ask_about_task(task_handle text, lease_id text, why text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM FROM undodb.task_runs WHERE handle = task_handle AND lease = lease_id FOR UPDATE;
  PERFORM undodb._require_unpaused((undodb._open_task(task_handle, lease_id)).actor);
  UPDATE undodb.task_runs
  SET review_until = clock_timestamp() + undodb._policy('approval_window')::interval, reasons = undodb._short_reasons(why), lease = NULL
  WHERE handle = task_handle;
END $$;

-- Rejects a task in review, and gives its rollback to this lease. With no reason, it does so only if nobody has answered
-- in time. Returns whether it did.
CREATE OR REPLACE FUNCTION undodb._reject_reviewed_task(task_handle text, lease_id text, why text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  concerns text[];
BEGIN
  UPDATE undodb.task_runs t SET lease = lease_id
  WHERE handle = task_handle AND undodb._is_in_review(t) AND undodb._caller_may_see(db_user) AND lease_id IS NOT NULL
    AND (why IS NOT NULL OR review_until <= clock_timestamp())
  RETURNING reasons INTO concerns;
  IF NOT FOUND THEN
    RETURN false;
  END IF;
  PERFORM undodb._reject_task(task_handle, lease_id, coalesce(why, 'nobody answered its review in time') || concerns);
  RETURN true;
END $$;

-- The task, locked, if it waits for an answer or has been given this one already.
CREATE OR REPLACE FUNCTION undodb._task_to_answer(given text, answer text) RETURNS undodb.task_runs
LANGUAGE plpgsql AS $$
DECLARE
  task undodb.task_runs;
BEGIN
  PERFORM undodb._require_operator('answer a review');
  SELECT * INTO task FROM undodb.task_runs WHERE handle = lower(btrim(given));
  IF task.handle IS NULL THEN
    PERFORM undodb._fail('UD003', format('No task has the handle %L. Look it up in undodb.tasks.', left(given, 80)));
  ELSIF task.review_until IS NOT NULL THEN  -- the lock would otherwise wait for a running step
    SELECT * INTO task FROM undodb.task_runs WHERE handle = task.handle FOR UPDATE;
  END IF;
  IF task.review_until IS NULL OR task.verdict <> answer THEN
    PERFORM undodb._fail('UD005', format('The task %s is %s, and waits for no answer. See: undodb task show %1$s',
                                         task.handle, (undodb._task_progress(task.handle)).state));
  END IF;
  RETURN task;
END $$;

-- Returns the time before which none of its held effects is sent, or NULL if it has none.
CREATE OR REPLACE FUNCTION undodb.keep_task(handle text) RETURNS timestamptz
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  asked undodb.task_runs := undodb._task_to_answer(handle, 'kept');
  moment timestamptz := clock_timestamp();
BEGIN
  IF asked.verdict IS NULL THEN
    IF asked.review_until <= moment THEN
      PERFORM undodb._fail('UD002', format('The time to keep the task %s ended at %s. Run: undodb task roll-back %1$s',
                                           asked.handle, date_trunc('second', asked.review_until)));
    END IF;
    UPDATE undodb.task_runs t SET verdict = 'kept', ended_at = moment, reviewed_by = session_user WHERE t.handle = asked.handle;
    -- People keep nearly everything, so there is still time to think again.
    UPDATE undodb.tool_calls c SET due_at = greatest(due_at, moment + undodb._policy('review_hold')::interval)
    WHERE c.task = asked.handle AND state = 'held';
  END IF;
  RETURN (SELECT min(due_at) FROM undodb.tool_calls c WHERE c.task = asked.handle AND state = 'held');
END $$;

CREATE OR REPLACE FUNCTION undodb.keep_task(handle uuid) RETURNS timestamptz
LANGUAGE sql AS $$
  SELECT undodb.keep_task(handle::pg_catalog.text)
$$;

-- Takes back each step that can be, and leaves the compensations to a worker. Returns the task's state.
CREATE OR REPLACE FUNCTION undodb.roll_back_task(handle text, reason text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  task_handle text := (undodb._task_to_answer(handle, 'rolled_back')).handle;
  lease_id text := gen_random_uuid();
BEGIN
  IF undodb._reject_reviewed_task(task_handle, lease_id, 'a person rolled it back' || coalesce(': ' || nullif(btrim(reason), ''), '')) THEN
    UPDATE undodb.task_runs t SET reviewed_by = session_user WHERE t.handle = task_handle;
    WHILE undodb._roll_back_next(task_handle, lease_id, '{}') IS NOT NULL LOOP
    END LOOP;
  END IF;
  RETURN (undodb._task_progress(task_handle)).state;
END $$;

CREATE OR REPLACE FUNCTION undodb.roll_back_task(handle uuid, reason text DEFAULT NULL) RETURNS text
LANGUAGE sql AS $$
  SELECT undodb.roll_back_task(handle::pg_catalog.text, reason)
$$;

-- For undodb.forget. A reason may quote a key or a value of a row that its task changed, or of one in a table that it names.
CREATE OR REPLACE FUNCTION undodb._erase_reasons(table_names text[]) RETURNS void
LANGUAGE sql AS $$
  UPDATE undodb.task_runs t SET reasons = ARRAY['its reasons were erased when a row was forgotten']
  WHERE t.reasons <> '{}'
    AND (EXISTS (SELECT FROM unnest(t.reasons) reason, unnest(table_names) name WHERE strpos(reason, name) > 0)
         OR EXISTS (SELECT FROM undodb.task_calls c JOIN undodb.actions a ON a.handle = c.action WHERE c.task = t.handle AND a.is_erased))
$$;
