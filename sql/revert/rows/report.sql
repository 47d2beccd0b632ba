-- Conflicts in words: the row, the column with its three values, the action in the way, and what to try next.

-- The first 10,000 conflicts, one for each row, with the column that has moved on where there is one.
CREATE OR REPLACE FUNCTION undodb._listed_conflicts(selected text[])
RETURNS TABLE (n bigint, conflict jsonb, relid oid, image text, witness_relid oid, witness text, place int, is_mergeable boolean)
LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  WITH targets AS MATERIALIZED (
    SELECT t.relid, undodb._display(l) AS display, undodb._rules(t.relid, t.newer_columns, true, selected) AS rules
    FROM pg_temp.undodb_targets t, undodb._present_layout(t.relid) l
  )
  SELECT c.n, jsonb_build_object('table_name', coalesce(t.display ->> 'table', c.table_name), 'key', undodb._row_json(c.image, t.display, true),
                                 'reason', c.reason)
              || CASE WHEN shown ->> 'shown' <> 'hidden' THEN jsonb_build_object(
                   'column', shown -> 'name', 'before', undodb._brief_value(m.was, shown), 'after', undodb._brief_value(m.became, shown),
                   'present', undodb._brief_value(m.is_now, shown), 'values', undodb._three_values(shown, m.was, m.became, m.is_now))
                 ELSE '{}' END,
         c.relid, c.image, c.witness_relid, c.witness, CASE WHEN c.is_changed THEN m.place END, coalesce(c.is_changed AND NOT m.is_clash, false)
  FROM (SELECT *, row_number() OVER (ORDER BY found_at, row_id) AS n
        FROM (SELECT DISTINCT ON (row_id, table_name) * FROM pg_temp.undodb_conflicts ORDER BY row_id, table_name, found_at) each_row
        ORDER BY n LIMIT 10000) c
  LEFT JOIN targets t USING (relid) LEFT JOIN undodb._moved_on(c.removed, c.added, c.present, t.rules) m ON true,
  LATERAL (SELECT t.display -> 'columns' -> (m.place - 1)) described (shown);
END $$;

