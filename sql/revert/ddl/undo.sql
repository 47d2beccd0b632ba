-- Undoes one schema change: checks that its work is still there untouched, runs its inverse as a schema change of the
-- undo, and checks that this did nothing else.

-- Gives restored tables their old ids and search paths, so that their history is theirs again.
CREATE OR REPLACE FUNCTION undodb._track_restored(change undodb.schema_changes) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  restored oid[];
BEGIN
  WITH tables AS (
    SELECT undodb._object_name(before) AS name, (before ->> 'table_id')::uuid AS id
    FROM undodb._each_difference(change.differences)
    WHERE kind = 'table' AND after IS NULL AND before ? 'table_id'
  ), kept AS (
    INSERT INTO undodb.exclusions SELECT id, name, undodb._origin(name::regclass) FROM tables ON CONFLICT DO NOTHING
  )
  SELECT array_agg(name::regclass) INTO restored FROM tables;
  PERFORM undodb._renumber_layouts(saved, rel)
  FROM unnest(restored) rel, undodb._saved_layout(change, rel::regclass::text) saved;
  PERFORM undodb._refit(relid, mode, true)
  FROM (SELECT DISTINCT m.* FROM unnest(restored) rel, undodb._misfits(rel, true, true) m) misfits;
  PERFORM undodb._attach(rel, undodb._recording_mode(rel), undodb._table_id(rel), before ->> 'path')
  FROM undodb._each_difference(change.differences),
       to_regclass(CASE WHEN kind = 'table' AND after IS NULL THEN undodb._object_name(before) END) rel
  WHERE rel = ANY (restored) AND undodb._recording_mode(rel) IS NOT NULL
    AND undodb._search_path(rel) <> before ->> 'path';
END $$;

-- The tables that have joined or left a tree by the change, and their parents. Their triggers may have to change.
CREATE OR REPLACE FUNCTION undodb._retied_tables(change undodb.schema_changes) RETURNS oid[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT DISTINCT rel FROM (
    SELECT unnest(change.switched_parents)
    UNION ALL
    SELECT unnest(ARRAY[item ->> 'parent', undodb._object_name(item)] || undodb._text_array(before -> 'parents') || undodb._text_array(after -> 'parents'))
    FROM undodb._each_difference(change.differences) WHERE kind = 'partition' AND fate IS NULL OR before -> 'parents' <> after -> 'parents'
  ) named (name), CAST(to_regclass(name) AS oid) rel WHERE rel IS NOT NULL)
$$;

-- Locks and describes what the undo will change: the change's objects, and whatever a dropped column or a rebuilt
-- object would take with it.
CREATE OR REPLACE FUNCTION undodb._open_undo(change undodb.schema_changes) RETURNS undodb.open_schema_changes
LANGUAGE plpgsql AS $$
DECLARE
  own undodb.open_schema_changes;
  named undodb.object[] := undodb._namesakes(ARRAY(SELECT unnest(ARRAY[before, after]) FROM undodb._each_difference(change.differences)));
  rebuilt undodb.object[] := undodb._with_dependants(undodb._namesakes(ARRAY(
    SELECT after FROM undodb._each_difference(change.differences) WHERE undodb._is_reshaped(before, after))));
  tables oid[] := undodb._tables_among(named || rebuilt) || undodb._retied_tables(change);
BEGIN
  PERFORM undodb._lock_tables(tables, 'ACCESS EXCLUSIVE');
  -- A table with a check still pending cannot be altered.
  PERFORM undodb._own_ddl(command) FROM unnest(undodb._check_constraints_at_once(tables)) command;
  own := undodb._blank_change(NULL);
  own.objects := undodb._scope(named, true) || rebuilt || undodb._with_dependants(undodb._namesakes(ARRAY(
    SELECT after FROM undodb._each_difference(change.differences)
    WHERE kind IN ('table', 'column') AND NOT is_renamed OR kind = 'index' AND change.differences @? '$[*].before.is_parents')));
  own.items := undodb._items(own.objects);
  RETURN own;
END $$;

-- What the undo drops is saved in turn, for a redo. Its conversions mirror those of the change.
CREATE OR REPLACE FUNCTION undodb._save_for_redo(own undodb.open_schema_changes, differences jsonb) RETURNS undodb.open_schema_changes
LANGUAGE plpgsql AS $$
BEGIN
  own.saved := undodb._save_tables(ARRAY(
    SELECT DISTINCT to_regclass(undodb._object_name(after))::oid FROM undodb._each_difference(differences)
    WHERE (kind = 'table' OR kind = 'column' AND NOT item @> '{"is_derived": true}') AND (before IS NULL OR before ->> 'conversion' <> 'kept')));
  own.retypes := (
    SELECT coalesce(jsonb_agg(retype), '[]') FROM (
      SELECT jsonb_build_object(
        'column', before -> 'own_name', 'is_known', true, 'tables', jsonb_agg(to_regclass(undodb._object_name(before))::oid::bigint),
        'conversion', CASE before ->> 'conversion' WHEN 'computed' THEN 'uncomputed' WHEN 'uncomputed' THEN 'computed' ELSE before ->> 'conversion' END)
      FROM undodb._each_difference(differences) WHERE before ? 'conversion' GROUP BY before -> 'own_name', before ->> 'conversion') retypes (retype));
  RETURN own;
