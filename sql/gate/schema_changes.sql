-- What the gate calls around DDL. Where event triggers record it, these only check that they have.

-- This changes whenever the backend writes to the catalog. NULL if nothing is counted.
CREATE OR REPLACE FUNCTION undodb._catalog_writes() RETURNS text
LANGUAGE sql AS $$
  SELECT sum(n)::text FROM pg_class, unnest(undodb._write_counts(oid)) n
  WHERE oid < 16384 AND relkind = 'r' AND current_setting('track_counts')::boolean
$$;

-- "texts" are the DDL statements that are about to run: one, or those in the body of a DO block.
CREATE OR REPLACE FUNCTION undodb._open_schema_change(texts text[], path name[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  action undodb.actions := undodb._latest_action();
  statements jsonb := (SELECT coalesce(jsonb_agg(tokens), '[]') FROM unnest(texts) script, undodb._statements(script) tokens);
  change undodb.open_schema_changes;
BEGIN
  IF (action.via_gate OR action.is_provisional) IS NOT TRUE OR current_setting('transaction_read_only')::boolean THEN
    RETURN;
  END IF;
  -- CLUSTER fires no event trigger, and those of a CONCURRENTLY form fire after the action has been committed.
  IF NOT undodb._saves_drops() OR statements -> 0 ->> 0 = 'cluster' OR (statements -> 0 ? 'concurrently' AND statements -> 0 ? 'index') THEN
    change := undodb._open_change(statements, path);
    change.action := action.id;
    PERFORM undodb._store_open_change(change);
  END IF;
  PERFORM set_config('undodb.saw_ddl', '', true), set_config('undodb.catalog_writes', undodb._catalog_writes(), true);
END $$;

CREATE OR REPLACE FUNCTION undodb._take_open_change(action_id bigint) RETURNS undodb.open_schema_changes
LANGUAGE sql AS $$
  DELETE FROM undodb.open_schema_changes WHERE action = action_id RETURNING *
$$;

-- Why the statements may have changed more than their differences show, or NULL. They have written to the catalog.
CREATE OR REPLACE FUNCTION undodb._why_undescribed(open undodb.open_schema_changes, differences jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT min(CASE
    WHEN NOT undodb._is_described(tokens) THEN 'undodb cannot take back its ' || upper(undodb._command(tokens))
    WHEN tokens[1] = 'drop' AND EXISTS (
           SELECT FROM unnest(tokens) token, undodb._as_name(token) name
           WHERE name = 'information_schema' OR EXISTS (SELECT FROM pg_class WHERE relname = name AND relnamespace = 'pg_catalog'::regnamespace))
      THEN 'it drops a part of Postgres''s own catalog'
    WHEN differences -> 0 ? 'is_renamed' AND jsonb_array_length(open.statements) > 1
      THEN 'it renames an object in the same block as other DDL, which undodb can follow only with event triggers'
    WHEN differences = '[]' AND open.objects = '{}' AND NOT undodb._names_a_temporary_object(tokens)
      THEN undodb._unknown_change() END)
  FROM jsonb_array_elements(open.statements) statement, undodb._text_array(statement) tokens
$$;

CREATE OR REPLACE FUNCTION undodb._unknown_change() RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT 'it changes an object that undodb does not know how to take back'
$$;

CREATE OR REPLACE FUNCTION undodb._close_schema_change() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  wrote boolean := (current_setting('undodb.catalog_writes', true) = undodb._catalog_writes()) IS NOT TRUE;
  action undodb.actions := undodb._latest_action();
  open undodb.open_schema_changes;
  created undodb.object[];
  change undodb.schema_changes;
BEGIN
  IF (action.via_gate OR action.is_provisional) IS NOT TRUE OR current_setting('transaction_read_only')::boolean THEN
    RETURN;
  END IF;
  open := undodb._take_open_change(action.id);
  IF open.id IS NULL THEN
    IF wrote AND current_setting('undodb.saw_ddl', true) IS DISTINCT FROM 'on' THEN
      PERFORM undodb._mark_irreversible(undodb._unknown_change());
    END IF;
    RETURN;
  END IF;
  created := undodb._scope(open.objects || undodb._created_by_name(open), false);
  -- No event trigger has followed the tables that are new, or have joined or left a tree.
  PERFORM undodb._cover_if_wanted(rel, false) FROM unnest(undodb._tables_among(created)) rel
  WHERE ('pg_class'::regclass, rel)::undodb.object <> ALL (open.objects) OR open.statements @? '$[*][*] ? (@ == "partition" || @ == "inherit")';
  change := undodb._compare_harmlessly(open, CASE WHEN open.aspect IS NULL THEN created END);
  IF wrote THEN
    change.obstacles := array_remove(change.obstacles || undodb._why_undescribed(open, change.differences), NULL);
  END IF;
  PERFORM undodb._note_recorded(undodb._record_change(open, change));
END $$;

CREATE OR REPLACE FUNCTION undodb._unfinished() RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT 'its statement is still running or was cut off, so look at the table''s indexes for what it changed'
$$;

-- The open schema change of a CONCURRENTLY form is about to be committed. Until it is closed, nothing can be undone.
CREATE OR REPLACE FUNCTION undodb._suspend_concurrent_change() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  UPDATE undodb.actions a
  SET tier = 'irreversible', undo_until = NULL, reasons = ARRAY[undodb._unfinished()]
  FROM undodb._latest_action() latest
  WHERE a.handle = latest.handle AND a.tier = 'reversible' AND EXISTS (SELECT FROM undodb.open_schema_changes WHERE action = a.id)
$$;

-- For CREATE or DROP INDEX CONCURRENTLY, which was opened in an earlier transaction. NULL if nothing changed.
CREATE OR REPLACE FUNCTION undodb._close_concurrent_change(action_handle text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  action_id bigint := (SELECT id FROM undodb.actions
                       WHERE handle = action_handle AND db_user = session_user::text COLLATE "default" FOR UPDATE);
  open undodb.open_schema_changes := undodb._take_open_change(action_id);
  change undodb.schema_changes;
BEGIN
  IF open.id IS NULL THEN
    RETURN NULL;
  END IF;
  UPDATE undodb.actions
  SET tier = 'reversible', undo_until = created_at + undodb._policy('undo_window')::interval, reasons = NULL
  WHERE handle = action_handle AND reasons = ARRAY[undodb._unfinished()];
  change := undodb._compare_concurrent(open);
  IF change.differences = '[]' AND change.obstacles = '{}' THEN
    RETURN NULL;
  END IF;
  change.action := action_id;
  INSERT INTO undodb.schema_changes SELECT (change).*;
  PERFORM undodb._note_recorded(change);
  IF change.obstacles <> '{}' THEN
    UPDATE undodb.actions SET tier = 'irreversible', undo_until = NULL, reasons = change.obstacles WHERE handle = action_handle;
  END IF;
  RETURN (SELECT jsonb_build_object('tier', tier, 'undo_until', undo_until, 'reasons', coalesce(reasons, '{}'),
                                    'schema_changes', undodb._schema_changes(action_id))
          FROM undodb.actions WHERE handle = action_handle);
END $$;

CREATE OR REPLACE FUNCTION undodb._fail_rehearsal(why text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF (undodb._latest_action()).is_provisional THEN
    PERFORM undodb._mark_irreversible('its undo was tried, and failed: ' || left(why, 500));
  END IF;
END $$;

-- A change that is held for its size is rehearsed once it has been approved.
CREATE OR REPLACE FUNCTION undodb._needs_rehearsal() RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT a.is_provisional AND a.tier = 'reversible' AND (undodb._excess(a) IS NULL OR undodb._excess(undodb._without_fills(a)) IS NULL)
     AND EXISTS (SELECT FROM undodb.schema_changes WHERE action = a.id)
  FROM undodb._latest_action() a
$$;
