-- Closing a schema change: what the statement did is read from the catalog, and stored.

-- The objects that the statements have made, as far as their names tell.
CREATE OR REPLACE FUNCTION undodb._created_by_name(change undodb.open_schema_changes) RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  tokens text[];
  targets undodb.object[];
  created undodb.object[] := '{}';
BEGIN
  FOR n IN 0 .. jsonb_array_length(change.statements) - 1 LOOP
    tokens := undodb._text_array(change.statements -> n);
    CONTINUE WHEN tokens[1] NOT IN ('create', 'select', 'with') OR change.aspect IS NOT NULL;
    targets := undodb._targets(tokens, change.path);
    created := created || targets;
    IF tokens[2] = 'schema' THEN
      created := created || undodb._schema_members(ARRAY(SELECT o FROM unnest(targets) o WHERE o <> ALL (change.objects)));
    END IF;
  END LOOP;
  RETURN created;
END $$;

-- The tables that are on row triggers for these new inheritance children. The undo switches them back once the last child
-- is gone. A child that an undo restored may have found its parent so already, as a drop leaves it.
CREATE OR REPLACE FUNCTION undodb._switched_parents(differences jsonb, in_undo boolean) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(
    SELECT inhparent::regclass::text FROM jsonb_to_recordset(differences) d (before jsonb, after jsonb)
    JOIN pg_inherits ON inhrelid = (after ->> 'object_oid')::oid JOIN pg_trigger t ON tgrelid = inhparent
    WHERE before IS NULL AND after @> '{"is_child": true}'
      AND CASE WHEN tgfoid = 'undodb._record_row'::regproc THEN NOT in_undo OR undodb._is_own_row(t.xmin) END);
END $$;

-- A materialized view whose query gave its rows has no caveat. Its undo checks that it still does.
CREATE OR REPLACE FUNCTION undodb._with_fresh_views(differences jsonb, saved jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT jsonb_agg(CASE WHEN d -> 'before' ? 'is_main' AND noted ? 'digest'
                        THEN jsonb_set(d, '{before}', (d -> 'before') - 'caveat' || noted) ELSE d END)
  FROM jsonb_array_elements(differences) d, jsonb_extract_path(saved, d -> 'before' ->> 'object_oid') noted
$$;

-- Reads what the statement did, and stores nothing. "later" are the items now.
CREATE OR REPLACE FUNCTION undodb._compare(open undodb.open_schema_changes, later jsonb, in_undo boolean, paired_by text DEFAULT 'key')
RETURNS undodb.schema_changes LANGUAGE plpgsql AS $$
DECLARE
  change undodb.schema_changes := undodb._failed_change(open, NULL);
  differences jsonb := undodb._differences(open.items, later, paired_by);
  renames boolean := differences -> 0 ? 'is_renamed';
BEGIN
  IF open.snapshot <> pg_current_snapshot()::text AND differences <> '[]' THEN
    differences := undodb._own_differences(differences, open.opened_by);
  END IF;
  IF renames IS NOT TRUE AND (open.retypes <> '[]' OR differences @? '$[*] ? (@.before.kind == "column" && exists(@.after))') THEN
    differences := undodb._with_conversions(differences, open.retypes, open.items, later);
  END IF;
  IF differences @? '$[*].before' THEN
    IF open.saved @? '$.*.digest' THEN
      differences := undodb._with_fresh_views(differences, open.saved);
    END IF;
    IF open.saved @? '$.*.stale[*]' AND NOT in_undo THEN
      change.obstacles := change.obstacles || ARRAY(SELECT undodb._stale_losses(differences, open.saved));
    END IF;
    change.obstacles := change.obstacles || ARRAY(SELECT undodb._unmakeable(differences))
                        || ARRAY(SELECT undodb._caveats(differences) WHERE NOT in_undo);
  END IF;
  IF NOT in_undo AND differences @? '$[*] ? (@.*.is_fleeting == true || @.after.reaches_down == true || @.*.kind == "partition"
                                             || @.before.is_parents < @.after.is_parents)' THEN
    change.obstacles := change.obstacles || ARRAY(SELECT undodb._irremovable(differences));
  END IF;
  IF renames IS NOT TRUE AND differences @? '$[*].after ? (@.kind == "table" || @.kind == "column")' THEN
    change.contents := undodb._contents(differences, undodb._files(open.items), in_undo);
    IF change.contents @? '$[*].is_too_large' THEN
      change.obstacles := change.obstacles || ARRAY(
        SELECT format('%s is larger than max_saved_size, so an undo could not tell its later values', noted ->> 'table')
        FROM jsonb_array_elements(change.contents) noted WHERE noted ? 'is_too_large');
    END IF;
    IF differences @? '$[*].after ? (@.is_child == true)' THEN
      change.switched_parents := undodb._switched_parents(differences, in_undo);
    END IF;
  END IF;
  change.differences := differences;
  RETURN change;
END $$;

-- A schema change of which nothing is known.
CREATE OR REPLACE FUNCTION undodb._failed_change(open undodb.open_schema_changes, obstacle text) RETURNS undodb.schema_changes
LANGUAGE plpgsql AS $$
DECLARE
  change undodb.schema_changes;
BEGIN
  change.id := open.id;
  change.differences := '[]';
  change.obstacles := array_remove(open.obstacles || obstacle, NULL);
  change.contents := '[]';
  change.unsaved := '{}';
  change.switched_parents := '{}';
  RETURN change;