CREATE OR REPLACE FUNCTION undodb._brief_value(field text, shown jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN shown ->> 'shown' = 'masked' THEN '"***"'
              WHEN length(field) > 200 THEN to_jsonb(left(undodb._unquote(field), 200) || '...')
              ELSE undodb._value_json(undodb._unquote(field), shown ->> 'base') END
$$;

CREATE OR REPLACE FUNCTION undodb._three_values(shown jsonb, was text, became text, is_now text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  worded text[] := ARRAY(SELECT CASE WHEN length(value) > 60 THEN left(value, 57) || '...' ELSE value END
                         FROM unnest(ARRAY[was, became, is_now]) field, coalesce(undodb._brief_value(field, shown)::text, 'NULL') value);
BEGIN
  RETURN format('%I %s, and is %s now', shown ->> 'name', CASE
    WHEN was IS NULL THEN 'was inserted as ' || worded[2]
    WHEN was = became AND shown ->> 'shown' = 'plain' THEN format('was %s before and after the action', worded[1])
    ELSE format('was %s, became %s', worded[1], worded[2]) END, worded[3]);
END $$;

-- The recent actions that have written to these tables since the span began, and are still in effect. Only recent ones
-- are searched, so that a busy history does not hold up the answer.
CREATE OR REPLACE FUNCTION undodb._later_writers(plan undodb.plan, layout_ids bigint[], since bigint)
RETURNS TABLE (id bigint, handle text, actor text, created_at timestamptz, is_undo boolean)
LANGUAGE sql STABLE AS $$
  SELECT id, handle, actor, created_at, is_undo FROM (SELECT * FROM undodb.actions ORDER BY created_at DESC LIMIT 20000) a
  WHERE a.undone_by IS NULL AND a.id NOT IN (SELECT unnest(undodb._actions_in(plan.span) || plan.undo))
    AND (SELECT true FROM undodb.row_changes c WHERE c.action = a.id AND c.id > since AND c.layout = ANY (layout_ids) LIMIT 1)
$$;

-- [{table_name, key, reason, changed_by, action, is_mergeable}], with {column, before, after, present} where they apply.
CREATE OR REPLACE FUNCTION undodb._conflict_list(plan undodb.plan) RETURNS jsonb
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  layout_ids bigint[];
  later undodb.span := undodb._whole('{}');
  writers jsonb;
  maps jsonb;
BEGIN
  IF NOT undodb._has_conflicts() THEN
    RETURN '[]';
  END IF;
  layout_ids := ARRAY(SELECT l.id FROM (SELECT DISTINCT witness_relid FROM pg_temp.undodb_conflicts) w, undodb._layouts_of(witness_relid) l);
  later.after_id := undodb._first_change(plan.span);
  SELECT array_agg(id), jsonb_object_agg(id, w) INTO later.actions, writers FROM undodb._later_writers(plan, layout_ids, later.after_id) w;
  maps := undodb._readable_maps(ARRAY(SELECT unnest(undodb._layouts_in(later)) INTERSECT SELECT unnest(layout_ids)));
  RETURN (
    WITH listed AS MATERIALIZED (SELECT * FROM undodb._listed_conflicts((plan.selection).columns)),
    keys AS MATERIALIZED (SELECT relid, undodb._identifying_positions(relid) AS positions FROM listed WHERE place IS NOT NULL GROUP BY relid),
    written AS MATERIALIZED (SELECT * FROM undodb._image_pairs(later, maps)),
    suspects AS (
      -- Whoever changed that column of the row, or else whoever wrote the witness, or took it away.
      SELECT l.n, w.action, w.change, true AS is_by_column
      FROM (SELECT *, undodb._key_text(witness, positions) COLLATE "C" AS key FROM listed JOIN keys USING (relid) WHERE place IS NOT NULL OFFSET 0) l
      JOIN (SELECT *, undodb._key_text(after, positions) COLLATE "C" AS key FROM written JOIN keys USING (relid)
            WHERE op = 'update' AND positions IS NOT NULL OFFSET 0) w USING (relid, key)
      WHERE (undodb._fields(w.before))[l.place] <> (undodb._fields(w.after))[l.place]
      UNION ALL
      SELECT l.n, w.action, w.change, false
      FROM listed l JOIN (SELECT relid, action, change, is_gone, CASE WHEN is_gone THEN before ELSE after END COLLATE "C" AS version
                          FROM written, (VALUES (true), (false)) sides (is_gone)) w
        -- A witness that is the staged image itself stands for a row that is no longer there.
        ON (w.relid, w.version, w.is_gone) = (l.witness_relid, l.witness, (l.witness_relid, l.witness) = (l.relid, l.image))
    ), authors AS (
      SELECT DISTINCT ON (n) n, author FROM suspects, LATERAL (SELECT writers -> action::text) found (author)
      ORDER BY n, is_by_column DESC, author -> 'is_undo', change DESC
    )
    SELECT jsonb_agg(conflict - 'values' || jsonb_build_object(
             'changed_by', author -> 'actor', 'action', author -> 'handle', 'is_mergeable', is_mergeable,
             'reason', concat(conflict ->> 'reason', ' (by ' || (author ->> 'actor') || ' at '
                              || date_trunc('second', (author ->> 'created_at')::timestamptz) || ')',
                              ': ' || (conflict ->> 'values'), '; the action in the way is ' || (author ->> 'handle')))
           ORDER BY n)
    FROM listed LEFT JOIN authors USING (n));
END $$;

-- The conflicts are reported all the same if an image cannot be brought up to date.
CREATE OR REPLACE FUNCTION undodb._readable_maps(layout_ids bigint[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN undodb._maps(layout_ids);
EXCEPTION WHEN OTHERS THEN
  IF NOT undodb._is_rejection(SQLSTATE) THEN
    RAISE;
  END IF;
  RETURN '[]';
END $$;

-- The mode that would get furthest without taking anyone's work. Failing that, cascade, or else salvage.
-- A rewind has no modes.
CREATE OR REPLACE FUNCTION undodb._best_next(plan undodb.plan, listed jsonb) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE
    WHEN plan.moment IS NOT NULL THEN NULL
    WHEN NOT listed @> '[{"is_mergeable": false}]' AND NOT undodb._merges(plan) THEN 'merge'
    WHEN listed @> '[{"is_mergeable": true}]' OR EXISTS (SELECT FROM pg_temp.undodb_rows WHERE side <> 0) THEN 'merge_or_skip'
    WHEN listed @? '$[*].action ? (@ != null)' AND plan.on_conflict <> 'cascade' THEN 'cascade'
    ELSE 'salvage' END;
END $$;

CREATE OR REPLACE FUNCTION undodb._advice(next text) RETURNS text
LANGUAGE sql AS $$
  SELECT CASE CASE WHEN undo.statement = 'SELECT undodb.rewind(?)' THEN 'rewind' ELSE next END
    WHEN 'rewind' THEN 'Rewind more at once: the whole table, the tables that refer to it first, or the database.'
    WHEN 'merge' THEN format('on_conflict ''merge'' undoes only the columns that the action changed%s', command)
    WHEN 'merge_or_skip' THEN format('on_conflict ''merge_or_skip'' undoes all that it can, and lists the rest%s', command)
    WHEN 'cascade' THEN format('An operator can undo the later work too, with on_conflict ''cascade''%s', command)
    ELSE format('Undo the later change first, or have an operator copy the old rows out with SELECT undodb.salvage(%s, ''rescued'')',
                coalesce(quote_literal(undoes), 'handle')) END
  FROM undodb._latest_action() undo, LATERAL (
    SELECT CASE WHEN undo.statement = 'SELECT undo(?)' THEN format(': SELECT undodb.undo(%L, %L)', undoes, next) END) named (command)
$$;

CREATE OR REPLACE FUNCTION undodb._raise_conflicts(plan undodb.plan) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  listed jsonb := undodb._conflict_list(plan);
  others bigint := (SELECT count(DISTINCT (row_id, table_name)) - 1 FROM pg_temp.undodb_conflicts);
  next_mode text := undodb._best_next(plan, listed);
BEGIN
  PERFORM undodb._fail('UD001', format(
    'Conflict in %s: %s%s. Nothing was changed. %s%s',
    concat_ws(' ', listed -> 0 ->> 'table_name', left(listed -> 0 ->> 'key', 200)), listed -> 0 ->> 'reason',
    CASE WHEN others > 0 THEN format(', and %s more', others) END,
    CASE WHEN plan.moment IS NULL THEN 'undodb.conflicts(handle) lists what is in the way. ' END, undodb._advice(next_mode)),
    (SELECT jsonb_agg(conflict || jsonb_build_object('next', next_mode)) FROM jsonb_array_elements(listed) conflict)::text);
END $$;

CREATE OR REPLACE FUNCTION undodb._old_values_rejected(state text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('the table no longer accepts the old values (SQLSTATE %s)', state)
$$;

-- For an obstacle that cannot be laid at one row's door.
CREATE OR REPLACE FUNCTION undodb._raise_failure(roots oid[], reason text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  names text := (SELECT string_agg(undodb._table_name(relid), ', ' ORDER BY relid) FROM unnest(roots) relid);
BEGIN
  PERFORM undodb._fail('UD001', format('Conflict in %s: %s. Nothing was changed. %s', names, reason, undodb._advice('salvage')),
                       jsonb_build_array(jsonb_build_object('table_name', names, 'reason', reason, 'next', 'salvage'))::text);
END $$;
