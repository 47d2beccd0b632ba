-- An answer to a request from one of several people who share a login role, as those behind the console do.

-- The name is the client's word, so the role stays beside it. A repeated answer keeps the first name.
CREATE OR REPLACE FUNCTION undodb._answer_as(person text, request_id text, approves boolean, why text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  earlier timestamptz;
BEGIN
  PERFORM undodb._require_operator('answer a request');
  SELECT decided_at INTO earlier FROM undodb.approvals WHERE id = request_id FOR UPDATE;
  PERFORM CASE WHEN approves THEN undodb.approve(request_id) ELSE undodb.deny(request_id, why) END;
  UPDATE undodb.approvals SET decided_by = format('%s (role %s)', undodb._checked_actor(person), session_user)
  WHERE id = request_id AND decided_at IS DISTINCT FROM earlier AND person <> session_user::text COLLATE "default";
END $$;
