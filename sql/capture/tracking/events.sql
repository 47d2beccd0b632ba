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

-- DISABLE TRIGGER ALL or USER is meant for foreign keys and the application's triggers, and takes the recorder's too.
-- They are switched on again before the command ends, so no write is missed. untrack is the way to stop recording.
CREATE OR REPLACE FUNCTION undodb._keep_recording(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  enablings text;
  was_off_before boolean;
BEGIN
  SELECT string_agg(format('ENABLE ALWAYS TRIGGER %I', tgname), ', '), bool_or(age(xmin) > 0) INTO enablings, was_off_before
  FROM pg_trigger WHERE tgrelid = rel AND tgfoid = ANY (undodb._recorders()) AND tgenabled <> 'A';
  IF enablings IS NULL THEN
    RETURN;
  ELSIF undodb._why_untrackable(rel) IS NULL THEN
    PERFORM undodb._own_ddl(format('ALTER TABLE ONLY %s %s', rel::regclass, enablings));
    PERFORM undodb._note_gap(rel) WHERE was_off_before;
  ELSIF undodb._recording_mode(rel) IS NULL AND NOT was_off_before THEN
    PERFORM undodb._mark_missed(rel, undodb._switched_off_reason(undodb._table_name(rel)));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._follow_table(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  was_tracked boolean := undodb._table_id(rel) IS NOT NULL;
BEGIN
  PERFORM undodb._cover_if_wanted(rel, false);
  IF was_tracked OR undodb._table_id(rel) IS NULL THEN  -- one that has just got its triggers is up to date
    PERFORM undodb._refresh(rel), undodb._keep_recording(rel);
  END IF;
END $$;

-- The application's migration must not fail because undodb is there. But catching errors takes a subtransaction id,
-- and past 64 of those every session's snapshots slow down. So once this has worked a few times in a transaction,
-- which then holds all the locks that it needs, the tables that it made or that are tracked go unguarded.
CREATE OR REPLACE FUNCTION undodb._follow_table_harmlessly(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  successes text := coalesce(current_setting('undodb.followed', true), '');
BEGIN
  IF successes = '++++' AND (undodb._table_id(rel) IS NOT NULL OR undodb._is_new_and_empty(rel)) THEN
    PERFORM undodb._follow_table(rel);
    RETURN;
  END IF;
  BEGIN
    PERFORM undodb._follow_table(rel);
    PERFORM set_config('undodb.followed', left(successes || '+', 4), true) WHERE undodb._table_id(rel) IS NOT NULL;
  EXCEPTION WHEN OTHERS THEN
    PERFORM set_config('undodb.followed', '-', true);
    RAISE WARNING 'undodb could not track %: %. Run: undodb install', rel::regclass, SQLERRM;
  END;
END $$;

CREATE OR REPLACE FUNCTION undodb._after_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
BEGIN
  -- A restore brings its own triggers, one ALTER TABLE at a time.
  IF (TG_TAG = 'ALTER TABLE' AND undodb._is_restoring()) OR current_setting('undodb.own_ddl', true) = 'on' THEN
    RETURN;
  END IF;
  PERFORM undodb._follow_table_harmlessly(oid) FROM pg_class
  WHERE oid = ANY (ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands()
                         WHERE classid = 'pg_class'::regclass AND undodb._is_user_schema(schema_name::name)))
    AND relkind IN ('r', 'p', 'f') AND relpersistence <> 't';
END $$;

-- A table restored from a dump was tracked when it was created. The dump's own triggers then take over,
-- and with their id the table has its history back.
CREATE OR REPLACE FUNCTION undodb._after_trigger() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF current_setting('undodb.own_ddl', true) = 'on' THEN
    RETURN;
  END IF;
  PERFORM undodb._detach(t.tgrelid, undodb._trigger_id(t.tgargs))
  FROM pg_event_trigger_ddl_commands() d JOIN pg_trigger t ON t.oid = d.objid
  WHERE undodb._is_restoring() AND d.classid = 'pg_trigger'::regclass AND t.tgfoid = ANY (undodb._recorders());
END $$;
