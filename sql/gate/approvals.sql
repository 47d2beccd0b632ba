-- Requests for approval. One is bound to its call, actor and role, works once, and expires.

CREATE OR REPLACE FUNCTION undodb._request_status(status text, expires_at timestamptz) RETURNS text
LANGUAGE sql AS $$
  SELECT CASE WHEN status IN ('pending', 'approved') AND expires_at <= pg_catalog.clock_timestamp() THEN 'expired'
              ELSE status END
$$;

CREATE OR REPLACE FUNCTION undodb._digest(actor_name text, call jsonb) RETURNS bytea
LANGUAGE sql STABLE AS $$
  SELECT sha256(convert_to(jsonb_build_array(coalesce(actor_name, session_user), session_user, call)::text, 'UTF8'))
$$;

CREATE OR REPLACE FUNCTION undodb._latest_request(actor_name text, call jsonb) RETURNS undodb.approvals
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.approvals WHERE digest = (SELECT undodb._digest(actor_name, _latest_request.call))
  ORDER BY created_at DESC LIMIT 1
$$;

-- A preview's tables as table name -> [inserted, updated, deleted].
CREATE OR REPLACE FUNCTION undodb._preview_row_counts(preview jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
  SELECT jsonb_object_agg("table", ARRAY[inserted, updated, deleted])
  FROM jsonb_to_recordset(preview -> 'tables') t ("table" text, inserted bigint, updated bigint, deleted bigint)
$$;

-- Whether a person who saw one preview has seen all that is in another.
CREATE OR REPLACE FUNCTION undodb._covers(seen jsonb, present jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT (seen ->> 'tier' = 'irreversible' OR present ->> 'tier' <> 'irreversible')
     AND (present ->> 'rows' IS NULL
          OR (seen ->> 'rows' IS NOT NULL AND undodb._beyond_preview(seen, undodb._preview_row_counts(present)) IS NULL))
$$;

-- A client's preview in a known shape. Its totals are worked out here from the counts that will be enforced.
CREATE OR REPLACE FUNCTION undodb._tidy_preview(given jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
  WITH tables AS (
    SELECT "table", inserted + updated + deleted AS rows, inserted, updated, deleted,
           CASE WHEN share BETWEEN 0 AND 1 THEN share END AS share,
           "cascade" IS TRUE AS "cascade", recorded IS NOT FALSE AS recorded
    FROM jsonb_to_recordset(given -> 'tables') t ("table" text, inserted bigint, updated bigint, deleted bigint,
                                                  share float8, "cascade" boolean, recorded boolean)
    WHERE "table" IS NOT NULL AND inserted >= 0 AND updated >= 0 AND deleted >= 0)
  SELECT jsonb_build_object(
    'tier', CASE given ->> 'tier' WHEN 'reversible' THEN 'reversible' ELSE 'irreversible' END, 'needs_approval', true,
    'reasons', ARRAY(SELECT r FROM jsonb_array_elements_text(given -> 'reasons') r WHERE r IS NOT NULL),
    'schema_changes', ARRAY(SELECT c FROM jsonb_array_elements_text(given -> 'schema_changes') c WHERE c IS NOT NULL),
    'rows', CASE WHEN given ->> 'rows' IS NOT NULL THEN (SELECT coalesce(sum(rows), 0) FROM tables) END,
    'tables', ARRAY(SELECT to_jsonb(t) FROM tables t),
    'sample', ARRAY(
      SELECT to_jsonb(s)
      FROM jsonb_to_recordset(given -> 'sample') s (table_name text, op text, key jsonb, before jsonb, after jsonb)
      WHERE table_name IS NOT NULL AND op IS NOT NULL
        AND ARRAY[coalesce(jsonb_typeof(key), 'object'), coalesce(jsonb_typeof(before), 'object'),
                  coalesce(jsonb_typeof(after), 'object')] <@ '{object}'))
$$;

-- Returns the id of the request that stands for this call, making one if none does. "outgrown" names an
-- approval that the call has just exceeded. It takes no lock that the caller's own open transaction could hold.
CREATE OR REPLACE FUNCTION undodb._request_approval(actor_name text, call jsonb, redacted text, table_names text[],
                                                    preview jsonb, outgrown text)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  request undodb.approvals;
BEGIN
  PERFORM undodb._require_unpaused(undodb._checked_actor(actor_name));
  IF jsonb_typeof(call -> 'statements') IS DISTINCT FROM 'array'
     OR jsonb_typeof(call -> 'shown') IS DISTINCT FROM 'array'
     OR jsonb_path_exists(call, 'strict $.statements[*] ? (@.type() != "string")')
     OR jsonb_path_exists(
       call, 'strict $.shown[*] ? (@.type() != "array" || exists(@[*] ? (@.type() != "string" && @.type() != "null")))')
     THEN
    PERFORM undodb._fail('22023', 'That is not a call. Ask for approval through undodb.connect or undodb exec.');
  END IF;
  preview := undodb._tidy_preview(preview);
  PERFORM pg_advisory_xact_lock(hashtextextended(undodb._digest(actor_name, call)::text, 0));
  request := undodb._latest_request(actor_name, call);
  IF request.expires_at > clock_timestamp() AND request.status <> 'used' AND request.id IS DISTINCT FROM outgrown
     AND (request.status = 'denied' OR undodb._covers(request.preview, preview)) THEN
    RETURN request.id;
  END IF;

  IF undodb._has_kind(session_user, 'agent') THEN
    redacted := undodb._without_literals(call -> 'statements' ->> 0);
  END IF;
  INSERT INTO undodb.approvals (actor, db_user, digest, call, redacted, table_names, preview, expires_at)
  VALUES (coalesce(actor_name, session_user), session_user, undodb._digest(actor_name, call), call, redacted,
          ARRAY(SELECT unnest(table_names) UNION SELECT jsonb_object_keys(undodb._preview_row_counts(preview))), preview,
          clock_timestamp() + undodb._policy('approval_window')::interval)
  RETURNING * INTO request;
  PERFORM pg_notify('undodb_requests', request.id);
  RETURN request.id;
END $$;

CREATE OR REPLACE FUNCTION undodb._usable_approval(actor_name text, call jsonb) RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT id FROM undodb._latest_request(actor_name, call) WHERE undodb._request_status(status, expires_at) = 'approved'
$$;

CREATE OR REPLACE FUNCTION undodb._fail_unknown_request(id text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD003',
                      format('No request of yours has the id %L. Look it up in undodb.requests.', left(id, 80)))
$$;

CREATE OR REPLACE FUNCTION undodb._approved_call(request_id text, actor_name text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  request undodb.approvals;
BEGIN
  SELECT * INTO request FROM undodb.approvals
  WHERE id = request_id AND db_user = session_user::text COLLATE "default"
    AND actor = coalesce(actor_name, session_user);
  IF NOT FOUND THEN
    PERFORM undodb._fail_unknown_request(request_id);
  END IF;
  RETURN CASE WHEN undodb._request_status(request.status, request.expires_at) = 'approved' THEN request.call END;
END $$;

-- For a call that a rollback does not take back: the approval is used up, and that is committed, before it runs.
-- Its task notes that, in case the call then leaves no action.
CREATE OR REPLACE FUNCTION undodb._spend_approval(request_id text, actor_name text, call jsonb, task_handle text DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._require_unpaused(actor_name);
  UPDATE undodb.approvals SET status = 'used'
  WHERE id = request_id AND digest = undodb._digest(actor_name, _spend_approval.call)
    AND undodb._request_status(status, expires_at) = 'approved';
  IF NOT FOUND THEN
    RETURN false;
  END IF;
  INSERT INTO undodb.task_calls (task, approval)
  SELECT handle, request_id FROM undodb.task_runs WHERE handle = task_handle AND db_user = session_user::text COLLATE "default";
  RETURN true;
END $$;

-- Ties the approval to the open action, so that its use and the write commit together.
CREATE OR REPLACE FUNCTION undodb._use_approval(request_id text, call jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  action undodb.actions := undodb._latest_action();
  approver text;
  pointer text;
BEGIN
  UPDATE undodb.approvals SET status = 'used', used_by = action.handle
  WHERE id = request_id AND digest = undodb._digest(action.actor, _use_approval.call)
    AND (undodb._request_status(status, expires_at) = 'approved'
         OR (status = 'used' AND used_by IS NULL AND (expires_at > clock_timestamp() OR NOT action.is_agent_role)))
  RETURNING decided_by INTO approver;
  IF NOT FOUND AND undodb._keeps_one_snapshot() THEN
    PERFORM undodb._fail(
      '40001', 'The approval is newer than this transaction''s snapshot. Roll back, and send the call again.');
  ELSIF NOT FOUND THEN
    PERFORM undodb._fail(
      'UDX05', 'The approval is used up, has expired, or is for another call. Send the call again to ask anew.');
  END IF;
  UPDATE undodb.actions a SET approval = request_id, approved_by = approver WHERE a.ctid = undodb._action_address()
  RETURNING undodb._point_at(a.ctid) INTO pointer;
END $$;

-- Cheap, so that the gate sends a call's whole identity only when an approval may be for it.
CREATE OR REPLACE FUNCTION undodb._has_unused_approval(actor_name text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (SELECT FROM undodb.approvals
                 WHERE status = 'approved' AND expires_at > clock_timestamp() AND actor = actor_name);
END $$;

-- A call that has shrunk runs without its approval, which must not be left for a second run.
CREATE OR REPLACE FUNCTION undodb._retire_approval(action undodb.actions, call jsonb) RETURNS void
LANGUAGE sql AS $$
  UPDATE undodb.approvals SET status = 'used', used_by = action.handle
  WHERE digest = (SELECT undodb._digest(action.actor, _retire_approval.call))
    AND undodb._request_status(status, expires_at) = 'approved'
$$;

-- Whether the person was shown how many rows the call changes.
CREATE OR REPLACE FUNCTION undodb._has_counts(request_id text) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT preview ->> 'rows' IS NOT NULL FROM undodb.approvals WHERE id = request_id
$$;