END $$;

-- CREATE and DROP INDEX CONCURRENTLY write in transactions of their own, so their work is told from others' by its kind.
CREATE OR REPLACE FUNCTION undodb._compare_concurrent(open undodb.open_schema_changes) RETURNS undodb.schema_changes
LANGUAGE plpgsql AS $$
DECLARE
  change undodb.schema_changes := undodb._failed_change(open, NULL);
BEGIN
  IF open.items IS NOT NULL THEN
    SELECT coalesce(jsonb_agg(d), '[]') INTO change.differences
    FROM jsonb_array_elements(undodb._differences(open.items, undodb._items(open.objects, open.aspect))) d
    WHERE CASE open.statements -> 0 ->> 0 WHEN 'create' THEN NOT d ? 'before' AND d -> 'after' ->> 'kind' = 'index'
                                          ELSE NOT d ? 'after' END;
  END IF;
  change.obstacles := change.obstacles || ARRAY(
    SELECT undodb._caveats(change.differences)
    UNION ALL
    SELECT 'another index of the table changed at the same time'
    FROM undodb._each_difference(change.differences) WHERE kind = 'index' HAVING count(*) > 1);
  RETURN change;
END $$;

-- For a client's statement, which must not fail because undodb is there. "created" are objects that it made.
CREATE OR REPLACE FUNCTION undodb._compare_harmlessly(open undodb.open_schema_changes, created undodb.object[])
RETURNS undodb.schema_changes LANGUAGE plpgsql AS $$
DECLARE
  patience text := current_setting('lock_timeout');
  setting text;
  later jsonb;
  change undodb.schema_changes;
BEGIN
  IF open.items IS NULL THEN
    RETURN undodb._failed_change(open, NULL);
  ELSIF open.aspect = 'indexes' AND open.statements -> 0 ? 'concurrently' THEN
    RETURN undodb._compare_concurrent(open);
  END IF;
  setting := set_config('lock_timeout', undodb._brief_wait(), true);
  later := undodb._items(open.objects || created, open.aspect);
  setting := set_config('lock_timeout', patience, true);
  change := undodb._compare(open, later, false);
  RAISE SQLSTATE 'UDX02';  -- see undodb._describe_unlocked
EXCEPTION WHEN OTHERS THEN
  RETURN CASE WHEN change.id IS NULL THEN undodb._failed_change(open, undodb._unrecorded_reason(SQLSTATE, SQLERRM)) ELSE change END;
END $$;

-- The views that the action has dropped or replaced, and that would find a restored column in another place.
CREATE OR REPLACE FUNCTION undodb._misplaced_views(change undodb.schema_changes) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT format('undodb cannot bring back %s as it was: it names the columns of %s by position, and %I would come back last',
                view ->> 'name', undodb._object_name(before), before ->> 'own_name')
  FROM (SELECT before FROM undodb._each_difference(change.differences) WHERE kind = 'column' AND after IS NULL AND fate IS NULL) dropped,
       LATERAL (SELECT differences FROM undodb.schema_changes WHERE action = change.action AND before IS NOT NULL
                UNION ALL
                SELECT change.differences) so_far,
       jsonb_path_query(differences, '$[*] ? (!exists(@.is_renamed)).before ? (exists(@.positions))') view
  WHERE view -> 'positions' -> undodb._object_name(before) -> -1 <> before -> 'own_name';
END $$;

-- Stores the change under the open action, with the rows that were really lost. One with no difference and no obstacle
-- is not stored. Returns it as stored.
CREATE OR REPLACE FUNCTION undodb._record_change(open undodb.open_schema_changes, change undodb.schema_changes)
RETURNS undodb.schema_changes LANGUAGE plpgsql AS $$
DECLARE
  action_now undodb.actions;
  obstacle text;
BEGIN
  IF change.differences <> '[]' OR change.obstacles <> '{}' THEN
    action_now := undodb._open_action();
    change.action := action_now.id;
    IF change.differences @? '$[*].before ? (@.kind == "table" || @.kind == "column")' THEN
      change.obstacles := change.obstacles || array_remove(ARRAY(
        SELECT undodb._keep_saved(change, open.saved -> rel::text, table_name, loss)
        FROM undodb._losses(change.differences, undodb._files(open.items))), NULL);
      change.obstacles := change.obstacles || ARRAY(SELECT undodb._misplaced_views(change) WHERE NOT action_now.is_undo);
      change.unsaved := ARRAY(SELECT value ->> 'name' FROM jsonb_each(open.saved) WHERE value ? 'obstacle');
      PERFORM undodb._note_conversions(change.differences);
    END IF;
    INSERT INTO undodb.schema_changes SELECT (change).*;
    IF action_now.statement IS NULL AND NOT action_now.is_agent_role THEN
      UPDATE undodb.actions SET statement = undodb._without_literals(current_query()) WHERE ctid = undodb._action_address();
      PERFORM undodb._latest_action();
    END IF;
    FOREACH obstacle IN ARRAY change.obstacles LOOP
      PERFORM undodb._mark_irreversible(obstacle);
    END LOOP;
  END IF;
  IF open.saved <> '{}' THEN
    DELETE FROM undodb.saved_rows WHERE action = (SELECT (undodb._latest_action()).id) AND id > open.id AND loss IS NULL;
  END IF;
  RETURN change;
END $$;
