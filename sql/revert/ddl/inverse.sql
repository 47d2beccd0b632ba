-- The commands that take a schema change back.

-- A new object may get privileges by default, so all who could have any lose them first.
CREATE OR REPLACE FUNCTION undodb._regrant_sql(before jsonb, after jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN after IS NOT NULL OR by_default IS NOT NULL OR NOT before @> '{"is_default": true}'
                OR before ->> 'granted' LIKE 'SCHEMA %'
              THEN format('REVOKE ALL ON %s FROM %s CASCADE; %s', before ->> 'granted',
                          concat_ws(', ', 'PUBLIC', quote_ident(before ->> 'owner'), before ->> 'grantees',
                                    after ->> 'grantees', by_default),
                          before ->> 'make') END
  FROM (SELECT string_agg(DISTINCT undodb._grantee(grantee), ', ')
        FROM pg_default_acl, aclexplode(nullif(defaclacl, '{}'))) d (by_default)
$$;

CREATE OR REPLACE FUNCTION undodb._rename_back_sql(before jsonb, after jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN before -> 'namespace' <> after -> 'namespace'
              THEN (after ->> 'move') || quote_ident(before ->> 'schema')
              ELSE (after ->> 'rename') || quote_ident(before ->> 'own_name') END
$$;

CREATE OR REPLACE FUNCTION undodb._table_reset_sql(before jsonb, after jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT string_agg(format('ALTER TABLE %s %s', undodb._object_name(before), action), '; ') FROM (
    SELECT 'SET ' || (before ->> 'persistence') WHERE before -> 'persistence' <> after -> 'persistence'
    UNION ALL
    SELECT 'SET ACCESS METHOD ' || coalesce(before ->> 'method', 'DEFAULT') WHERE before -> 'method' IS DISTINCT FROM after -> 'method'
    UNION ALL
    SELECT 'NO INHERIT ' || parent FROM jsonb_array_elements_text(after -> 'parents') parent WHERE NOT before -> 'parents' ? parent
    UNION ALL
    SELECT 'INHERIT ' || parent FROM jsonb_array_elements_text(before -> 'parents') parent WHERE NOT after -> 'parents' ? parent
  ) actions (action)
$$;

CREATE OR REPLACE FUNCTION undodb._relabel_sql(before jsonb, after jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT string_agg(format('ALTER TYPE %s RENAME VALUE %L TO %L', undodb._object_name(before), now, was), '; ')
  FROM unnest(undodb._text_array(before -> 'labels'), undodb._text_array(after -> 'labels')) labels (was, now) WHERE was <> now
$$;

-- Whether the item is set back where it is, without being unmade first.
CREATE OR REPLACE FUNCTION undodb._is_reset(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT before IS NOT NULL AND after IS NOT NULL AND (before ?| '{reset,shape}' OR before ->> 'kind' IN ('table', 'column'))
$$;

-- The command that makes an item again, or resets it if it is still there.
CREATE OR REPLACE FUNCTION undodb._remaking(before jsonb, after jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT before || CASE
    WHEN kind = 'privileges on' THEN jsonb_build_object('sql', undodb._regrant_sql(before, after))
    WHEN kind = 'statistics' THEN jsonb_build_object('sql', before -> 'make', 'schema', coalesce(before -> 'own_schema', before -> 'schema'))
    WHEN NOT undodb._is_reset(before, after) THEN jsonb_build_object('sql', undodb._reparsable(before, 'make'))
    WHEN undodb._is_reshaped(before, after)
      THEN jsonb_build_object('task', 'rebuild', 'sql', undodb._reparsable(before, 'make'), 'present', after)
    WHEN kind = 'sequence' THEN jsonb_build_object('task', 'sequence', 'sql', before -> 'reset', 'present', after)
    WHEN kind = 'table' THEN jsonb_build_object('sql', undodb._table_reset_sql(before, after))
    WHEN before ? 'labels' THEN jsonb_build_object('sql', undodb._relabel_sql(before, after))
    ELSE jsonb_build_object('sql', undodb._reparsable(before, 'reset')) END
  FROM jsonb_extract_path_text(before, 'kind') kind
$$;

CREATE OR REPLACE FUNCTION undodb._unmaking(item jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT item - 'seal' || jsonb_build_object('sql', item ->> 'unmake', 'removes', true)
         || CASE WHEN item ? 'own_owner' THEN '{"by_installer": true}' ELSE '{}' END::jsonb
$$;

-- Each command is an item with its "sql", or with a "task" for undodb._run_command. There are three phases: renames are
-- taken back (0), what the change made is unmade (1), and what it took is made (2). The ranks are listed in items.sql.
CREATE OR REPLACE FUNCTION undodb._inverse_commands(differences jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  -- An index that has adopted a partition's key can be dropped only along with it. The key is then made again.
  takes_a_key boolean := NOT differences @? '$[*].after ? (@.kind == "partition")'
    AND differences @? '$[*] ? (@.before.kind == "constraint" && @.before.is_parents < @.after.is_parents)';
BEGIN
  RETURN QUERY
  WITH d AS MATERIALIZED (
    SELECT *, item @> '{"is_inherited": true}' AS is_inherited, (item ->> 'rank')::int AS rank,
           kind = 'column' AND fate IS NULL AND NOT item @> '{"is_generated": true}' AS has_values
    FROM undodb._each_difference(differences)
    WHERE is_renamed OR (undodb._needs_command(before, after) AND NOT item @> '{"is_derived": true}'))
  SELECT command FROM (
    -- Old names and schemas.
    SELECT 0, 0, n, after - 'seal' || jsonb_build_object('sql', undodb._rename_back_sql(before, after))
    FROM d WHERE is_renamed AND NOT is_inherited
      AND NOT (item @> '{"follows_table": true}' AND before -> 'namespace' <> after -> 'namespace')
    UNION ALL
    -- Items that it made or changed, unless they go with something else or can be reset.
    SELECT 1, -rank, -n, undodb._unmaking(after) || CASE WHEN kind = 'index' AND takes_a_key
                                                      THEN jsonb_build_object('sql', (after ->> 'unmake') || ' CASCADE') ELSE '{}' END
    FROM d
    WHERE NOT is_renamed AND after ? 'unmake' AND NOT is_inherited AND NOT after @> '{"is_parents": true}'
      AND (fate IS NULL OR after ? 'is_main' OR after @> '{"is_link": true}') AND NOT undodb._is_reset(before, after)
    UNION ALL
    -- Items that it dropped or changed, unless they come with something else or hold values. A generated column follows those.
    SELECT 2, rank + (kind = 'column')::int, n, undodb._remaking(before, after)
    FROM d WHERE NOT is_renamed AND before IS NOT NULL AND NOT has_values AND NOT before ? 'copy_of'
      AND NOT (kind = 'column' AND (fate IS NOT NULL OR after IS NOT NULL))
      AND (kind <> 'owner of' OR fate IS NULL OR main ->> 'kind' = 'schema')
      AND (NOT is_inherited OR (fate = 'dropped' AND NOT main @> '{"is_child": true}'))
    UNION ALL
    -- Statistics are made by their table's owner, and then given to their own.
    SELECT 2, rank + 1, n, before || jsonb_build_object('sql', before -> 'give', 'by_installer', true)
    FROM d WHERE before -> 'own_owner' <> before -> 'owner'
    UNION ALL
    -- Columns whose values were saved, all of a table's at once.
    SELECT 2, 32, min(n), jsonb_build_object(
      'task', 'columns', 'name', 'the columns of ' || undodb._object_name(before), 'table', undodb._object_name(before),
      'items', jsonb_agg(jsonb_strip_nulls(before || jsonb_build_object('present', after)) ORDER BY n))
    FROM d WHERE NOT is_renamed AND has_values AND NOT is_inherited AND before IS NOT NULL
      AND (after IS NULL OR before ->> 'conversion' <> 'kept') GROUP BY undodb._object_name(before)
    UNION ALL
    -- Columns whose change of type kept every value.
    SELECT 2, 32, n, before || jsonb_build_object('task', 'retype', 'table', undodb._object_name(before), 'present', after)
    FROM d WHERE before ->> 'conversion' = 'kept' AND NOT is_inherited
    UNION ALL
    -- The rows of dropped tables.
    SELECT 2, 35, n, before || jsonb_build_object('task', 'rows', 'table', undodb._object_name(before)) FROM d
    WHERE after IS NULL AND before @> '{"holds_rows": true}'
    UNION ALL
    -- Where each dropped sequence stood.
    SELECT 2, rank + 1, n, before || jsonb_build_object('sql', undodb._setval_sql(before))
    FROM d WHERE after IS NULL AND jsonb_typeof(before -> 'position') = 'array'
  ) commands (phase, rank, n, command)
  WHERE command ? 'task' OR command ->> 'sql' IS NOT NULL ORDER BY phase, rank, n;
END $$;

-- Postgres takes more with it than a command names, and makes more: the comment of a constraint that is made anew, the
-- index of a partition that is detached. These commands bring the items "now" to what they should be: those of "earlier",
-- from before the undo, with the differences taken back. After a rebuild any item may be missing.
CREATE OR REPLACE FUNCTION undodb._mending_commands(differences jsonb, earlier jsonb, now jsonb, has_rebuilt boolean)
RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
  made jsonb := undodb._names_on_side(differences, 'after');
  taken jsonb := undodb._names_on_side(differences, 'before');
  was_there jsonb := undodb._items_by_name(earlier);
  is_there jsonb := undodb._items_by_name(now);
BEGIN
  RETURN QUERY
  WITH missing AS MATERIALIZED (
    SELECT item, is_there -> (item ->> 'name') AS present FROM (
      SELECT d -> 'before' FROM jsonb_array_elements(differences) d WHERE d ? 'before' AND NOT d ? 'is_renamed'
      UNION ALL
      SELECT item FROM jsonb_array_elements(earlier) item
      WHERE NOT made ? (item ->> 'name') AND (has_rebuilt OR (item ->> 'rank')::int > 70 AND item ->> 'kind' <> 'statistics'
                                              OR item @> '{"kind": "NOT NULL of", "is_parents": true}' AND NOT differences -> 0 ? 'is_renamed')
    ) wanted (item)
    WHERE item ->> 'kind' NOT IN ('table', 'column', 'sequence', 'owner of') AND item ? 'make'
      AND (NOT is_there ? (item ->> 'name')
           OR (item ->> 'kind' = 'privileges on' AND has_rebuilt OR item ->> 'kind' = 'replica identity of')
              AND undodb._is_redefined(item, is_there -> (item ->> 'name'))
           -- Attaching a partition makes its NOT NULL the parent's alone. Adding it again makes it its own too.
           OR item @> '{"rank": 41, "is_local": true}' AND is_there -> (item ->> 'name') @> '{"is_local": false}')
  ), extra AS MATERIALIZED (
    SELECT item FROM jsonb_array_elements(now) item
    WHERE NOT taken ? (item ->> 'name') AND (made ? (item ->> 'name') OR NOT was_there ? (item ->> 'name'))
      AND NOT item ? 'is_main' AND item ->> 'kind' <> 'column' AND item ? 'unmake' AND NOT differences -> 0 ? 'is_renamed')
  SELECT command FROM (
    SELECT 1, -(item ->> 'rank')::int, undodb._unmaking(item) FROM extra
    WHERE NOT item @> '{"is_inherited": true}' AND (NOT item @> '{"is_parents": true}' OR item ->> 'kind' = 'NOT NULL of')
      AND NOT (item ->> 'rank' = '41' AND item ->> 'kind' = 'constraint' AND differences @? '$[*].before ? (@.kind == "NOT NULL of")')
    UNION ALL
    SELECT 2, (m.item ->> 'rank')::int, coalesce(
      (SELECT e.item || jsonb_build_object('sql', (e.item ->> 'rename') || quote_ident(m.item ->> 'own_name')) FROM extra e
       WHERE e.item -> 'copy_of' = m.item -> 'copy_of' AND undodb._object_name(e.item) = undodb._object_name(m.item) LIMIT 1),
      undodb._remaking(m.item, present))
    FROM missing m
  ) commands (phase, rank, command) WHERE command ->> 'sql' IS NOT NULL ORDER BY phase, rank;
END $$;
