-- What an action changed, row by row, in the order in which it was recorded.

CREATE OR REPLACE FUNCTION undodb._displays(layout_ids bigint[]) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT jsonb_object_agg(l.id, undodb._display(l)) FROM undodb.layouts l WHERE l.id = ANY (layout_ids)
$$;

-- Of a row that lost some columns' values to a schema change, only the earlier version is kept.
CREATE OR REPLACE FUNCTION undodb._shown_op(op text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN op IN ('truncate', 'drop') THEN 'delete' WHEN op = 'alter' THEN 'update' ELSE op END
$$;

-- Each action's first changes that have rows, from either end. With no limit, all of them.
CREATE OR REPLACE FUNCTION undodb._first_changes(action_ids bigint[], most bigint, newest_first boolean)
RETURNS TABLE (action bigint, id bigint, layout bigint, rows int)
LANGUAGE sql STABLE SET enable_sort = off SET jit = off ROWS 10 AS $$
  SELECT found.* FROM (SELECT DISTINCT unnest(action_ids)) wanted (action_id), LATERAL (
    (SELECT action, id, layout, rows FROM undodb.all_changes WHERE action = action_id AND rows > 0 AND NOT newest_first
     ORDER BY id LIMIT most)
    UNION ALL
    (SELECT action, id, layout, rows FROM undodb.all_changes WHERE action = action_id AND rows > 0 AND newest_first
     ORDER BY id DESC LIMIT most)) found
$$;

-- One page of changed rows. Changes before the page are skipped by their counts, and those far past it are not read.
CREATE OR REPLACE FUNCTION undodb._changed_rows(action_ids bigint[], max_rows bigint, skip_rows bigint,
                                                newest_first boolean)
RETURNS TABLE (display jsonb, op text, before text, after text)
LANGUAGE sql STABLE AS $$
  WITH placed AS (
    SELECT *, sum(rows) OVER (ORDER BY CASE WHEN newest_first THEN -id ELSE id END) - rows AS start
    FROM undodb._first_changes(action_ids, CASE WHEN skip_rows + max_rows < 0 THEN 0 ELSE skip_rows + max_rows END,
                               newest_first)
  ), on_page AS MATERIALIZED (
    SELECT * FROM placed WHERE start + rows > skip_rows AND (start < skip_rows + max_rows OR max_rows IS NULL)
  ), displays (by_layout) AS MATERIALIZED (SELECT undodb._displays(ARRAY(SELECT DISTINCT layout FROM on_page)))
  SELECT by_layout -> c.layout::text, c.op, r.before, r.after
  FROM displays, on_page p JOIN undodb.all_changes c USING (action, id),
       unnest(c.before, c.after) WITH ORDINALITY r (before, after, n)
  WHERE p.start + r.n > skip_rows AND (p.start + r.n <= skip_rows + max_rows OR max_rows IS NULL)
  ORDER BY p.start, r.n
$$;

CREATE OR REPLACE FUNCTION undodb._shown_change(display jsonb, op text, before text, after text)
RETURNS TABLE (table_name text, op text, key jsonb, before jsonb, after jsonb)
LANGUAGE sql STABLE AS $$
  SELECT display ->> 'table', undodb._shown_op(op), undodb._row_json(coalesce(after, before), display, true),
         undodb._row_json(before, display), undodb._row_json(after, display)
$$;

-- One row's inverse as a statement. For reading: the undo itself works on whole tables at once.
CREATE OR REPLACE FUNCTION undodb._inverse_sql(display jsonb, before text, after text) RETURNS text
LANGUAGE sql STABLE AS $$
  WITH sides AS (
    SELECT side, name, is_key, value, CASE WHEN shown = 'masked' THEN '***' ELSE quote_nullable(value) END AS literal
    FROM (VALUES ('before', before), ('after', after)) images (side, image), undodb._cells(image, display)
    WHERE image IS NOT NULL AND NOT generated
  ), located (condition) AS (
    SELECT coalesce(string_agg(quote_ident(name) || CASE literal WHEN 'NULL' THEN ' IS ' ELSE ' = ' END || literal,
                               ' AND '), '...')
    FROM sides WHERE side = 'after' AND (is_key OR NOT EXISTS (SELECT FROM sides WHERE is_key))
  )
  SELECT CASE
    WHEN before IS NULL THEN format('DELETE FROM %s WHERE %s;', display ->> 'table', condition)
    WHEN after IS NULL THEN (
      SELECT format('INSERT INTO %s (%s) VALUES (%s);', display ->> 'table',
                    coalesce(string_agg(quote_ident(name), ', '), '...'), coalesce(string_agg(literal, ', '), '...'))
      FROM sides)
    ELSE format('UPDATE %s SET %s WHERE %s;', display ->> 'table', (
      SELECT coalesce(string_agg(format('%I = %s', b.name, b.literal), ', '), '...') FROM sides b
      WHERE b.side = 'before' AND (b.literal = '***' OR b.value IS DISTINCT FROM (
        SELECT a.value FROM sides a WHERE a.side = 'after' AND a.name = b.name LIMIT 1))), condition)
  END
  FROM located
$$;
