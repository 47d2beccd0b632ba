-- Naming a transaction's action, and asking for its handle.

CREATE OR REPLACE FUNCTION undodb.begin_action(actor text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
  IF (undodb._latest_action()).via_gate THEN
    PERFORM undodb._fail('UD005', 'This connection names its own actions. Pass actor= to undodb.connect instead.');
  END IF;
  PERFORM undodb._start_action(undodb._checked_actor(actor), NULL, false);
  RETURN (undodb._latest_action()).handle;
END $$;

CREATE OR REPLACE FUNCTION undodb.current_handle() RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
  latest undodb.actions := undodb._latest_action();
BEGIN
  -- In undo(current_handle()), the gate has already started the action that will become the undo.
  IF latest.handle = current_setting('undodb.undo_call', true) AND NOT latest.is_undo THEN
    latest.handle := (SELECT a.handle FROM undodb.actions a WHERE a.transaction = latest.transaction AND a.ordinal < latest.ordinal
                      ORDER BY a.ordinal DESC LIMIT 1);
  END IF;
  -- The proxy sets the second for a client that has committed its write already.
  RETURN coalesce(latest.handle, nullif(current_setting('undodb.last_handle', true), ''));
END $$;
