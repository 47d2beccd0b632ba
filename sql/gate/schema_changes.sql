-- What the wrapper calls around a schema change, and the rehearsal that earns it the name reversible.

-- This changes whenever the backend writes to the catalog. NULL if nothing is counted.
CREATE OR REPLACE FUNCTION undodb._catalog_writes() RETURNS text
LANGUAGE sql AS $$
  SELECT sum(n)::text FROM pg_class, unnest(undodb._write_counts(oid)) n
  WHERE oid < 16384 AND relkind = 'r' AND current_setting('track_counts')::boolean
$$;

CREATE OR REPLACE FUNCTION undodb._names_a_temporary_table(words text[]) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM unnest(CASE words[1] WHEN 'alter' THEN undodb._target_words(words) ELSE words END) word
                 JOIN pg_class ON relname = undodb._as_name(word) AND relnamespace = pg_my_temp_schema())
$$;

CREATE OR REPLACE FUNCTION undodb._open_step(words text[], path name[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
BEGIN
  IF (undodb._latest_action()).is_provisional IS NOT TRUE OR current_setting('transaction_read_only')::boolean THEN
    RETURN;
  END IF;
  IF words[1] = 'drop' AND EXISTS (
       SELECT FROM unnest(words) word, undodb._as_name(word) name
       WHERE name = 'information_schema'
         OR EXISTS (SELECT FROM pg_class WHERE relname = name AND relnamespace = 'pg_catalog'::regnamespace)) THEN
    PERFORM undodb._mark_irreversible('it drops a part of Postgres''s own catalog');
  END IF;
  PERFORM undodb._begin_statement(words, path, true);
  PERFORM set_config('undodb.catalog_writes', CASE WHEN undodb._names_a_temporary_table(words) THEN 'expected'
                                                   ELSE undodb._catalog_writes() END, true);
END $$;

-- Whether the statement may write a described relation's catalog rows again, just as they were.
CREATE OR REPLACE FUNCTION undodb._may_repeat_itself(step undodb.schema_changes) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT (undodb._command(words) IN ('alter table', 'create view') AND NOT words && '{rename,schema}'
          OR words[1] = 'cluster'
          OR words[1] = 'comment' AND words[3] IN ('table', 'view', 'column', 'index', 'constraint'))
     AND EXISTS (SELECT FROM undodb._each_root(step.detail -> 'roots') WHERE class = 'pg_class'::regclass)
  FROM undodb._text_array(step.detail -> 'open' -> 'words') words
$$;

-- A statement that wrote to the catalog and shows no difference has changed something that no part describes.
CREATE OR REPLACE FUNCTION undodb._close_step() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  wrote boolean :=
    (current_setting('undodb.catalog_writes', true) IN ('expected', undodb._catalog_writes())) IS NOT TRUE;
  step undodb.schema_changes := undodb._unclosed_step((undodb._latest_action()).id);
  differences jsonb;
BEGIN
  IF step.id IS NULL THEN
    RETURN;
  END IF;
  differences := undodb._end_step(step);
  IF differences = '[]' AND wrote
     AND NOT (undodb._may_repeat_itself(step)
              AND undodb._differences(step.detail -> 'parts', undodb._parts(step.detail -> 'roots'), false) = '[]') THEN
    PERFORM undodb._mark_irreversible('it changes an object that undodb does not know how to take back');
  END IF;
END $$;

-- The open step of a CONCURRENTLY form is about to be committed. Until it is closed, nothing can be undone.
CREATE OR REPLACE FUNCTION undodb._suspend_concurrent_step() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  UPDATE undodb.actions a
  SET tier = 'irreversible', undo_until = NULL, reasons = ARRAY[undodb._unfinished()]
  FROM undodb._latest_action() latest
  WHERE a.handle = latest.handle AND a.tier = 'reversible' AND (undodb._unclosed_step(a.id)).id IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION undodb._unfinished() RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT 'its statement is still running or was cut off, so look at the table''s indexes for what it changed'
$$;

-- For CREATE or DROP INDEX CONCURRENTLY, whose step was opened in an earlier transaction. NULL if nothing changed.
CREATE OR REPLACE FUNCTION undodb._close_concurrent_step(action_handle text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  action_id bigint := (SELECT id FROM undodb.actions
                       WHERE handle = action_handle AND db_user = session_user::text COLLATE "default" FOR UPDATE);
  step undodb.schema_changes := undodb._unclosed_step(action_id);
  differences jsonb;
  obstacles text[];
BEGIN
  IF step.id IS NULL THEN
    RETURN NULL;
  END IF;
  UPDATE undodb.actions
  SET tier = 'reversible', undo_until = created_at + undodb._policy('undo_window')::interval, reasons = NULL
  WHERE handle = action_handle AND reasons = ARRAY[undodb._unfinished()];
  -- Its locks are gone by now, so whatever else has changed in the table meanwhile is told apart by kind.
  SELECT jsonb_agg(d) INTO differences
  FROM jsonb_array_elements(undodb._differences(step.detail -> 'parts',
                                                undodb._parts(undodb._roots_after(step.detail)), false)) d
  WHERE CASE step.detail -> 'open' -> 'words' ->> 0
    WHEN 'create' THEN NOT d ? 'before' AND d -> 'after' ->> 'kind' = 'index'
    ELSE NOT d ? 'after' AND d -> 'before' ->> 'name' ~* '^(index|[a-z ]+ (of|on) INDEX|clustering of) ' END;
  IF differences IS NULL THEN
    DELETE FROM undodb.schema_changes WHERE action = action_id AND id = step.id;
    RETURN NULL;
  END IF;
  UPDATE undodb.schema_changes SET detail = jsonb_build_object('differences', differences)
  WHERE action = action_id AND id = step.id;
  obstacles := ARRAY(SELECT undodb._caveats(differences)
                     UNION ALL
                     SELECT 'another index of the table changed at the same time'
                     FROM undodb._each_difference(differences) WHERE kind = 'index' HAVING count(*) > 1);
  IF obstacles <> '{}' THEN
    UPDATE undodb.actions SET tier = 'irreversible', undo_until = NULL, reasons = obstacles WHERE handle = action_handle;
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
  SELECT a.is_provisional AND a.tier = 'reversible' AND undodb._excess(a) IS NULL
     AND EXISTS (SELECT FROM undodb.schema_changes WHERE action = a.id AND NOT is_noted)
  FROM undodb._latest_action() a
$$;

-- The tables that an action's steps could not copy, as the keys of an object.
CREATE OR REPLACE FUNCTION undodb._unsaved_tables(action_id bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(name, true), '{}')
          FROM undodb.schema_changes, jsonb_array_elements_text(detail -> 'unsaved') name
          WHERE action = action_id AND NOT is_noted);
END $$;
