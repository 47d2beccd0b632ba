-- A judged write: the gate sends _begin_write, the statements and _finish_write together. In between the
-- action is provisional, so that it is judged once, whole, and a person can be shown all of it.

CREATE OR REPLACE FUNCTION undodb._refuse_unjudged() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF EXISTS (SELECT FROM undodb.unjudged WHERE action = NEW.action) THEN
    PERFORM undodb._fail('UD005', 'A call that undodb has not judged cannot commit. Roll back, and send it again.');
  END IF;
  RETURN NULL;
END $$;

DO $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'undodb.unjudged'::regclass) THEN
    CREATE CONSTRAINT TRIGGER must_be_judged AFTER INSERT ON undodb.unjudged DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION undodb._refuse_unjudged();
    ALTER TABLE undodb.unjudged ENABLE ALWAYS TRIGGER must_be_judged;
  END IF;
END $$;

-- "options" is NULL for an ordinary write, or holds any of:
--   probe, named      where to look for unrecorded writes
--   approval, call    the approval that it uses, and for what
--   retires           a call that needs no approval, and uses up any that it has
--   ddl_on            it changes the schema, and these are the relations that its DDL names
--   claimed           the relations of which its statements reported changing rows, where that needs checking
--   is_undo           it calls undo, which makes its own checks
--   is_dry_run        it will be rolled back, so it does not wait long for locks
--   task, task_lease  the task that it is a step of
--   key, digest       see idempotency.sql
--   targets           for an idempotency record, the tables that it names
CREATE OR REPLACE FUNCTION undodb._begin_write(actor_name text, statement_text text, options jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
  action record;
  setting text;
BEGIN
  IF current_setting('transaction_read_only')::boolean THEN
    RETURN;
  END IF;
  PERFORM undodb._start_action(undodb._checked_actor(actor_name), statement_text, true);
  IF options ? 'task' THEN
    PERFORM undodb._join_task(options ->> 'task', options ->> 'task_lease');
  END IF;
  IF options ? 'key' THEN
    PERFORM undodb._claim_key(options ->> 'key', options ->> 'digest');
  END IF;
  IF options ? 'is_undo' THEN
    setting := set_config('undodb.undo_call', (undodb._latest_action()).handle, true);  -- for current_handle()
    RETURN;
  END IF;
  UPDATE undodb.actions a SET is_provisional = true WHERE a.ctid = undodb._action_address()
  RETURNING a.handle, a.is_agent_role, undodb._point_at(a.ctid) INTO action;
  IF action.is_agent_role THEN
    SET CONSTRAINTS undodb.must_be_judged DEFERRED;
    INSERT INTO undodb.unjudged VALUES (action.handle);
  END IF;
  IF options ? 'approval' THEN
    PERFORM undodb._use_approval(options ->> 'approval', options -> 'call');
    -- The reasons are the ones that the person saw, whatever the client says.
    PERFORM undodb._mark_irreversible(e.reason)
    FROM undodb.approvals r, jsonb_array_elements_text(r.call -> 'escapes') e (reason)
    WHERE r.id = options ->> 'approval';
  END IF;
  IF options ? 'is_dry_run' AND current_setting('lock_timeout') = '0' THEN
    PERFORM undodb._limit_lock_waits();
    setting := set_config('undodb.limits_waits', 'on', true);
  END IF;
  IF undodb._probe(options) IS NOT NULL THEN
    setting := set_config('undodb.reading',
                          undodb._take_reading(undodb._probe(options), (options ->> 'named')::oid[])::text, true);
  END IF;
  IF options ? 'ddl_on' THEN
    setting := set_config('undodb.access', undodb._access_snapshot(undodb._ddl_on(options), NULL)::text, true);
  END IF;
END $$;

-- The action that _begin_write started, or NULL where a read-only transaction needed none.
CREATE OR REPLACE FUNCTION undodb._provisional_action() RETURNS undodb.actions
LANGUAGE plpgsql AS $$
DECLARE
  action undodb.actions := undodb._latest_action();
BEGIN
  IF action.is_provisional AND NOT action.is_undo THEN
    RETURN action;
  ELSIF NOT current_setting('transaction_read_only')::boolean
        OR EXISTS (SELECT FROM undodb.actions WHERE transaction = action.transaction AND is_provisional) THEN
    PERFORM undodb._fail(
      'UD005',
      'The call undoes or starts an action from inside other code. Send SELECT undo(handle) as a call of its own.');
  END IF;
  RETURN NULL;
END $$;

-- The verdict on a dry run, which changes nothing and raises nothing.
CREATE OR REPLACE FUNCTION undodb._preview_write(options jsonb, in_full boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
SET jit = off AS $$
DECLARE
  action undodb.actions := CASE WHEN options ? 'is_undo' THEN undodb._latest_action()
                                ELSE undodb._provisional_action() END;
  verdict jsonb := undodb._verdict(action, options);
BEGIN
  IF in_full OR (verdict -> 'is_held')::boolean THEN
    RETURN undodb._for_a_person(action, verdict);
  END IF;
  RETURN verdict || jsonb_build_object('sample', undodb._sample(action.id),
                                       'may_be_approved', undodb._has_unused_approval(action.actor),
                                       'may_keep', undodb._policy('dry_run') = 'single_pass');
END $$;

-- Takes away an action that changed nothing, and gives the transaction's next writes back to the one before it.
CREATE OR REPLACE FUNCTION undodb._drop_blank(action undodb.actions) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM undodb.actions WHERE ctid = undodb._action_address();
  PERFORM undodb._point_at(NULL);
  IF action.ordinal > 1 THEN
    UPDATE undodb.actions SET is_open = true
    WHERE transaction = action.transaction AND ordinal = action.ordinal - 1 AND NOT is_undo AND undone_by IS NULL
      AND NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = actions.handle);
    PERFORM undodb._latest_action();
  END IF;
END $$;

-- An undo has made its own checks, so it is only reported. NULL if the call undid nothing.
CREATE OR REPLACE FUNCTION undodb._finish_undo_call() RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  latest undodb.actions := undodb._latest_action();
BEGIN
  IF latest.is_undo THEN
    RETURN jsonb_build_object('tier', latest.tier, 'effects', latest.row_counts, 'handle', latest.handle,
                              'transaction', latest.transaction, 'undo_until', latest.undo_until,
                              'schema_changes', undodb._schema_changes(latest.id));
  ELSIF latest.is_open AND NOT latest.is_provisional AND undodb._is_blank(latest) THEN
    PERFORM undodb._drop_blank(latest);
  END IF;
  RETURN NULL;
END $$;

-- Makes the provisional action final. Returns until when it can be undone.
CREATE OR REPLACE FUNCTION undodb._store_verdict(verdict jsonb) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
  deadline timestamptz;
  setting text;
BEGIN
  -- Rows that a person has seen counted no longer count toward max_rows.
  UPDATE undodb.actions a SET is_provisional = false, tier = verdict ->> 'tier',
         reasons = CASE WHEN verdict -> 'reasons' <> '[]' THEN undodb._text_array(verdict -> 'reasons') END,
         undo_until = CASE WHEN verdict ->> 'tier' = 'reversible' THEN a.undo_until END,
         overwritten = CASE WHEN a.approval IS NOT NULL AND undodb._has_counts(a.approval) THEN 0
                            ELSE (verdict -> 'overwritten')::bigint END
  WHERE a.ctid = undodb._action_address() RETURNING a.undo_until, undodb._point_at(a.ctid) INTO deadline, setting;
  RETURN deadline;
END $$;

-- Returns the verdict with the action's handles, or NULL if nothing changed. Raises UD004, with the verdict as
-- its detail, if a person must approve.
CREATE OR REPLACE FUNCTION undodb._judge_write(options jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  judged undodb.actions;
  verdict jsonb;
  setting text;
BEGIN
  judged := undodb._provisional_action();
  IF judged.id IS NULL THEN
    RETURN NULL;
  END IF;
  verdict := undodb._verdict(judged, options);
  IF (verdict -> 'is_held')::boolean THEN
    PERFORM undodb._fail('UD004', 'A person must approve this call.', undodb._for_a_person(judged, verdict)::text);
  END IF;
  IF options ? 'retires' THEN
    PERFORM undodb._retire_approval(judged, options -> 'retires');
  END IF;
  IF judged.is_agent_role THEN
    DELETE FROM undodb.unjudged u WHERE u.action = judged.handle;
  END IF;
  IF options ? 'is_dry_run' AND current_setting('undodb.limits_waits', true) = 'on' THEN
    setting := set_config('lock_timeout', '0', true) || set_config('undodb.limits_waits', '', true);
  END IF;
  IF judged.row_counts IS NULL AND verdict ->> 'tier' = 'reversible' AND undodb._is_blank(judged)
     AND NOT EXISTS (SELECT FROM undodb.open_schema_changes o WHERE o.action = judged.id) THEN
    PERFORM undodb._drop_blank(judged);
    RETURN NULL;
  END IF;
  judged.undo_until := undodb._store_verdict(verdict);
  RETURN verdict || jsonb_build_object(
    'handle', judged.handle, 'transaction', judged.transaction, 'undo_until', judged.undo_until);
END $$;

CREATE OR REPLACE FUNCTION undodb._finish_write(options jsonb) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
SET enable_seqscan = off SET jit = off AS $$
DECLARE
  verdict jsonb := CASE WHEN options ? 'is_undo' THEN undodb._finish_undo_call() ELSE undodb._judge_write(options) END;
BEGIN
  IF options ?| '{key,task}' AND NOT current_setting('transaction_read_only')::boolean THEN
    PERFORM undodb._store_idempotency_record(options, verdict);
  END IF;
  RETURN verdict;
END $$;

-- In a dry run inside a transaction, a deferred check may fail now and hold by the commit.
CREATE OR REPLACE FUNCTION undodb._rehearse_deferred(keeps_effects boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._fire_deferred('{t}');
  IF NOT keeps_effects THEN  -- the counters still tell what was written
    RAISE SQLSTATE 'UDX02';
  END IF;
EXCEPTION WHEN integrity_constraint_violation OR raise_exception OR SQLSTATE 'UDX02' THEN
  NULL;
END $$;
