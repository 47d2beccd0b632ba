-- Follows schema changes as they happen, where the installer may create event triggers.

-- pg_dump's scripts switch row security off; hardly anything else does.
CREATE OR REPLACE FUNCTION undodb._is_restoring() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT NOT current_setting('row_security')::boolean AND NOT current_setting('check_function_bodies')::boolean
$$;

CREATE OR REPLACE FUNCTION undodb._switched_off_reason(table_name text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT 'the recorder''s triggers were switched off on ' || table_name
$$;

-- DISABLE TRIGGER USER, meant for the application's triggers, takes the recorder's too, so the transaction's handle
-- would not cover its writes. ENABLE TRIGGER USER then leaves them off in replica mode.
CREATE OR REPLACE FUNCTION undodb._follow_switches(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  mode text := undodb._recording_mode(rel, '{A,O,R,D}');
BEGIN
  IF mode IS NULL OR undodb._recording_mode(rel, '{A}') = mode THEN
    RETURN;
  ELSIF undodb._recording_mode(rel) = mode THEN
    PERFORM undodb._refit(rel, mode) WHERE undodb._why_untrackable(rel) IS NULL;
  ELSIF statement_timestamp() <> transaction_timestamp() OR current_query() !~* $re$^\s*alter\s[^;]*;?\s*\Z$re$ THEN
    PERFORM undodb._mark_irreversible(undodb._switched_off_reason(undodb._table_name(rel)));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._after_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off /* pinned settings */ AS $$
DECLARE
  rel oid;
BEGIN
  -- A restore brings its own triggers, one ALTER TABLE at a time.
  IF (TG_TAG = 'ALTER TABLE' AND undodb._is_restoring()) OR current_setting('undodb.own_ddl', true) = 'on' THEN
    RETURN;
  END IF;
  FOR rel IN
    SELECT DISTINCT c.oid FROM pg_event_trigger_ddl_commands() d JOIN pg_class c ON c.oid = d.objid
    WHERE d.classid = 'pg_class'::regclass AND c.relkind IN ('r', 'p', 'f') AND undodb._is_user_schema(d.schema_name::name)
      AND c.relpersistence <> 't'
  LOOP
    BEGIN
      PERFORM undodb._cover_if_wanted(rel, false);
      PERFORM undodb._refresh(rel);
      PERFORM undodb._follow_switches(rel);
    EXCEPTION WHEN OTHERS THEN
      -- The application's migration must not fail because undodb is there.
      RAISE WARNING 'undodb could not track %: %. Run: undodb install', rel::regclass, SQLERRM;
    END;
  END LOOP;
END $$;

-- A table restored from a dump was tracked when it was created. The dump's own triggers then take over,
-- and with their id the table has its history back.
CREATE OR REPLACE FUNCTION undodb._after_trigger() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._detach(t.tgrelid, undodb._trigger_id(t.tgargs))
  FROM pg_event_trigger_ddl_commands() d JOIN pg_trigger t ON t.oid = d.objid
  WHERE undodb._is_restoring() AND d.classid = 'pg_trigger'::regclass AND t.tgfoid = ANY (undodb._recorders());
END $$;

-- Tools that make a database match a model offer to drop all that the model lacks. Dropping the schema drops
-- these triggers before they could fire, so that is told from the command's text beforehand.
CREATE OR REPLACE FUNCTION undodb._keep_history() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  is_ours boolean;
BEGIN
  IF TG_EVENT = 'sql_drop' THEN
    is_ours := EXISTS (SELECT FROM pg_event_trigger_dropped_objects() WHERE original AND schema_name = 'undodb');
  ELSE
    is_ours := current_query() ~* $re$\mdrop\s+schema\s+(if\s+exists\s+)?([^;]*,\s*)?("undodb"|undodb)(\s*,|\s+cascade)$re$;
  END IF;
  IF is_ours AND current_setting('undodb.own_ddl', true) IS DISTINCT FROM 'on' THEN
    PERFORM undodb._fail('UD005', 'The schema undodb holds the undo history. Tell your migration tool to leave it alone, or run: undodb uninstall');
  END IF;
END $$;
