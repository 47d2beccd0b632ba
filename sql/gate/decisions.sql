-- What a person sees of a request, and their answer.

-- A sample row under today's masks and the reader's privileges, which may differ from the requester's.
CREATE OR REPLACE FUNCTION undodb._sample_for_caller(rel oid, row_values jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN jsonb_typeof(row_values) = 'object' THEN (
    SELECT coalesce(jsonb_object_agg(key, CASE WHEN key = ANY (masked) THEN '"***"' ELSE value END), '{}')
    FROM jsonb_each(row_values), undodb._masked_names(rel) masked
    WHERE undodb._caller_may_select(rel)
      OR CASE WHEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = rel AND attname::text = key)
              THEN undodb._caller_may_select(rel, key) END) END
$$;

CREATE OR REPLACE FUNCTION undodb._table_named(qualified text) RETURNS oid
LANGUAGE sql STABLE AS $$
  SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.relkind IN ('r', 'p', 'f') AND right(qualified, length(quote_ident(c.relname))) = quote_ident(c.relname)
    AND format('%I.%I', n.nspname, c.relname) = qualified
$$;

-- Any literal or parameter may be a masked column's value, so a call on a table with one shows none.
CREATE OR REPLACE FUNCTION undodb._shown_request(request_id text)
RETURNS TABLE (statement text, parameters jsonb, preview jsonb)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
SET jit = off ROWS 1 AS $$
  SELECT CASE WHEN NOT is_hidden THEN array_to_string(statements, E';\n')
              WHEN r.call IS NOT NULL AND undodb._has_kind(r.db_user, 'agent')
                THEN (SELECT string_agg(undodb._without_literals(s), E';\n') FROM unnest(statements) s)
              ELSE r.redacted END,
         CASE WHEN NOT is_hidden THEN nullif(r.call -> 'shown', '[]') END,
         r.preview || jsonb_build_object('sample', ARRAY(
           SELECT s || jsonb_build_object('key', undodb._sample_for_caller(rel, s -> 'key'),
                                          'before', undodb._sample_for_caller(rel, s -> 'before'),
                                          'after', undodb._sample_for_caller(rel, s -> 'after'))
           FROM jsonb_array_elements(r.preview -> 'sample') s, undodb._table_named(s ->> 'table_name') rel))
  FROM undodb.approvals r, LATERAL (
    SELECT ARRAY(SELECT jsonb_array_elements_text(r.call -> 'statements')),
           r.call IS NULL OR (EXISTS (SELECT FROM undodb.masks) AND EXISTS (
             SELECT FROM unnest(r.table_names) name WHERE undodb._masked_names(undodb._table_named(name)) <> '{}'))
  ) call (statements, is_hidden)
  WHERE r.id = request_id AND (undodb._caller_is_operator() OR r.db_user = session_user::text COLLATE "default")
$$;

CREATE OR REPLACE FUNCTION undodb._decide(request_id text, answer text, why text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  present text;
BEGIN
  PERFORM undodb._require_operator('answer a request');
  request_id := lower(btrim(request_id));
  SELECT undodb._request_status(status, expires_at) INTO present FROM undodb.approvals WHERE id = request_id FOR UPDATE;
  IF NOT FOUND THEN
    PERFORM undodb._fail_unknown_request(request_id);
  ELSIF present = 'expired' THEN
    PERFORM undodb._fail('UD002', format('Request %s has expired. The agent must send its call again.', request_id));
  ELSIF present IN ('used', 'denied') AND present <> answer THEN
    PERFORM undodb._fail('UD005', format('Request %s has been %s already. See undodb.requests.', request_id, present));
  ELSIF present <> answer THEN
    UPDATE undodb.approvals
    SET status = answer, decided_by = session_user, decided_at = clock_timestamp(), reason = why,
        expires_at = clock_timestamp() + undodb._policy('approval_window')::interval
    WHERE id = request_id;
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb.approve(id text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._decide(id, 'approved', NULL)
$$;

CREATE OR REPLACE FUNCTION undodb.approve(id uuid) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb.approve(id::pg_catalog.text)
$$;

-- Also takes back an approval that has not been used.
CREATE OR REPLACE FUNCTION undodb.deny(id text, reason text DEFAULT NULL) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._decide(id, 'denied', reason)
$$;

CREATE OR REPLACE FUNCTION undodb.deny(id uuid, reason text DEFAULT NULL) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb.deny(id::pg_catalog.text, reason)
$$;
