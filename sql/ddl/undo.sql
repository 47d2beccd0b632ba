-- Undoes one step: checks that its work is still there untouched, runs its inverse as a step of the undo, and
-- checks that this did nothing else.

-- "names" is [[schema, name]], with no schema for a schema or an extension.
CREATE OR REPLACE FUNCTION undodb._roots_named(names jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT coalesce(jsonb_agg(undodb._root(class, id)), '[]')
  FROM jsonb_array_elements(names) named, undodb._objects_named(ARRAY[named ->> 1]::name[], ARRAY[named ->> 0]::name[])
  WHERE (named ->> 0 IS NULL) = (class IN ('pg_namespace'::regclass, 'pg_extension'::regclass))
$$;

CREATE OR REPLACE FUNCTION undodb._root_names(parts jsonb[]) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
  SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_array(p -> 'schema', p -> 'root')), '[]') FROM unnest(parts) p WHERE p ? 'root'
$$;

CREATE OR REPLACE FUNCTION undodb._schema_conflict(object text, reason text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD001', format('Conflict in %s: %s. Nothing was changed. Undo or remove the later change first.', object, reason),
                      jsonb_build_array(jsonb_build_object('table_name', object, 'reason', reason))::text)
$$;

-- A reset drops a schema and makes it again, often in two transactions. The new one may stand in for the old while
-- it holds nothing but the bare undo.
CREATE OR REPLACE FUNCTION undodb._may_stand_in(present jsonb, wanted jsonb) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT CASE present ->> 'kind'
    WHEN 'schema' THEN NOT EXISTS (
      SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = (present ->> 'root_oid')::oid
        AND objid NOT IN (SELECT function_id FROM undodb._bare_undos() WHERE is_ours))
    WHEN 'function' THEN (present ->> 'root_oid')::oid IN (SELECT function_id FROM undodb._bare_undos() WHERE is_ours)
    ELSE false END
$$;

-- Raises if later work is in the way. Returns the differences to take back, given what stands in for dropped objects.
CREATE OR REPLACE FUNCTION undodb._require_step_untouched(differences jsonb, present jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  obstacle record;
  by_name jsonb := (SELECT coalesce(jsonb_object_agg(p ->> 'name', p), '{}') FROM jsonb_array_elements(present) p);
  made jsonb := (SELECT coalesce(jsonb_object_agg(after ->> 'name', true), '{}') FROM undodb._each_difference(differences) WHERE after IS NOT NULL);
BEGIN
  SELECT undodb._root_name(part) AS object, reason INTO obstacle FROM undodb._each_difference(differences), LATERAL (
    SELECT CASE
      WHEN fate = 'created' AND after ? 'is_incidental' THEN NULL
      WHEN after IS NOT NULL AND NOT by_name ? (after ->> 'name') THEN format('%s has been dropped or renamed since', after ->> 'name')
      WHEN NOT is_renamed AND undodb._gist(after) <> undodb._gist(by_name -> (after ->> 'name')) AND after IS NOT NULL
        THEN format('%s has been changed since', after ->> 'name')
      WHEN by_name ? (before ->> 'name') AND NOT made ? (before ->> 'name')
           AND NOT coalesce(undodb._may_stand_in(by_name -> (main ->> 'name'), main) AND fate = 'dropped', false)
        THEN format('the name of %s has been taken', before ->> 'name')
    END) judged (reason)
  WHERE reason IS NOT NULL ORDER BY (part ? 'is_main') DESC, n LIMIT 1;
  IF FOUND THEN
    PERFORM undodb._schema_conflict(obstacle.object, obstacle.reason);
  END IF;
  RETURN (SELECT coalesce(jsonb_agg(CASE WHEN stand_in IS NULL THEN d ELSE d || jsonb_build_object('after', stand_in) END ORDER BY n), '[]')
          FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n),
               LATERAL (SELECT CASE WHEN NOT d ? 'after' AND NOT made ? (d -> 'before' ->> 'name') THEN by_name -> (d -> 'before' ->> 'name') END) s (stand_in)
          WHERE stand_in IS NULL OR NOT stand_in ? 'is_main');
END $$;

