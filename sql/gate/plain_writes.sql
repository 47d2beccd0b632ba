-- The short way for a write whose reach is known and all recorded, such as an UPDATE by key. It only has to notice
-- that something is amiss: it then raises UDX06, or the recorder raises UD004, and the wrapper goes the long way.

CREATE OR REPLACE FUNCTION undodb._go_the_long_way() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RAISE SQLSTATE 'UDX06' USING MESSAGE = 'The write needs a closer look, so undodb judges it again.';
END $$;

CREATE OR REPLACE FUNCTION undodb._begin_plain_write(actor_name text, statement_text text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
  IF length(actor_name) NOT BETWEEN 1 AND 200 OR undodb._keeps_one_snapshot() THEN
    PERFORM undodb._go_the_long_way();
  ELSIF current_setting('undodb.action', true) <> '' THEN
    PERFORM undodb._start_action(actor_name, statement_text, true);
  ELSIF NOT undodb._start_first_action(actor_name, statement_text, true) THEN
    PERFORM undodb._start_action(actor_name, statement_text, true);
  END IF;
END $$;

-- [handle, transaction, undo_until, effects], or NULL if nothing changed.
CREATE OR REPLACE FUNCTION undodb._finish_plain_write() RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
  result json;
  action undodb.actions;
BEGIN
  SELECT json_build_array(a.handle, a.transaction, a.undo_until, a.effects) INTO result FROM undodb.actions a
  WHERE a.ctid = undodb._unchecked_address() AND a.xid = pg_current_xact_id() AND a.created_at >= now()
    AND a.effects IS NOT NULL AND a.reasons IS NULL;
  IF FOUND THEN
    RETURN result;
  END IF;
  action := undodb._latest_action();
  IF (action.is_open AND NOT action.is_provisional AND undodb._is_blank(action)) IS NOT TRUE THEN
    PERFORM undodb._go_the_long_way();
  END IF;
  PERFORM undodb._drop_blank(action);
  RETURN NULL;
END $$;
