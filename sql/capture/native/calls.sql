-- What the C recorder asks of the SQL. native/engine.c lists these with their types.

-- {login, is an agent, is exempt, the database's hash, undo_window, end_user_setting, protocol}
CREATE OR REPLACE FUNCTION undodb._native_session() RETURNS text[]
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = iso_8601
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN ARRAY[session_user::text, undodb._has_kind(session_user, 'agent')::text, undodb._has_kind(session_user, 'exempt')::text,
               hashtext(undodb._database_identity())::text, undodb._policy('undo_window')::interval::text,
               undodb._policy('end_user_setting'), undodb._wanted_protocol()::text];
END $$;

CREATE OR REPLACE FUNCTION undodb._native_is_agents_only(id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN EXISTS (SELECT FROM undodb.agents_only WHERE table_id = id);
END $$;

-- {how long the layout may be kept, its id}: for the "session", the "transaction", or one "statement".
CREATE OR REPLACE FUNCTION undodb._native_lasting_layout(rel oid) RETURNS text[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET quote_all_identifiers = off AS $$
DECLARE
  lasting text[] := undodb._lasting_layout((SELECT reltype FROM pg_class WHERE oid = rel));
BEGIN
  IF lasting IS NULL THEN
    RETURN '{statement,0}';
  ELSIF lasting[1] IS NULL OR undodb._keeps_one_snapshot() AND lasting[2] IS NOT NULL THEN  -- its types may have changed unseen
    RETURN ARRAY['transaction', undodb._layout(rel, undodb._table_id(rel))::text];
  END IF;
  RETURN ARRAY['session', lasting[1]];
END $$;

CREATE OR REPLACE FUNCTION undodb._native_checked_layout(rel oid, table_id uuid, op text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
  RETURN undodb._unplanned_layout(rel, table_id, op);
END $$;

-- For the writes that must be counted, and for large values.
CREATE OR REPLACE FUNCTION undodb._native_store(rel oid, layout bigint, op text, old_images text[], new_images text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
  PERFORM undodb._store(rel, layout, op, old_images, new_images);
END $$;

CREATE OR REPLACE FUNCTION undodb._native_missed(rel oid, reason text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET quote_all_identifiers = off AS $$
BEGIN
  PERFORM undodb._mark_missed(rel, format(reason, rel::regclass));
END $$;

CREATE OR REPLACE FUNCTION undodb._native_require_unpaused() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
  PERFORM undodb._require_unpaused(NULL);
END $$;

CREATE OR REPLACE FUNCTION undodb._native_statement(statement text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN undodb._without_literals(statement);
END $$;

CREATE OR REPLACE FUNCTION undodb._native_end_user(claims text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN undodb._named_user(claims);
END $$;
