-- Conflicts in words.

-- Who last wrote, or took away, each witness. Only recent actions are searched, so a busy history does not hold up the answer.
CREATE OR REPLACE FUNCTION undodb._authors(span undodb.span) RETURNS TABLE (relid oid, image text, actor text, at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
  first_change bigint := undodb._first_change(span);
  undo_id bigint := (undodb._latest_action()).id;
BEGIN
  RETURN QUERY
  WITH searched AS MATERIALIZED (
    SELECT rel, l.id FROM (SELECT DISTINCT witness_relid FROM pg_temp.undodb_conflicts) w (rel), undodb._layouts_of(rel) l
  ), written AS MATERIALIZED (
    SELECT s.rel, c.id, a.actor, a.created_at, c.action
    FROM (SELECT r.id, r.actor, r.created_at FROM undodb.actions r ORDER BY r.created_at DESC LIMIT 20000) a
    JOIN undodb.row_changes c ON c.action = a.id AND c.id > first_change JOIN searched s ON s.id = c.layout
    WHERE a.id <> ALL (undodb._actions_in(span)) AND a.id <> undo_id
  )
  SELECT DISTINCT ON (seen.rel, seen.version) seen.rel, seen.version, seen.actor, seen.created_at
  FROM (SELECT w.*, is_gone, unnest(CASE WHEN is_gone THEN c.before ELSE c.after END) AS version
        FROM written w JOIN undodb.row_changes c USING (action, id), (VALUES (true), (false)) sides (is_gone)) seen
  -- A witness that is the staged image itself stands for a row that is no longer there.
  WHERE (seen.rel, seen.version, seen.is_gone) IN (
    SELECT k.witness_relid, k.witness, (k.witness_relid, k.witness) = (k.relid, k.image) FROM pg_temp.undodb_conflicts k)
  ORDER BY seen.rel, seen.version, seen.id DESC;
END $$;

-- The first 10,000 conflicts, one for each row, as [{table_name, key, reason, changed_by}].
CREATE OR REPLACE FUNCTION undodb._conflict_list(span undodb.span) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT undodb._has_conflicts() THEN
    RETURN '[]';
  END IF;
  RETURN (
    WITH displays AS MATERIALIZED (
      SELECT t.relid, undodb._display(l) AS display
      FROM pg_temp.undodb_targets t, undodb._present_layout(t.relid) l
    )
    SELECT jsonb_agg(jsonb_build_object(
             'table_name', coalesce(d.display ->> 'table', c.table_name), 'key', undodb._row_json(c.image, d.display, true),
             'reason', c.reason || coalesce(format(' (by %s', a.actor) || ' at ' || date_trunc('second', a.at) || ')', ''),
             'changed_by', a.actor) ORDER BY c.n)
    FROM (SELECT *, row_number() OVER (ORDER BY found_at, row_id) AS n
          FROM (SELECT DISTINCT ON (row_id, table_name) * FROM pg_temp.undodb_conflicts ORDER BY row_id, table_name, found_at) each_row
          ORDER BY n LIMIT 10000) c
    LEFT JOIN displays d USING (relid)
    LEFT JOIN undodb._authors(span) a ON (a.relid, a.image) = (c.witness_relid, c.witness));
END $$;

CREATE OR REPLACE FUNCTION undodb._raise_conflicts(span undodb.span) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  listed jsonb := undodb._conflict_list(span);
  others bigint := (SELECT count(DISTINCT (row_id, table_name)) - 1 FROM pg_temp.undodb_conflicts);
BEGIN
  PERFORM undodb._fail('UD001', format(
    'Conflict in %s: %s%s. Nothing was changed. undodb.conflicts(handle) lists what is in the way; on_conflict ''skip'' undoes '
    'the other rows, and ''merge'' only the columns that the action changed.',
    concat_ws(' ', listed -> 0 ->> 'table_name', left(listed -> 0 ->> 'key', 200)), listed -> 0 ->> 'reason',
    CASE WHEN others > 0 THEN format(', and %s more', others) END), listed::text);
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
  PERFORM undodb._fail('UD001', format(
    'Conflict in %s: %s. Nothing was changed. Undo the later change first, or repair the rows by hand from undodb.diff(handle).',
    names, reason), jsonb_build_array(jsonb_build_object('table_name', names, 'reason', reason))::text);
END $$;
