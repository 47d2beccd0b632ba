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
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  -- The proxy sets the second for a client that has committed its write already.
  SELECT coalesce((undodb._latest_action()).handle, nullif(current_setting('undodb.last_handle', true), ''))
$$;