END $$;

-- Runs the inverse, and stores what that did as the undo's own schema change.
CREATE OR REPLACE FUNCTION undodb._run_inverse(plan undodb.plan, change undodb.schema_changes, own undodb.open_schema_changes)
RETURNS undodb.schema_changes LANGUAGE plpgsql AS $$
DECLARE
  commands jsonb[] := ARRAY(SELECT undodb._inverse_commands(change.differences));
  has_rebuilt boolean := to_jsonb(commands) @> '[{"task": "rebuild"}]';
  -- A namesake that was not described beforehand, such as another overload of a dependant function, is not the undo's.
  known jsonb[] := ARRAY(SELECT jsonb_path_query(change.differences, '$[*].before')
                         UNION ALL
                         SELECT item FROM jsonb_array_elements(own.items) item WHERE has_rebuilt AND item ? 'is_main');
  strangers undodb.object[] := ARRAY(SELECT o FROM unnest(undodb._namesakes(known)) o WHERE o <> ALL (own.objects));
  later jsonb;
  undone undodb.schema_changes;
BEGIN
  PERFORM undodb._raise_schema_conflicts(undodb._run_commands(plan, change, commands));
  PERFORM undodb._track_restored(change);
  PERFORM undodb._cover_if_wanted(rel, false), undodb._refresh(rel) FROM unnest(undodb._retied_tables(change)) rel;
  later := undodb._items(own.objects || undodb._made_by_undo(known, strangers));
  commands := ARRAY(SELECT undodb._mending_commands(change.differences, own.items, later, has_rebuilt));
  IF commands <> '{}' THEN
    PERFORM undodb._run_commands(plan, change, commands);  -- what is still amiss is found below
    later := undodb._items(own.objects || undodb._made_by_undo(known, strangers));
  END IF;
  undone := undodb._compare(own, later, true, CASE WHEN has_rebuilt THEN 'name' ELSE 'key' END);
  PERFORM undodb._require_reversed(change.differences, undone.differences, later);
  IF NOT undodb._merges(plan) AND NOT undodb._skips(plan) THEN
    PERFORM undodb._require_views_as_filled(change.differences);
  END IF;
  undone := undodb._record_change(own, undone);
  PERFORM undodb._note_recorded(undone);
  RETURN undone;
END $$;

CREATE OR REPLACE FUNCTION undodb._made_by_undo(known jsonb[], strangers undodb.object[]) RETURNS undodb.object[]
LANGUAGE sql STABLE AS $$
  SELECT undodb._scope(ARRAY(SELECT o FROM unnest(undodb._namesakes(known)) o WHERE o <> ALL (strangers)), false)
$$;

-- "to_restore" has the names of what older changes of the same undo dropped. "waiting" are commands that pour later
-- values into those, once they are back. Returns those that are still waiting.
CREATE OR REPLACE FUNCTION undodb._undo_schema_change(plan undodb.plan, change undodb.schema_changes, to_restore jsonb, waiting jsonb)
RETURNS jsonb LANGUAGE plpgsql SET check_function_bodies = off SET row_security = on SET default_tablespace = ''
SET default_table_access_method = heap SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  outer_state text := coalesce(current_setting('undodb.own_ddl', true), '');
  own undodb.open_schema_changes;
  pourings jsonb[];
  changed jsonb[];
  undone undodb.schema_changes;
  restored jsonb;
BEGIN
  PERFORM set_config('undodb.own_ddl', 'on', true), undodb._progress('Restoring the schema');
  own := undodb._open_undo(change);
  IF undodb._merges(plan) THEN
    SELECT * INTO change.differences, pourings FROM undodb._beside_namesakes(change, own.items);
  END IF;
  change.differences := undodb._require_untouched(change.differences, own.items);
  changed := ARRAY(SELECT undodb._changed_contents(change.contents, change.differences));
  PERFORM undodb._raise_schema_conflicts(jsonb_agg(jsonb_build_object('table_name', c -> 'table_name', 'reason', c -> 'reason', 'items', c -> 'items', 'is_in_rows', true)))
  FROM unnest(changed) c WHERE NOT (undodb._merges(plan) AND undodb._can_keep(c, to_restore));
  -- A merge converts later values only where there are some.
  plan.on_conflict := CASE WHEN changed = '{}' AND change.differences @? '$[*].before.conversion' THEN 'fail' ELSE plan.on_conflict END;

  undone := undodb._run_inverse(plan, change, undodb._save_for_redo(own, change.differences));
  restored := undodb._names_on_side(change.differences, 'before');
  PERFORM undodb._raise_schema_conflicts(undodb._run_commands(plan, change, coalesce(pourings, '{}') || ARRAY(
    SELECT command FROM jsonb_array_elements(waiting) command WHERE restored ? (command ->> 'name'))));
  PERFORM undodb._raise_schema_conflicts(jsonb_build_array(jsonb_build_object('table_name', changed[1] -> 'table', 'reason', undone.obstacles[1])))
  WHERE changed <> '{}' AND undone.obstacles <> '{}';
  PERFORM set_config('undodb.own_ddl', outer_state, true);
  RETURN (SELECT coalesce(jsonb_agg(command), '[]') FROM jsonb_array_elements(waiting) command WHERE NOT restored ? (command ->> 'name'))
         || undodb._later_values(changed, undone);
END $$;