CREATE OR REPLACE FUNCTION undodb._require_contents(contents jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  noted record;
  rel oid;
BEGIN
  FOR noted IN SELECT * FROM jsonb_to_recordset(contents) c ("table" text, what text, columns text[], digest text, constant text) LOOP
    rel := noted."table"::regclass;
    IF undodb._keeps_one_snapshot() AND NOT undodb._wrote_root('pg_class'::regclass, rel) THEN
      PERFORM undodb._fail('UD005', 'This undo drops stored values, so it must see the newest rows. Run it at READ COMMITTED.');
    END IF;
    IF (CASE WHEN noted.digest IS NOT NULL THEN undodb._digest_rows(rel, noted.columns) <> noted.digest
            ELSE undodb._ask_table(rel, format('pg_catalog.bool_or(pg_catalog.num_nonnulls(t.%1$I) = 1 AND pg_catalog.concat(t.%1$I) COLLATE "C" IS DISTINCT FROM %2$L
                                                OR pg_catalog.num_nulls(t.%1$I, %2$L) = 1)', noted.columns[1], noted.constant))::boolean END) THEN
      PERFORM undodb._schema_conflict(noted."table", noted.what);
    END IF;
  END LOOP;
END $$;

-- Raises unless all that the step took is back, and the undo took nothing but what the step made.
CREATE OR REPLACE FUNCTION undodb._require_step_reversed(differences jsonb, undone jsonb, present jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
  obstacle record;
  by_name jsonb := (SELECT coalesce(jsonb_object_agg(p ->> 'name', p), '{}') FROM jsonb_array_elements(present) p);
  made jsonb := (SELECT coalesce(jsonb_object_agg(after ->> 'name', true), '{}') FROM undodb._each_difference(differences) WHERE after IS NOT NULL);
  taken jsonb := (SELECT coalesce(jsonb_object_agg(before ->> 'name', true), '{}') FROM undodb._each_difference(differences) WHERE before IS NOT NULL);
BEGIN
  SELECT undodb._root_name(part) AS object, reason INTO obstacle FROM (
    SELECT before, format('%s would not come back as it was', before ->> 'name') FROM undodb._each_difference(differences)
    WHERE before IS NOT NULL AND (NOT by_name ? (before ->> 'name')
                                  OR (NOT is_renamed AND kind <> 'view' AND undodb._gist(before) <> undodb._gist(by_name -> (before ->> 'name'))))
    UNION ALL
    SELECT after, format('%s would be left behind', after ->> 'name') FROM undodb._each_difference(differences)
    WHERE by_name ? (after ->> 'name') AND NOT taken ? (after ->> 'name')
    UNION ALL
    SELECT before, format('%s was added later, and would be lost', before ->> 'name') FROM undodb._each_difference(undone)
    WHERE before IS NOT NULL AND NOT made ? (before ->> 'name') AND NOT (before ? 'is_incidental' AND after IS NULL)
      AND undodb._gist(before) IS DISTINCT FROM (SELECT undodb._gist(p) FROM jsonb_extract_path(by_name, before ->> 'name') p WHERE p IS NOT NULL)
  ) found (part, reason) LIMIT 1;
  IF FOUND THEN
    PERFORM undodb._schema_conflict(obstacle.object, obstacle.reason);
  END IF;
END $$;

-- Gives restored tables their old ids, so that their history is theirs again.
CREATE OR REPLACE FUNCTION undodb._track_restored(step undodb.changes, differences jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  restored oid[];
BEGIN
  WITH tables AS (
    SELECT undodb._root_name(before) AS name, (before ->> 'table_id')::uuid AS id FROM undodb._each_difference(differences)
    WHERE kind = 'table' AND after IS NULL AND before ? 'table_id'
  ), kept AS (
    INSERT INTO undodb.exclusions SELECT id, name, undodb._origin(name::regclass) FROM tables ON CONFLICT DO NOTHING
  )
  SELECT array_agg(name::regclass) INTO restored FROM tables;
  PERFORM undodb._renumber_layouts(saved, rel) FROM unnest(restored) rel, undodb._saved_layout(step, rel::regclass::text) saved;
  PERFORM undodb._refit(relid, mode) FROM (SELECT DISTINCT m.* FROM unnest(restored) rel, undodb._misfits(rel, true, true) m) misfits;
END $$;

CREATE OR REPLACE FUNCTION undodb._undo_step(step undodb.changes, undo_id bigint) RETURNS void
LANGUAGE plpgsql SET check_function_bodies = off SET row_security = on SET default_tablespace = '' SET default_table_access_method = heap AS $$
DECLARE
  differences jsonb := step.detail -> 'differences';
  names jsonb := undodb._root_names(ARRAY(SELECT unnest(ARRAY[before, after]) FROM undodb._each_difference(differences)));
  outer_state text := coalesce(current_setting('undodb.own_ddl', true), '');
  tables oid[] := ARRAY(SELECT c.oid FROM undodb._each_root(undodb._roots_named(names)) JOIN pg_class c ON c.oid = id
                        WHERE class = 'pg_class'::regclass AND relkind IN ('r', 'p'));
  own undodb.changes;
  failure text;
BEGIN
  IF differences IS NULL THEN
    PERFORM undodb._fail('UD007', 'The statement is still running, or was cut off, so what it changed is not known. Look at the table''s indexes.');
  END IF;
  PERFORM set_config('undodb.own_ddl', 'on', true);
  PERFORM undodb._progress('Restoring the schema');
  PERFORM undodb._lock_tables(tables, 'ACCESS EXCLUSIVE');
  PERFORM undodb._fire_checks(tables);
  differences := undodb._require_step_untouched(differences, undodb._parts(undodb._scope(undodb._roots_named(names), 0)));
  PERFORM undodb._require_contents(step.detail -> 'contents');

  -- What the undo drops is saved in turn, for a redo.
  PERFORM undodb._begin_step(
    undodb._roots_named(names) || undodb._scope(undodb._roots_named(undodb._root_names(ARRAY(
      SELECT after FROM undodb._each_difference(differences) WHERE kind IN ('table', 'column') AND NOT is_renamed))), 2), 1,
    ARRAY(SELECT DISTINCT to_regclass(undodb._root_name(after))::oid FROM undodb._each_difference(differences)
          WHERE kind IN ('table', 'column') AND after IS NOT NULL AND NOT is_renamed),
    jsonb_build_object('names', names));
  own := undodb._unclosed_step(undo_id);
  failure := undodb._run_commands(step, ARRAY(SELECT undodb._inverse_commands(step.detail || jsonb_build_object('differences', differences))));
  IF failure IS NOT NULL THEN
    PERFORM undodb._schema_conflict(undodb._root_name(coalesce(differences -> 0 -> 'before', differences -> 0 -> 'after')), failure);
  END IF;
  PERFORM undodb._track_restored(step, differences);
  PERFORM undodb._require_step_reversed(differences, undodb._end_step(own, true), undodb._parts(undodb._scope(undodb._roots_named(names), 0)));
  PERFORM set_config('undodb.own_ddl', outer_state, true);
END $$;

-- Moves changes out of the sight of the row undo, and back. Only this transaction ever sees them moved.
CREATE OR REPLACE FUNCTION undodb._flip_changes(action_ids bigint[], after_id bigint DEFAULT 0, before_id bigint DEFAULT NULL) RETURNS bigint
LANGUAGE sql AS $$
  WITH flipped AS (
    UPDATE undodb.changes SET action = ~action WHERE action = ANY (action_ids) AND id > after_id AND (id < before_id OR before_id IS NULL)
      AND (op IN ('insert', 'update', 'delete', 'truncate') OR after_id = 0 AND before_id IS NULL) RETURNING 1)
  SELECT count(*) FROM flipped
$$;

-- Undoes actions that mix schema changes with writes, newest first. The row undo takes all the changes of the
-- actions that it is given, so it is shown one stretch of writes at a time.
CREATE OR REPLACE FUNCTION undodb._reverse_with_steps(ids bigint[], handles text[], undo_id bigint, on_conflict text, lock_mode text)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  hidden bigint[] := ARRAY(SELECT ~id FROM unnest(ids) id);
  steps undodb.changes[] := ARRAY(SELECT c FROM undodb.changes c WHERE action = ANY (ids) AND op = 'schema' ORDER BY id DESC);
  step undodb.changes;
  newer bigint;
  skipped jsonb := '[]';
BEGIN
  IF steps = '{}' THEN
    RETURN undodb._reverse(ids, handles, undo_id, on_conflict, lock_mode);
  END IF;
  PERFORM undodb._flip_changes(ids);
  FOR n IN 1 .. cardinality(steps) + 1 LOOP
    step := steps[n];
    IF undodb._flip_changes(hidden, coalesce(step.id, 1), newer) > 0 THEN
      PERFORM undodb._flip_changes(ARRAY[undo_id]);
      skipped := skipped || undodb._reverse(ids, handles, undo_id, on_conflict, lock_mode);
      PERFORM undodb._flip_changes(ids), undodb._flip_changes(ARRAY[~undo_id]);
    END IF;
    EXIT WHEN step.id IS NULL;
    step.action := ~step.action;
    PERFORM undodb._undo_step(step, undo_id);
    newer := step.id;
  END LOOP;
  PERFORM undodb._flip_changes(hidden);
  RETURN skipped;
END $$;

-- A table with a check still pending cannot be altered.
CREATE OR REPLACE FUNCTION undodb._fire_checks(tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._own_ddl(command) FROM unnest(undodb._check_constraints_at_once(tables)) command;
END $$;
