-- Journaling a tool call, before it starts. Its states:
--
--   held --> running --> done --> compensating --> compensated
--    |          +--> failed     it did not happen
--    |          +--> unknown    it may have happened
--    +--> cancelled
--
-- A call that is undone while it runs, or while it is unknown, is first carried through to learn its result.

-- What an approval of a tool call is bound to. It is made here, so that a person reads the arguments that will be sent.
CREATE OR REPLACE FUNCTION undodb._tool_identity(tool_name text, args json) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
  SELECT jsonb_build_object('statements', ARRAY[format('%s(%s)', tool_name, args)], 'shown', '[]'::jsonb,
                            'tool', tool_name, 'args', args::text)
$$;

-- Returns the id of the request that stands for this call. See _request_approval.
CREATE OR REPLACE FUNCTION undodb._request_tool_approval(actor_name text, tool_name text, args json, volatile_args json,
                                                         why text, outgrown text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  doubt text := (
    SELECT format('the same call was begun at %s, and may have gone through', date_trunc('second', max(c.created_at)))
    FROM undodb.tool_calls c
    WHERE c.state IN ('running', 'unknown') AND c.db_user = session_user::text COLLATE "default" AND c.tool = tool_name
      AND c.args::text = _request_tool_approval.args::text HAVING count(*) > 0);
  request_id text := undodb._request_approval(
    actor_name, undodb._tool_identity(tool_name, args), tool_name || '(...)', '{}',
    jsonb_build_object('tier', 'irreversible', 'reasons', ARRAY[why, doubt]), outgrown);
BEGIN
  UPDATE undodb.approvals SET call = call || jsonb_build_object('volatile_args', volatile_args::text)
  WHERE id = request_id AND status = 'pending';
  RETURN request_id;
END $$;

CREATE OR REPLACE FUNCTION undodb._check_tool_call(tool_name text, args json, volatile_args json, saved json, hold float8)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF (length(tool_name) BETWEEN 1 AND 200 AND json_typeof(args) = 'object' AND json_typeof(volatile_args) = 'object'
      AND octet_length(concat(args, volatile_args, saved)) <= 32 * 1024 * 1024
      AND coalesce(hold, 0) BETWEEN 0 AND 3650 * 86400) IS NOT TRUE THEN
    PERFORM undodb._fail('22023', 'That is not a tool call, or it is larger than 32 MB. Make it through undodb.tool.');
  ELSIF false IN (undodb._is_tame_json(args), undodb._is_tame_json(volatile_args), undodb._is_tame_json(saved)) THEN
    PERFORM undodb._fail('22023', 'A tool call may nest 100 levels deep, and hold numbers of under 1,000 digits. Pass such a value as text.');
  END IF;
END $$;

-- The action that gives a tool call its handle. It takes no writes.
CREATE OR REPLACE FUNCTION undodb._start_tool_action(actor_name text, tool_name text, args json, options jsonb)
RETURNS undodb.actions LANGUAGE plpgsql AS $$
DECLARE
  is_irreversible boolean := options ->> 'tier' = 'irreversible';
  hold interval := make_interval(secs => coalesce((options -> 'hold')::float8, 0));
  pointer text;
BEGIN
  PERFORM undodb._start_action(undodb._checked_actor(actor_name), tool_name || '(...)', true);
  IF options ? 'task' THEN
    PERFORM undodb._join_task(options ->> 'task', options ->> 'task_lease');
  END IF;
  IF is_irreversible THEN
    PERFORM undodb._use_approval(options ->> 'approval', undodb._tool_identity(tool_name, args));
  END IF;
  UPDATE undodb.actions a
  SET is_open = false, tier = options ->> 'tier', statement = tool_name || '(...)',
      reasons = CASE WHEN is_irreversible THEN ARRAY[format('a call of %s cannot be taken back', tool_name)] END,
      undo_until = CASE WHEN is_irreversible THEN NULL
                        WHEN (options -> 'can_compensate')::boolean THEN a.undo_until + hold ELSE a.created_at + hold END
  WHERE a.ctid = undodb._action_address() RETURNING undodb._point_at(a.ctid) INTO pointer;
  RETURN undodb._latest_action();
END $$;

-- What the caller needs in order to carry out a call, to compensate it or to replay it.
CREATE OR REPLACE FUNCTION undodb._effect_json(call undodb.tool_calls) RETURNS json
LANGUAGE sql STABLE AS $$
  SELECT json_build_object(
    'handle', call.handle, 'tool', call.tool, 'args', call.args, 'volatile_args', call.volatile_args, 'saved', call.saved,
    'result', call.result, 'tier', call.tier, 'state', call.state, 'is_undone', call.undone_by IS NOT NULL,
    'is_uncertain', call.is_uncertain, 'transaction', a.transaction, 'undo_until', a.undo_until)
  FROM undodb.actions a WHERE a.handle = call.handle
$$;

-- "options" holds tier and can_compensate, either hold (in seconds) or the lease under which the caller runs it now,
-- and any of approval, task, task_lease, parent and digest.
CREATE OR REPLACE FUNCTION undodb._start_effect(actor_name text, tool_name text, args json, volatile_args json, saved json,
                                                options jsonb) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  is_held boolean := options ? 'hold';
  action undodb.actions;
  call undodb.tool_calls;
BEGIN
  PERFORM undodb._check_tool_call(tool_name, args, volatile_args, saved, (options -> 'hold')::float8);
  action := undodb._start_tool_action(actor_name, tool_name, args, options);
  INSERT INTO undodb.tool_calls (handle, task, actor, db_user, tool, args, volatile_args, saved, tier, state, was_held,
                                 can_compensate, attempts, due_at, lease)
  VALUES (action.handle, action.task, action.actor, action.db_user, tool_name, args, volatile_args, saved, action.tier,
          CASE WHEN is_held THEN 'held' ELSE 'running' END, is_held,
          (options -> 'can_compensate')::boolean AND action.tier = 'compensable', (NOT is_held)::int,
          action.created_at + make_interval(secs => coalesce((options -> 'hold')::float8, 0)), options ->> 'lease')
  RETURNING * INTO call;
  INSERT INTO undodb.task_calls (task, parent, tool, digest, transaction, action)
  SELECT action.task, options ->> 'parent', tool_name, options ->> 'digest', action.transaction, action.handle
  WHERE action.task IS NOT NULL;
  PERFORM undodb._commit_durably() WHERE NOT is_held;
  RETURN undodb._effect_json(call);
END $$;

CREATE OR REPLACE FUNCTION undodb._own_effect(effect_handle text) RETURNS json
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._effect_json(c) FROM undodb.tool_calls c
  WHERE c.handle = effect_handle AND c.db_user = session_user::text COLLATE "default"
$$;

-- A task makes a call again whose outcome it never learnt. An irreversible one needs a new approval.
CREATE OR REPLACE FUNCTION undodb._restart_effect(effect_handle text, options jsonb) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  task undodb.task_runs := undodb._open_task(options ->> 'task', options ->> 'task_lease');
  call undodb.tool_calls;
BEGIN
  PERFORM undodb._require_unpaused(task.actor);
  UPDATE undodb.tool_calls c
  SET state = 'running', is_uncertain = true, attempts = c.attempts + 1, due_at = clock_timestamp(), lease = options ->> 'lease'
  WHERE c.handle = effect_handle AND c.task = task.handle AND c.state IN ('running', 'unknown') AND c.undone_by IS NULL
    AND NOT undodb._is_leased(c.lease)
  RETURNING * INTO call;
  IF NOT FOUND THEN
    PERFORM undodb._fail('UD005', format('The call %s is still running elsewhere, or has just been settled. '
                                         'See undodb.effects, and run the task again.', effect_handle));
  ELSIF call.tier = 'irreversible' THEN
    UPDATE undodb.approvals SET status = 'used', used_by = call.handle
    WHERE id = options ->> 'approval' AND digest = undodb._digest(call.actor, undodb._tool_identity(call.tool, call.args))
      AND undodb._request_status(status, expires_at) = 'approved';
    IF NOT FOUND THEN
      PERFORM undodb._fail('UDX05', 'The approval is used up or has expired. Send the call again to ask anew.');
    END IF;
  END IF;
  PERFORM undodb._commit_durably();
  RETURN undodb._effect_json(call);
END $$;

-- For undodb.effects. The text is joined, since the JSON operators reject \u0000.
CREATE OR REPLACE FUNCTION undodb._all_args(args json, volatile_args json) RETURNS json
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN volatile_args::pg_catalog.text OPERATOR(pg_catalog.~) $re$^\s*\{\s*\}\s*\Z$re$ THEN args
              WHEN args::pg_catalog.text OPERATOR(pg_catalog.~) $re$^\s*\{\s*\}\s*\Z$re$ THEN volatile_args
              ELSE pg_catalog.concat(pg_catalog.regexp_replace(volatile_args::pg_catalog.text, $re$\}\s*\Z$re$, ', '),
                                     pg_catalog.regexp_replace(args::pg_catalog.text, $re$^\s*\{$re$, ''))::pg_catalog.json END
$$;
