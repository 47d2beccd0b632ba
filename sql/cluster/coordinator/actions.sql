-- Telling the shards which of a transaction's actions takes its writes. Until they hear, it is the first.

CREATE OR REPLACE FUNCTION undodb._announce_action() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET citus.propagate_set_commands = local AS $$
DECLARE
  action undodb.actions := CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
  next_ordinal int := action.ordinal + (TG_OP <> 'DELETE' AND NOT action.is_open)::int;
BEGIN
  IF action.transaction = undodb._transaction_handle() AND next_ordinal <> undodb._announced_ordinal() THEN
    EXECUTE format('SET LOCAL undodb.ordinal = %s', next_ordinal);  -- Citus passes on the command, and not set_config
  END IF;
  RETURN NULL;
END $$;

DO $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'undodb.actions'::regclass AND tgname = 'announce') THEN
    CREATE TRIGGER announce AFTER INSERT OR UPDATE OF is_open ON undodb.actions FOR EACH ROW
    WHEN (NEW.xid = pg_current_xact_id()) EXECUTE FUNCTION undodb._announce_action();
    CREATE TRIGGER announce_removal AFTER DELETE ON undodb.actions FOR EACH ROW
    WHEN (OLD.xid = pg_current_xact_id()) EXECUTE FUNCTION undodb._announce_action();
    ALTER TABLE undodb.actions ENABLE ALWAYS TRIGGER announce, ENABLE ALWAYS TRIGGER announce_removal;
  END IF;
END $$;

-- Shards may have been written already, with nothing here to show it. So begin_action and an undo leave the first
-- place to those writes, and their caller goes on to start the second action.
CREATE OR REPLACE FUNCTION undodb._start_first_action(actor_name text, statement_text text, guarded boolean, watched boolean)
RETURNS tid LANGUAGE plpgsql AS $$
BEGIN
  IF watched AND NOT guarded THEN
    PERFORM undodb._core_start_first_action(NULL, NULL, false, false);
    RETURN NULL;
  END IF;
  RETURN undodb._core_start_first_action(actor_name, statement_text, guarded, watched);
END $$;

-- For the same reason, only the gate's action is known to be blank and may become the undo.
CREATE OR REPLACE FUNCTION undodb._start_undo(named text, call text) RETURNS undodb.actions
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._start_action(NULL, NULL, false) FROM undodb._latest_action() latest WHERE NOT latest.via_gate;
  RETURN undodb._core_start_undo(named, call);
END $$;

CREATE OR REPLACE FUNCTION undodb.current_handle() RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
  shared record := get_current_transaction_id();
BEGIN
  IF shared.transaction_number <> 0 AND (undodb._latest_action()).id IS NULL THEN
    IF undodb._action_id(0) IN (SELECT undodb._unfinished_transactions())
       OR undodb._find_transactions(ARRAY[undodb._transaction_handle()::uuid]) <> '{}' THEN
      PERFORM undodb._core_start_first_action(NULL, NULL, false, false);
    END IF;
  END IF;
  RETURN undodb._core_current_handle();
END $$;
