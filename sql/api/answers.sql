-- Answers from one of several people who share a login role, as those behind the console do.

-- The name is the client's word, so the role stays beside it.
CREATE OR REPLACE FUNCTION undodb._signed_name(person text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN person = session_user::text COLLATE "default" THEN person
              ELSE format('%s (role %s)', undodb._checked_actor(person), session_user) END
$$;

-- A repeated answer keeps the first name.
CREATE OR REPLACE FUNCTION undodb._answer_as(person text, request_id text, approves boolean, why text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  earlier timestamptz;
BEGIN
  PERFORM undodb._require_operator('answer a request');
  request_id := lower(btrim(request_id));
  SELECT decided_at INTO earlier FROM undodb.approvals WHERE id = request_id FOR UPDATE;
  PERFORM CASE WHEN approves THEN undodb.approve(request_id) ELSE undodb.deny(request_id, why) END;
  UPDATE undodb.approvals SET decided_by = undodb._signed_name(person), reason = why
  WHERE id = request_id AND decided_at IS DISTINCT FROM earlier;
END $$;

CREATE OR REPLACE FUNCTION undodb._resolve_task_as(person text, task_handle text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb.resolve_task(task_handle);
  UPDATE undodb.task_runs SET resolved_by = undodb._signed_name(person) WHERE handle = lower(btrim(task_handle));
END $$;

CREATE OR REPLACE FUNCTION undodb._resolve_effect_as(person text, effect_handle text, outcome text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb.resolve_effect(effect_handle, outcome);
  UPDATE undodb.tool_calls SET resolved_by = undodb._signed_name(person) WHERE handle = lower(btrim(effect_handle));
END $$;

CREATE OR REPLACE FUNCTION undodb._pause_as(person text, actor_name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb.pause(actor_name);
  UPDATE undodb.pauses SET paused_by = undodb._signed_name(person) WHERE actor = actor_name AND paused_at >= now();
END $$;

CREATE OR REPLACE FUNCTION undodb._answer_review_as(person text, task_handle text, keeps boolean, why text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  asked undodb.task_runs := undodb._task_to_answer(task_handle, CASE WHEN keeps THEN 'kept' ELSE 'rolled_back' END);
BEGIN
  PERFORM CASE WHEN keeps THEN undodb.keep_task(asked.handle)::text ELSE undodb.roll_back_task(asked.handle, why) END;
  UPDATE undodb.task_runs SET reviewed_by = undodb._signed_name(person) WHERE handle = asked.handle AND asked.verdict IS NULL;
END $$;
