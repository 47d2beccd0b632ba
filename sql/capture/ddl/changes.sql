-- A step is one schema change: a row of undodb.schema_changes, whose detail holds the differences.
-- It is opened before its statement and closed after. The rows saved for it are in undodb.saved_rows.
--
-- Another client's steps are only "noted", and play no part in the history,
-- until its transaction drops something that is tracked.

-- "depth" is as for undodb._scope. "search" says how to find the objects afterwards: {words, path}, or an undo's
-- {names, altered}.
CREATE OR REPLACE FUNCTION undodb._begin_step(objects jsonb, depth int, saved_tables oid[], search jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  action_now undodb.actions := undodb._open_action();
  step_id bigint;
  saved jsonb;
  roots jsonb;
  parts jsonb;
BEGIN
  INSERT INTO undodb.schema_changes (action, is_noted) VALUES (action_now.id, NOT (action_now.via_gate OR action_now.is_undo))
  RETURNING id INTO step_id;
  -- Saving locks the tables, so it comes before they are described.
  saved := undodb._save_tables(saved_tables);
  roots := undodb._scope(objects, depth);
  parts := undodb._parts(roots);
  UPDATE undodb.schema_changes c SET detail = jsonb_build_object(
    'open', search, 'roots', roots, 'parts', parts, 'saved', saved,
    'files', (SELECT coalesce(jsonb_object_agg(p ->> 'root_oid', p -> 'file'), '{}') FROM jsonb_array_elements(parts) p
              WHERE p @> '{"holds_rows": true}'),
    'sequences_at', (SELECT jsonb_object_agg(p ->> 'name', undodb._sequence_state((p ->> 'root_oid')::oid))
                     FROM jsonb_array_elements(parts) p WHERE p ->> 'kind' = 'sequence'))
  WHERE c.action = action_now.id AND c.id = step_id;
END $$;

-- What a DROP or an ALTER is aimed at.
CREATE OR REPLACE FUNCTION undodb._targets(words text[], path name[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF words[1] IN ('drop', 'alter') AND undodb._target_class(words) IS NOT NULL THEN
    RETURN undodb._objects_in(undodb._target_words(words), path, undodb._target_class(words));
  END IF;
  RETURN '[]';
END $$;

CREATE OR REPLACE FUNCTION undodb._drops_a_column(words text[], targets jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM undodb._each_root(targets) JOIN pg_attribute ON attrelid = id
                 WHERE attname = ANY (undodb._dropped_names(words)));
END $$;

-- Opens a step for a statement, from its words. Only what it may drop is copied, and what it may retype if asked.
CREATE OR REPLACE FUNCTION undodb._begin_statement(words text[], path name[], saves_retyped boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  objects jsonb := undodb._objects_in(words, path);
  is_drop boolean := words[1] = 'drop';
  targets jsonb := undodb._targets(words, path);
  drops_a_column boolean := undodb._drops_a_column(words, targets);
  retypes boolean := undodb._retyped_names(words) <> '{}';
  saved_tables oid[];
BEGIN
  -- The tables to copy.
  IF is_drop THEN
    saved_tables := ARRAY(SELECT id FROM undodb._doomed(targets, 'cascade' = ANY (words))
                          WHERE class = 'pg_class'::regclass);
  ELSIF drops_a_column OR (retypes AND saves_retyped) THEN
    saved_tables := ARRAY(SELECT id FROM undodb._each_root(undodb._scope(targets, 1))
                          WHERE class = 'pg_class'::regclass);
  END IF;
  -- The objects to describe beyond those named: dependents if any may go, else the children that it recurses to.
  IF is_drop OR (words[1] = 'alter' AND (drops_a_column OR retypes OR 'cascade' = ANY (words))) THEN
    objects := objects || undodb._scope(targets, 2)
      || undodb._scope(undodb._scope(targets, 1), CASE WHEN is_drop THEN 0 ELSE 2 END);
  ELSIF words[1] = 'alter' OR undodb._command(words) IN ('create index', 'create trigger') THEN
    objects := objects || undodb._scope(CASE WHEN words[1] = 'alter' THEN targets ELSE objects END, 1);
  ELSIF words[1] IN ('grant', 'revoke') AND array_to_string(words, ' ') ~ $re$ on all \w+ in schema $re$ THEN
    objects := objects || undodb._schema_members(objects);
  END IF;
  PERFORM undodb._begin_step(objects, 0, saved_tables, jsonb_build_object('words', words, 'path', path));
END $$;

-- Keeps the saved rows of one table, and counts them. Returns why they cannot be brought back, or NULL.
CREATE OR REPLACE FUNCTION undodb._keep_saved(step undodb.schema_changes, rel oid, lost text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  saved jsonb := step.detail -> 'saved' -> rel::text;
  table_part jsonb := (SELECT p FROM jsonb_array_elements(step.detail -> 'parts') p
                       WHERE p ->> 'key' = 'table ' || rel);
  table_name text := substr(table_part ->> 'name', length('table ') + 1);
  obstacle text := CASE WHEN saved IS NULL THEN 'it was not copied beforehand' ELSE saved ->> 'obstacle' END;
  kept bigint;
BEGIN
  WITH marked AS (
    UPDATE undodb.saved_rows c SET loss = lost::undodb.loss, schema_change = step.id, key_columns = undodb._text_array(saved -> 'key')
    WHERE c.action = step.action AND c.id > step.id AND c.loss IS NULL AND c.layout = (saved ->> 'layout')::bigint
    RETURNING rows)
  SELECT sum(rows) INTO kept FROM marked;
  -- An empty row shows that a tracked table was hit, and under which layout.
  IF kept IS NULL AND saved ->> 'layout' IS NOT NULL THEN
    INSERT INTO undodb.saved_rows (action, layout, loss, rows, schema_change)
    VALUES (step.action, (saved ->> 'layout')::bigint, lost::undodb.loss, 0, step.id);
  END IF;
  IF (undodb._latest_action()).counts_rows THEN
    PERFORM undodb._tally_table(table_name, CASE lost WHEN 'drop' THEN 'delete' ELSE 'update' END,
                                coalesce(kept, (saved ->> 'rows')::bigint, 0));
  END IF;
  RETURN CASE WHEN obstacle IS NOT NULL AND NOT (saved @> '{"is_allowed": true}' AND saved ->> 'layout' IS NULL) IS TRUE
              THEN format('the rows of %s could not be saved: %s', table_name, obstacle) END;
END $$;

-- The roots that the statement may have left behind: those that were there, and whatever now goes by its words.
CREATE OR REPLACE FUNCTION undodb._roots_after(detail jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  search jsonb := detail -> 'open';
  named jsonb := CASE WHEN search ? 'names' THEN undodb._roots_named(search -> 'names')
                      ELSE undodb._objects_in(undodb._text_array(search -> 'words'),
                                              undodb._text_array(search -> 'path')::name[]) END;
BEGIN
  RETURN (detail -> 'roots') || undodb._scope((detail -> 'roots') || named, 0);
END $$;

-- The tables that are on row triggers for these new inheritance children. The undo switches them back once the last child is gone.
-- An child that an undo restored may have found its parent so already, as a drop leaves it.
CREATE OR REPLACE FUNCTION undodb._switched_parents(differences jsonb, in_undo boolean) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    SELECT inhparent::regclass::text FROM undodb._each_difference(differences)
    JOIN pg_inherits ON inhrelid = (after ->> 'root_oid')::oid JOIN pg_trigger t ON tgrelid = inhparent
    WHERE before IS NULL AND after @> '{"is_child": true}'
      AND CASE WHEN tgfoid = 'undodb._record_row'::regproc THEN NOT in_undo OR undodb._is_own_row(t.xmin) END);
END $$;

-- USING can give a column new values and leave its definition as it was. Such a column counts as changed too.
CREATE OR REPLACE FUNCTION undodb._refilled_columns(detail jsonb, parts_now jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  words text[] := undodb._text_array(detail -> 'open' -> 'words');
  names name[] := CASE WHEN 'using' = ANY (words) THEN undodb._retyped_names(words)
                       ELSE undodb._text_array(detail -> 'open' -> 'altered')::name[] END;
BEGIN
  IF coalesce(names, '{}') = '{}' THEN
    RETURN '[]';
  END IF;
  RETURN (
    SELECT coalesce(jsonb_agg(jsonb_strip_nulls(jsonb_build_object('before', before, 'after', after))), '[]')
    FROM jsonb_array_elements(detail -> 'parts') before
    JOIN jsonb_array_elements(parts_now) after ON after ->> 'key' = before ->> 'key'
    JOIN pg_class c ON c.oid = (after ->> 'root_oid')::oid AND c.relkind IN ('r', 'p')
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = (after ->> 'own_name')::name AND a.attname = ANY (names)
    WHERE CASE WHEN after ->> 'kind' = 'column' AND NOT undodb._is_changed(before, after) THEN undodb._is_own_row(a.xmin) END
      AND (c.relkind = 'p' OR (detail -> 'files' -> c.oid::text)::bigint <> pg_relation_filenode(c.oid)::bigint));
END $$;

-- Returns the differences. A step that has none, and no obstacle, is taken away.
CREATE OR REPLACE FUNCTION undodb._end_step(step undodb.schema_changes) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  in_undo boolean := step.detail -> 'open' ? 'names';
  roots jsonb := undodb._roots_after(step.detail);
  parts jsonb;
  differences jsonb;
  caveats text[];
  obstacles text[];
BEGIN
  IF NOT step.is_noted AND NOT in_undo THEN  -- there may be no event trigger to track a new table
    PERFORM undodb._cover_if_wanted(id, false) FROM undodb._each_root(roots) JOIN pg_class c ON c.oid = id
    WHERE class = 'pg_class'::regclass AND relkind IN ('r', 'p')
      AND NOT step.detail -> 'roots' @> jsonb_build_array(undodb._root(class, id));
  END IF;
  parts := undodb._parts(roots);
  differences := undodb._differences(step.detail -> 'parts', parts, true) || undodb._refilled_columns(step.detail, parts);
  differences := undodb._mark_kept_values(differences, step.detail -> 'files',
                                          in_undo OR step.detail -> 'open' -> 'words' ? 'using');
  caveats := ARRAY(SELECT undodb._caveats(differences) WHERE NOT in_undo);
  obstacles := array_remove(
    ARRAY(SELECT undodb._unmakeable(differences)) || caveats || (step.detail ->> 'obstacle')
    || ARRAY(SELECT undodb._keep_saved(step, rel, op) FROM undodb._losses(differences, step.detail -> 'files')), NULL);
  DELETE FROM undodb.saved_rows WHERE action = step.action AND id > step.id AND loss IS NULL;
  IF differences = '[]' AND obstacles = '{}' THEN
    DELETE FROM undodb.schema_changes WHERE action = step.action AND id = step.id;
    RETURN differences;
  END IF;

  UPDATE undodb.schema_changes SET detail = jsonb_build_object(
    'differences', differences, 'obstacles', obstacles, 'caveats', caveats,
    'sequences_at', step.detail -> 'sequences_at', 'switched_parents', undodb._switched_parents(differences, in_undo),
    'unsaved', ARRAY(SELECT value ->> 'name' FROM jsonb_each(step.detail -> 'saved') WHERE value ? 'obstacle'),
    'altered', ARRAY(SELECT DISTINCT unnest(columns) FROM undodb._losses(differences, step.detail -> 'files')
                     WHERE op = 'alter'),
    'contents', undodb._contents(differences, step.detail -> 'files', in_undo))
  WHERE action = step.action AND id = step.id;
  IF NOT step.is_noted THEN
    PERFORM undodb._mark_irreversible(obstacle) FROM unnest(obstacles) obstacle;
  END IF;
  RETURN differences;
END $$;

-- The newest step of an action that has not been closed.
CREATE OR REPLACE FUNCTION undodb._unclosed_step(action_id bigint) RETURNS undodb.schema_changes
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT c FROM undodb.schema_changes c WHERE action = action_id AND detail ? 'open'
          ORDER BY id DESC LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION undodb._schema_changes(action_id bigint) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT to_jsonb(ARRAY(SELECT undodb._summary(detail -> 'differences')
                        FROM (SELECT detail FROM undodb.schema_changes WHERE action = action_id AND NOT is_noted
                              ORDER BY id) steps))
$$;

-- Why the action's schema changes cannot be taken back.
CREATE OR REPLACE FUNCTION undodb._schema_obstacles(action_id bigint) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT jsonb_array_elements_text(detail -> 'obstacles') FROM undodb.schema_changes WHERE action = action_id AND NOT is_noted
$$;

-- The tables whose definitions the action changed.
CREATE OR REPLACE FUNCTION undodb._reshaped_tables(action_id bigint) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT undodb._root_name(part) FROM undodb.schema_changes, undodb._each_difference(detail -> 'differences')
  WHERE action = action_id AND NOT is_noted AND (part ->> 'class')::oid = 'pg_class'::regclass
    AND (kind = 'table' OR EXISTS (SELECT FROM pg_class WHERE oid = (part ->> 'root_oid')::oid AND relkind IN ('r', 'p', 'f')))
$$;
