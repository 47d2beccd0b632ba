-- The ways to ask for an undo. Each runs with the caller's rights just long enough to fire the caller's own
-- deferred triggers, which would otherwise keep their tables from being altered.

CREATE OR REPLACE FUNCTION undodb.undo(handle text, on_conflict text DEFAULT 'fail', dry_run boolean DEFAULT false)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._fire_deferred('{t}');
  RETURN undodb._undo_handle(handle, on_conflict, dry_run);
END $$;

CREATE OR REPLACE FUNCTION undodb.undo(handle uuid, on_conflict text DEFAULT 'fail', dry_run boolean DEFAULT false)
RETURNS jsonb LANGUAGE sql AS $$
  SELECT undodb.undo(handle::pg_catalog.text, on_conflict, dry_run)
$$;

CREATE OR REPLACE FUNCTION undodb.undo_since(actor text, since timestamptz, until timestamptz DEFAULT NULL,
                                             on_conflict text DEFAULT 'fail', dry_run boolean DEFAULT false)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._fire_deferred('{t}');
  RETURN undodb._undo_period(actor, since, until, on_conflict, dry_run);
END $$;

-- Rehearses the undo and rolls it back, so the answer is the one that the undo would give.
CREATE OR REPLACE FUNCTION undodb.conflicts(handle text)
RETURNS TABLE (table_name text, key jsonb, reason text, changed_by text)
LANGUAGE plpgsql AS $$
DECLARE
  listed text;
BEGIN
  PERFORM undodb.undo(handle, 'fail', true);
EXCEPTION WHEN SQLSTATE 'UD001' THEN
  GET STACKED DIAGNOSTICS listed = PG_EXCEPTION_DETAIL;
  RETURN QUERY SELECT * FROM pg_catalog.jsonb_to_recordset(listed::jsonb) c (table_name text, key jsonb, reason text, changed_by text);
END $$;

CREATE OR REPLACE FUNCTION undodb.conflicts(handle uuid)
RETURNS TABLE (table_name text, key jsonb, reason text, changed_by text)
LANGUAGE sql AS $$
  SELECT * FROM undodb.conflicts(handle::pg_catalog.text)
$$;

CREATE OR REPLACE FUNCTION undodb._undo_handle(handle text, on_conflict text, dry_run boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  task undodb.task_runs := undodb._lock_task(lower(btrim(handle)));
  result jsonb := undodb._undo(undodb._undoable_under(handle, task), lower(btrim(handle)), on_conflict, dry_run,
                               task.handle IS NOT NULL AND on_conflict IN ('skip', 'merge_or_skip', 'merge_by_column'));
BEGIN
  IF task.handle IS NOT NULL AND dry_run IS NOT TRUE THEN
    PERFORM undodb._note_task_undone(task.handle), undodb._note_skipping(task.handle, result);
  END IF;
  RETURN result;
END $$;

CREATE OR REPLACE FUNCTION undodb._undo_period(actor_name text, since timestamptz, until timestamptz, on_conflict text,
                                               dry_run boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  caller undodb.actions := undodb._latest_action();
  handles text[];
BEGIN
  IF actor_name IS NULL OR since IS NULL THEN
    PERFORM undodb._fail('22023', 'Give both an actor and the time since which to undo.');
  END IF;
  handles := ARRAY(
    SELECT a.handle FROM undodb.reachable_actions a
    WHERE a.actor = actor_name AND a.created_at >= since AND a.created_at <= coalesce(until, 'infinity')
      AND a.id IS DISTINCT FROM (SELECT caller.id WHERE undodb._is_blank(caller))
      AND undodb._may_undo(a.actor, a.db_user, caller));
  IF handles = '{}' THEN
    PERFORM undodb._fail('UD003', format('%s has no action of yours in that time. Check the name and the time in undodb.history.',
                                         actor_name));
  END IF;
  RETURN undodb._undo(handles, NULL, on_conflict, dry_run, true);
END $$;

-- Through the wrapper an agent undoes only its own work, whatever its role may do.
CREATE OR REPLACE FUNCTION undodb._may_undo(actor_name text, role_name text, caller undodb.actions) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT caller.via_gate IS NOT TRUE OR actor_name = caller.actor
      OR (caller.actor = caller.db_user AND role_name = caller.db_user)
$$;

-- The actions that a handle names, provided that the caller may undo them. "task" is the handle's, if it names one.
CREATE OR REPLACE FUNCTION undodb._undoable_under(handle text, task undodb.task_runs) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  caller undodb.actions := undodb._latest_action();
  handles text[];
  permitted boolean;
BEGIN
  SELECT coalesce(array_agg(a.handle), '{}'), bool_and(undodb._may_undo(a.actor, a.db_user, caller)) INTO handles, permitted
  FROM undodb._actions_under(_undoable_under.handle) a;
  IF NOT coalesce(permitted, undodb._may_undo(task.actor, task.db_user, caller)) THEN
    PERFORM undodb._fail('UD003', format('%s is another actor''s, and %s may undo only its own actions. Ask an operator to run: undodb undo %1$s',
                                         handle, caller.actor));
  END IF;
  RETURN handles;
END $$;
