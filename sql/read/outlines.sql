-- What the console shows of an action, beyond undodb.history and undodb.diff.

-- For each of the caller's actions: its rows by table, as [{table, inserted, updated, deleted}], and its schema
-- changes. An undo also says how many actions it took back, how many it put back in effect, and whether it left any partly undone.
CREATE OR REPLACE FUNCTION undodb._outlines(handles text[])
RETURNS TABLE (handle text, tables jsonb, schema_changes jsonb, is_undo boolean, took_back bigint, put_back bigint, in_part boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  WITH wanted AS MATERIALIZED (
    SELECT a.id, a.handle, a.is_undo FROM undodb.reachable_actions a WHERE a.handle = ANY (handles)
  ), counted AS MATERIALIZED (
    SELECT w.id, c.* FROM wanted w, LATERAL (
      SELECT layout, op, sum(rows) AS rows, min(id) AS first FROM undodb.all_changes WHERE action = w.id GROUP BY 1, 2) c
  ), names AS MATERIALIZED (
    SELECT l.id, coalesce(undodb._table_name(undodb._layout_table(l)), l.table_name) AS name
    FROM undodb.layouts l WHERE l.id = ANY (ARRAY(SELECT DISTINCT layout FROM counted))
  ), by_table AS (
    SELECT c.id, min(c.first) AS first, jsonb_build_object(
             'table', n.name,
             'inserted', coalesce(sum(c.rows) FILTER (WHERE undodb._shown_op(c.op) = 'insert'), 0),
             'updated', coalesce(sum(c.rows) FILTER (WHERE undodb._shown_op(c.op) = 'update'), 0),
             'deleted', coalesce(sum(c.rows) FILTER (WHERE undodb._shown_op(c.op) = 'delete'), 0)) AS counts
    FROM counted c JOIN names n ON n.id = c.layout GROUP BY c.id, n.name
  )
  SELECT w.handle, coalesce(t.tables, '[]'),
         CASE WHEN w.id IN (SELECT id FROM counted WHERE op = 'schema') THEN undodb._schema_changes(w.id) ELSE '[]' END,
         w.is_undo, reversed.*
  FROM wanted w
  LEFT JOIN (SELECT id, jsonb_agg(counts ORDER BY first) AS tables FROM by_table GROUP BY id) t USING (id),
  LATERAL (SELECT count(*) FILTER (WHERE takes_back), count(*) FILTER (WHERE NOT takes_back), count(r.left_by) > 0
           FROM undodb.reversals r,
                LATERAL (SELECT is_direct OR left_undone OR (r.left_by IS NOT NULL AND NOT was_undone AND was_left_by IS NULL)) way (takes_back)
           WHERE w.is_undo AND r.undo = w.handle
             AND (SELECT NOT a.is_undo FROM undodb.actions a WHERE a.handle = r.action)) reversed
$$;

-- undodb.diff, with the columns in the table's order, which jsonb does not keep, and the masked ones named.
CREATE OR REPLACE FUNCTION undodb._diff_page(handle text, max_rows bigint, skip_rows bigint)
RETURNS TABLE (table_name text, op text, key jsonb, before jsonb, after jsonb, columns jsonb, masked jsonb)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT shown.*, jsonb_path_query_array(r.display, '$.columns[*] ? (@.shown != "hidden").name'),
         jsonb_path_query_array(r.display, '$.columns[*] ? (@.shown == "masked").name')
  FROM undodb._changed_rows(ARRAY(SELECT id FROM undodb._actions_under(handle)), max_rows, skip_rows, false) r,
       undodb._shown_change(r.display, r.op, r.before, r.after) shown
$$;
