-- Installing and uninstalling a few tables at a time. The client commits after each step, so no writer waits long
-- and the lock table does not fill. The catalog shows what is left, so a run that was cut short is simply run again.

CREATE OR REPLACE FUNCTION undodb._begin_installers_work(deed text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._require_installer(deed);
  PERFORM pg_advisory_xact_lock(hashtextextended('undodb install', 0));
END $$;

-- {tables, patience in seconds, is_first}
CREATE OR REPLACE FUNCTION undodb._plan_install() RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  is_first boolean := NOT EXISTS (SELECT FROM undodb.layouts);
BEGIN
  PERFORM undodb._begin_installers_work('install undodb');
  RETURN jsonb_build_object('tables', undodb._survey_tables()::bigint[], 'is_first', is_first,
                            'patience', extract(epoch FROM undodb._lock_patience()));
END $$;

-- {tables, patience in seconds}. The event triggers go first, so that no migration is inside one when the schema goes.
CREATE OR REPLACE FUNCTION undodb._plan_uninstall() RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._begin_installers_work('uninstall undodb');
  PERFORM undodb._require_no_users_dependents();
  PERFORM undodb._drop_event_triggers() WHERE NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'undodb');
  RETURN jsonb_build_object('tables', undodb._tables_with_triggers()::bigint[], 'patience', extract(epoch FROM undodb._lock_patience()));
END $$;

-- Attaches or detaches the first few of these tables, and returns how many. 0 means that the first is busy.
CREATE OR REPLACE FUNCTION undodb._change_next_triggers(tables oid[], is_uninstall boolean) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off
/* pinned settings */ AS $$
DECLARE
  mode text;
  deadline timestamptz;
  rel oid;
  done int := 0;
BEGIN
  PERFORM undodb._begin_installers_work(CASE WHEN is_uninstall THEN 'uninstall undodb' ELSE 'install undodb' END);
  FOREACH rel IN ARRAY tables LOOP
    IF undodb._can_change_triggers(rel) THEN
      mode := CASE WHEN is_uninstall THEN 'ACCESS EXCLUSIVE' ELSE undodb._covering_lock(ARRAY[rel]) END;
      EXIT WHEN NOT (CASE WHEN deadline IS NULL THEN undodb._try_lock_patiently(rel, mode) ELSE undodb._try_lock(rel, mode, 1) END);
      deadline := coalesce(deadline, clock_timestamp() + '100 ms');
      EXIT WHEN NOT undodb._try_to_change_triggers(rel, is_uninstall);
    END IF;
    done := done + 1;
    EXIT WHEN clock_timestamp() > deadline;
  END LOOP;
  RETURN done;
END $$;

-- A change of mode drops triggers, which takes a stronger lock than the one that is held.
CREATE OR REPLACE FUNCTION undodb._try_to_change_triggers(rel oid, is_uninstall boolean) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
BEGIN
  PERFORM CASE WHEN is_uninstall THEN undodb._detach(rel) ELSE undodb._cover_locked(rel) END;
  RETURN true;
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
  RETURN false;
END $$;

-- A transaction that ran during the first install may have written a table that had its triggers and one that had not
-- yet, and its handle would undo only a part. The gate and the undo check that for themselves.
CREATE OR REPLACE FUNCTION undodb._distrust_actions_before(moment timestamptz) RETURNS void
LANGUAGE sql AS $$
  UPDATE undodb.actions SET tier = 'irreversible', undo_until = NULL,
                            reasons = reasons || 'it ran before undodb install had reached every table'::text
  WHERE id = ANY (ARRAY(
    SELECT id FROM undodb.actions WHERE created_at < moment AND tier = 'reversible' AND NOT via_gate AND NOT is_undo
    FOR UPDATE SKIP LOCKED))
$$;

CREATE OR REPLACE FUNCTION undodb._finish_install(is_first boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._begin_installers_work('install undodb');
  -- A layout's id is the time at which it was stored, which is when its table got its triggers.
  PERFORM undodb._distrust_actions_before((SELECT to_timestamp(max(id) / 1e9) FROM undodb.layouts)) WHERE is_first;
  PERFORM undodb._drop_unused_native(), undodb._forget_planned_layouts(), undodb._note_catalog();
END $$;

CREATE OR REPLACE FUNCTION undodb._fail_on_busy_tables(busy oid[]) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._require_installer('change a table''s triggers');
  SELECT undodb._fail_as_busy(busy[1], CASE WHEN cardinality(busy) = 1 THEN 'The other tables are done.'
                                            ELSE format('All but %s tables are done.', cardinality(busy)) END);
$$;
