-- What a task really did, for its verifier.

-- Every changed row of a small task, and a sample of each statement's in a large one.
CREATE OR REPLACE FUNCTION undodb._task_rows(ids bigint[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._row_count(ids) <= 200 AND pg_client_encoding() = 'UTF8' THEN
    RETURN to_jsonb(ARRAY(
      SELECT undodb._brief_change(r.display, r.op, r.before, r.after) FROM undodb._changed_rows(ids, NULL, 0, false) r));
  END IF;
  RETURN to_jsonb(ARRAY(SELECT jsonb_array_elements(undodb._sample(id)) FROM unnest(ids[1:100]) id));
END $$;

-- As a preview's tables, summed over the steps.
CREATE OR REPLACE FUNCTION undodb._task_tables(task_handle text, steps undodb.actions[]) RETURNS jsonb
LANGUAGE sql AS $$
  WITH sums AS MATERIALIZED (
    SELECT e.key AS "table", sum(inserted) AS inserted, sum(updated) AS updated, sum(deleted) AS deleted,
           sum(inserted + updated + deleted) AS rows, NOT bool_or(unrecorded ? e.key) AS recorded,
           bool_and(coalesce(jsonb_typeof(c.outcome -> 'targets') = 'array' AND NOT c.outcome -> 'targets' ? e.key, c.id IS NULL)) AS "cascade"
    FROM unnest(steps) a LEFT JOIN undodb.task_calls c ON c.task = task_handle AND c.action = a.handle,
         LATERAL (SELECT c.outcome -> 'verdict') judged (verdict), coalesce(verdict -> 'unrecorded', '{}') unrecorded,
         -- The verdict has the unrecorded tables, and the action has what deferred triggers wrote after it.
         jsonb_each(coalesce(nullif(verdict -> 'effects', 'null'), '{}') || coalesce(a.row_counts, '{}')) e,
         LATERAL (SELECT (e.value -> 0)::bigint, (e.value -> 1)::bigint, (e.value -> 2)::bigint) counts (inserted, updated, deleted)
    GROUP BY e.key
  ), sizes (by_table) AS MATERIALIZED (
    SELECT undodb._sizes(jsonb_object_agg("table", ARRAY[inserted, updated, deleted])) FROM sums WHERE updated + deleted > 0)
  SELECT to_jsonb(ARRAY(
    SELECT to_jsonb(s) || jsonb_build_object('share', CASE WHEN updated + deleted = 0 THEN 0
                                                           WHEN undodb._table_named("table") IS NULL THEN 1
                                                           WHEN size IS NOT NULL THEN least((updated + deleted) / greatest(size, 1), 1) END)
    FROM sums s, sizes, LATERAL (SELECT (by_table ->> "table")::numeric) before (size) WHERE rows > 0 OR NOT recorded ORDER BY "table"))
$$;

-- What the steps did that no count of rows shows:
--   reshaped    the tables whose definitions changed
--   uncounted   the unrecorded tables whose changed rows could not be counted
--   unplaced    whatever else was irreversible, in the words that its approver read
CREATE OR REPLACE FUNCTION undodb._beyond_rows(task_handle text, steps undodb.actions[]) RETURNS jsonb
LANGUAGE sql AS $$
  WITH reasons AS MATERIALIZED (
    -- A reason in any other words counts as unplaced.
    SELECT reason, substring(reason FROM '^(?:it changes|a foreign key changed) rows of (.*), which is not recorded$') AS "table",
           (SELECT c.outcome -> 'verdict' -> 'unrecorded' FROM undodb.task_calls c WHERE c.task = task_handle AND c.action = a.handle) AS counted
    FROM unnest(steps) a, unnest(a.reasons) reason
    WHERE NOT a.is_undo AND reason NOT IN (SELECT undodb._schema_obstacles(a.id)))
  SELECT jsonb_build_object(
    'reshaped', ARRAY(SELECT DISTINCT undodb._reshaped_tables(id) FROM unnest(steps)),
    'uncounted', ARRAY(SELECT DISTINCT "table" FROM reasons WHERE "table" IS NOT NULL AND (counted ? "table") IS NOT TRUE),
    'unplaced', ARRAY(
      SELECT reason FROM reasons WHERE "table" IS NULL
      UNION ALL
      SELECT coalesce(r.preview -> 'reasons' ->> 0, 'a statement that no rollback reaches was begun')
      FROM undodb._stray_approvals(task_handle) approval LEFT JOIN undodb.approvals r ON r.id = approval))
$$;

-- A TaskReport without its effects. "undone" has the earlier tool calls that the task has undone.
CREATE OR REPLACE FUNCTION undodb._task_report(task_handle text, lease_id text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
DECLARE
  task undodb.task_runs := undodb._open_task(task_handle, lease_id);
  handles text[] := undodb._task_actions(task_handle);
  steps undodb.actions[] := ARRAY(
    SELECT a::undodb.actions FROM (SELECT * FROM undodb._in_effect(handles) UNION ALL SELECT * FROM undodb._mixed_undos(handles)) a
    WHERE NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = a.handle) ORDER BY a.created_at);
BEGIN
  RETURN jsonb_build_object(
    'handle', task.handle, 'goal', task.goal, 'actor', task.actor,
    'statements', ARRAY(SELECT coalesce(statement, '') FROM unnest(steps)),
    'schema_changes', ARRAY(SELECT jsonb_array_elements_text(undodb._schema_changes(id)) FROM unnest(steps)),
    'changes', undodb._task_rows(ARRAY(SELECT id FROM unnest(steps))),
    'tables', undodb._task_tables(task_handle, steps),
    'images', undodb._task_images(steps),
    'beyond_rows', undodb._beyond_rows(task_handle, steps),
    'undone', ARRAY(SELECT c.handle FROM undodb.reversals r JOIN undodb.tool_calls c ON c.handle = r.action AND c.undone_by = r.undo
                    WHERE r.undo = ANY (handles) AND c.task IS DISTINCT FROM task_handle));
END $$;

-- For a rule: the tables that have one of these names, exactly or as SQL would read it, and all below them.
-- "changed" adds those that the task has dropped.
CREATE OR REPLACE FUNCTION undodb._tables_meant(names text[], changed text[]) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
  WITH RECURSIVE known (oid, qualified, parts) AS (
    SELECT c.oid, format('%I.%I', n.nspname, c.relname), ARRAY[n.nspname, c.relname]::text[] COLLATE "default"
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relkind IN ('r', 'p', 'f')
    UNION ALL
    SELECT NULL, name, parse_ident(name) FROM unnest(changed) name
  ), meant (oid, qualified) AS (
    SELECT oid, qualified FROM known
    WHERE ARRAY[qualified, parts[2], quote_ident(parts[2]), array_to_string(parts, '.')]
          && (names || ARRAY(SELECT lower(name) FROM unnest(names) name WHERE name !~ '"'))
    UNION
    SELECT child.oid, child.qualified FROM meant JOIN pg_inherits i ON i.inhparent = meant.oid JOIN known child ON child.oid = i.inhrelid)
  SELECT ARRAY(SELECT DISTINCT qualified FROM meant)
$$;
