-- Claiming what is due, and recording how an attempt went.

CREATE OR REPLACE FUNCTION undodb._max_attempts() RETURNS int
LANGUAGE sql STABLE AS $$
  SELECT undodb._policy('max_attempts')::int
$$;

-- Hands to a person what a dead process left and nobody may simply try again. The lease stays on the row, so that a
-- process that was only cut off can still say how it went.
CREATE OR REPLACE FUNCTION undodb._give_up_lapsed() RETURNS SETOF text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  UPDATE undodb.tool_calls
  SET state = CASE state WHEN 'running' THEN 'unknown' ELSE state END, is_uncertain = state = 'running', due_at = NULL,
      error = 'its process stopped before it recorded the outcome'
  WHERE handle = ANY (ARRAY(
    SELECT handle FROM undodb.tool_calls
    WHERE state IN ('running', 'compensating') AND due_at IS NOT NULL AND lease IS NOT NULL
      AND (tier = 'irreversible' OR attempts >= undodb._max_attempts())
      AND undodb._caller_may_see(db_user) AND NOT undodb._is_leased(lease)
    FOR UPDATE SKIP LOCKED))
  RETURNING handle
$$;

-- A call waits for its task to be kept, and while its actor is paused. A compensation waits for the first attempt at
-- each newer one of the same task or undo.
CREATE OR REPLACE FUNCTION undodb._has_its_turn(call undodb.tool_calls) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF call.undone_by IS NULL THEN
    RETURN NOT EXISTS (SELECT FROM undodb.task_runs t WHERE t.handle = call.task AND t.verdict IS DISTINCT FROM 'kept')
       AND NOT EXISTS (SELECT FROM undodb.pauses p WHERE p.actor IN (call.actor, call.db_user));
  END IF;
  RETURN NOT EXISTS (
    SELECT FROM undodb.tool_calls newer
    WHERE (newer.undone_by = call.undone_by OR newer.task = call.task) AND newer.undone_by IS NOT NULL
      AND newer.state IN ('running', 'compensating') AND newer.error IS NULL AND newer.created_at > call.created_at);
END $$;

-- Claims one call that is due, of one of these tools. "within" keeps to the compensations of one task or undo.
-- Returns "wait" while the process that had the call may be alive without its connection.
CREATE OR REPLACE FUNCTION undodb._claim_effect(lease_id text, tools text[], within text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_sort = off AS $$
DECLARE
  is_operator boolean := undodb._caller_is_operator();
  moment timestamptz := clock_timestamp();
  call undodb.tool_calls;
BEGIN
  SELECT * INTO call FROM undodb.tool_calls c
  WHERE c.due_at <= moment AND c.tool = ANY (tools) AND (is_operator OR c.db_user = session_user::text COLLATE "default")
    AND (within IS NULL OR (c.undone_by IS NOT NULL AND within IN (c.task, c.undone_by)))
    -- A quick form of _has_its_turn, for when many calls wait on a pause or an open task.
    AND (c.undone_by IS NOT NULL OR (c.actor NOT IN (SELECT actor FROM undodb.pauses) AND c.db_user NOT IN (SELECT actor FROM undodb.pauses)
                                     AND coalesce(c.task, '') NOT IN (SELECT handle FROM undodb.task_runs WHERE ended_at IS NULL)))
    AND (c.state, c.tier) <> ('running', 'irreversible') AND NOT undodb._is_leased(c.lease) AND undodb._has_its_turn(c)
  ORDER BY c.due_at LIMIT 1 FOR UPDATE SKIP LOCKED;
  IF NOT FOUND THEN
    RETURN NULL;
  ELSIF call.lease IS NOT NULL AND undodb._give_notice(call.lease) THEN
    RETURN '"wait"';
  END IF;
  UPDATE undodb.tool_calls
  SET state = CASE state WHEN 'held' THEN 'running' ELSE state END, is_uncertain = is_uncertain OR state = 'running',
      attempts = attempts + 1, lease = lease_id
  WHERE handle = call.handle RETURNING * INTO call;
  PERFORM undodb._commit_durably();
  RETURN undodb._effect_json(call);
END $$;

-- When to try again, or NULL after the last attempt. The wait doubles from a second up to ten minutes.
CREATE OR REPLACE FUNCTION undodb._next_attempt(attempts int) RETURNS timestamptz
LANGUAGE sql AS $$
  SELECT clock_timestamp() + make_interval(secs => least(2 ^ least(attempts - 1, 10), 600) * (1 + random() / 4))
  WHERE attempts < undodb._max_attempts()
$$;

CREATE OR REPLACE FUNCTION undodb._after_success(call undodb.tool_calls, result json) RETURNS undodb.tool_calls
LANGUAGE plpgsql AS $$
BEGIN
  call.error := NULL;
  call.is_uncertain := false;
  call.due_at := NULL;
  IF call.state = 'compensating' THEN
    call.state := 'compensated';
    RETURN call;
  END IF;
  call.result := CASE WHEN undodb._is_tame_json(result) THEN result END;
  call.state := 'done';
  IF call.undone_by IS NOT NULL THEN
    call.state := 'compensating';
    call.attempts := 0;
    call.due_at := clock_timestamp();
  END IF;
  RETURN call;
END $$;

-- "failure" holds error, and any of is_uncertain, is_conflict and may_retry.
CREATE OR REPLACE FUNCTION undodb._after_failure(call undodb.tool_calls, failure jsonb) RETURNS undodb.tool_calls
LANGUAGE plpgsql AS $$
BEGIN
  call.error := coalesce(left(failure ->> 'error', 1000), 'it failed');
  call.due_at := CASE WHEN failure @> '{"may_retry": true}' THEN undodb._next_attempt(call.attempts) END;
  IF call.state = 'compensating' THEN
    IF failure @> '{"is_conflict": true}' THEN  -- nothing was changed, so the call is in effect again
      call.state := 'done';
      call.undone_by := NULL;
      call.due_at := NULL;
    END IF;
    RETURN call;
  END IF;
  call.is_uncertain := call.is_uncertain OR failure @> '{"is_uncertain": true}';
  IF call.undone_by IS NOT NULL AND NOT call.is_uncertain THEN
    call.state := 'cancelled';
  ELSIF NOT call.is_uncertain THEN
    call.state := CASE WHEN call.due_at IS NULL THEN 'failed' ELSE 'held' END;
  ELSE
    call.due_at := CASE WHEN call.undone_by IS NULL OR failure @> '{"is_conflict": true}' THEN call.due_at
                        ELSE undodb._next_attempt(call.attempts) END;
    call.state := CASE WHEN call.due_at IS NULL OR call.tier = 'irreversible' THEN 'unknown' ELSE 'running' END;
  END IF;
  call.due_at := CASE WHEN call.state IN ('held', 'running') THEN call.due_at END;
  RETURN call;
END $$;

CREATE OR REPLACE FUNCTION undodb._store_effect(call undodb.tool_calls) RETURNS void
LANGUAGE sql AS $$
  UPDATE undodb.tool_calls c
  SET state = call.state, result = call.result, error = call.error, is_uncertain = call.is_uncertain, attempts = call.attempts,
      due_at = call.due_at, undone_by = call.undone_by, lease = NULL
  WHERE c.handle = call.handle;
  UPDATE undodb.actions a SET undone_by = NULL WHERE a.handle = call.handle AND a.undone_by IS NOT NULL AND call.undone_by IS NULL;
$$;

-- Locks in the order of an undo: the action first.
CREATE OR REPLACE FUNCTION undodb._lock_effect(effect_handle text) RETURNS undodb.tool_calls
LANGUAGE plpgsql AS $$
DECLARE
  call undodb.tool_calls;
BEGIN
  PERFORM FROM undodb.actions WHERE handle = effect_handle AND undodb._caller_may_see(db_user) FOR UPDATE;
  SELECT * INTO call FROM undodb.tool_calls WHERE handle = effect_handle AND undodb._caller_may_see(db_user) FOR UPDATE;
  RETURN call;
END $$;

-- Records an attempt's result, or its failure. Returns the new state, or NULL if another process has taken the call over.
-- Unless it "waits", it returns 'locked' and records nothing while an uncommitted undo holds the call.
CREATE OR REPLACE FUNCTION undodb._finish_effect(effect_handle text, lease_id text, result json, failure jsonb, waits boolean)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
DECLARE
  call undodb.tool_calls;
BEGIN
  PERFORM set_config('lock_timeout', '100ms', true) WHERE NOT waits;
  call := undodb._lock_effect(effect_handle);
  IF (call.lease = lease_id) IS NOT TRUE THEN
    RETURN NULL;
  END IF;
  call := CASE WHEN failure IS NULL THEN undodb._after_success(call, result) ELSE undodb._after_failure(call, failure) END;
  PERFORM undodb._store_effect(call), undodb._commit_durably();
  RETURN call.state;
EXCEPTION WHEN lock_not_available THEN
  RETURN 'locked';
END $$;

-- An operator's word on a call that failed or is unknown, or on a compensation that failed.
CREATE OR REPLACE FUNCTION undodb.resolve_effect(handle text, outcome text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  call undodb.tool_calls;
BEGIN
  PERFORM undodb._require_operator('resolve an effect');
  call := undodb._lock_effect(lower(btrim(handle)));
  IF call.handle IS NULL THEN
    PERFORM undodb._fail('UD003', format('No effect has the handle %L. Look it up in undodb.effects.', left(handle, 80)));
  ELSIF outcome IS NULL OR outcome NOT IN ('done', 'cancelled', 'retry') THEN
    PERFORM undodb._fail('22023', format('The outcome is done, cancelled or retry, not %L.', left(outcome, 80)));
  -- A call whose compensation met a conflict is done again, with that error. It may be left in effect, or undone anew.
  ELSIF undodb._is_leased(call.lease) OR call.state IN ('cancelled', 'compensated') OR (call.state = 'done' AND outcome <> 'cancelled')
        OR (call.error IS NULL AND call.lease IS NULL) THEN
    PERFORM undodb._fail('UD005', format('%s is %s, and needs no resolving. To take it back, undo it.', call.handle, call.state));
  END IF;
  IF outcome = 'done' THEN
    call := undodb._after_success(call, NULL);
  ELSIF outcome = 'cancelled' THEN  -- the call did not happen, or its compensation is not to be made
    call.undone_by := CASE WHEN call.state <> 'compensating' THEN call.undone_by END;
    call.state := CASE WHEN call.state IN ('compensating', 'done') THEN 'done' ELSE 'cancelled' END;
    call.error := NULL;
    call.due_at := NULL;
  ELSE
    call.state := CASE WHEN call.state = 'compensating' THEN call.state WHEN call.undone_by IS NULL THEN 'held' ELSE 'running' END;
    call.is_uncertain := call.is_uncertain AND call.state = 'running';
    call.attempts := 0;
    call.due_at := clock_timestamp();
  END IF;
  PERFORM undodb._store_effect(call);
  UPDATE undodb.tool_calls c SET resolved_by = session_user WHERE c.handle = call.handle;
END $$;

CREATE OR REPLACE FUNCTION undodb.resolve_effect(handle uuid, outcome text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb.resolve_effect(handle::pg_catalog.text, outcome)
$$;
