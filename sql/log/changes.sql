-- Reading the log. Only the recorder, purging and erasing touch its tables, so that the stored form can change.

CREATE OR REPLACE VIEW undodb.row_changes AS
SELECT action, id, layout, rows, op,
       CASE WHEN large_values IS NULL THEN before ELSE ARRAY[undodb._with_large_values(before[1])] END AS before,
       CASE WHEN large_values IS NULL THEN after ELSE ARRAY[undodb._with_large_values(after[1])] END AS after
FROM undodb.changes;

-- All that actions did. Saved rows have the op "drop" or "alter", and a schema change has "schema" and no rows.
CREATE OR REPLACE VIEW undodb.all_changes AS
SELECT action, id, layout, rows, op, before, after FROM undodb.row_changes
UNION ALL
SELECT action, id, layout, rows, loss::text, images, NULL FROM undodb.saved_rows WHERE loss IS NOT NULL
UNION ALL
SELECT action, id, 0::bigint, 0, 'schema', NULL, NULL FROM undodb.schema_changes;

-- All that the actions did, whatever has been undone since.
CREATE OR REPLACE FUNCTION undodb._whole(action_ids bigint[]) RETURNS undodb.span
LANGUAGE sql IMMUTABLE AS $$
  SELECT ROW(action_ids, '{}', '{}', 0, 9223372036854775807, NULL)::undodb.span
$$;

-- What is still in effect of the actions.
CREATE OR REPLACE FUNCTION undodb._remaining(handles text[]) RETURNS undodb.span
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
  span undodb.span := undodb._whole('{}');
BEGIN
  SELECT coalesce(array_agg(id) FILTER (WHERE left_by IS NULL), '{}'), coalesce(array_agg(id) FILTER (WHERE left_by IS NOT NULL), '{}'),
         array_remove(coalesce(array_agg(left_by), '{}'), NULL)
  INTO span.actions, span.remainders, span.left_by FROM undodb.actions WHERE handle = ANY (handles);
  RETURN span;
END $$;

-- What the action writes from now on.
CREATE OR REPLACE FUNCTION undodb._next_writes(action_id bigint) RETURNS undodb.span
LANGUAGE plpgsql AS $$
DECLARE
  span undodb.span := undodb._whole(ARRAY[action_id]);
BEGIN
  span.after_id := coalesce((SELECT max(id) FROM undodb.row_changes WHERE action = action_id), 0);
  RETURN span;
END $$;

CREATE OR REPLACE FUNCTION undodb._actions_in(span undodb.span) RETURNS bigint[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT span.actions || span.remainders
$$;

CREATE OR REPLACE FUNCTION undodb._changes_in(span undodb.span) RETURNS SETOF undodb.row_changes
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.row_changes WHERE action = ANY (span.actions) AND id > span.after_id AND id < span.before_id
    AND (span.layouts IS NULL OR layout = ANY (span.layouts))
  UNION ALL
  SELECT action, id, layout, rows, op, before, after FROM undodb.remainders
  WHERE action = ANY (span.remainders) AND left_by = span.left_by[array_position(span.remainders, action)]
    AND id > span.after_id AND id < span.before_id
    AND (span.layouts IS NULL OR layout = ANY (span.layouts))
$$;

CREATE OR REPLACE FUNCTION undodb._schema_changes_in(span undodb.span) RETURNS SETOF undodb.schema_changes
LANGUAGE sql STABLE AS $$
  SELECT c.* FROM undodb.schema_changes c
  WHERE c.action = ANY (undodb._actions_in(span)) AND c.id > span.after_id AND c.id < span.before_id
    AND (c.action <> ALL (span.remainders) OR EXISTS (
      SELECT FROM undodb.remaining_schema_changes r
      WHERE (r.action, r.left_by, r.id) = (c.action, span.left_by[array_position(span.remainders, c.action)], c.id)))
$$;

CREATE OR REPLACE FUNCTION undodb._first_change(span undodb.span) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT min(id) FROM undodb._changes_in(span));
END $$;

-- An undo asks this several times, and planning it would cost more than running it.
CREATE OR REPLACE FUNCTION undodb._layouts_in(span undodb.span) RETURNS bigint[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
  RETURN ARRAY(SELECT DISTINCT layout FROM undodb._changes_in(span));
END $$;

-- What an undo has left so far.
CREATE OR REPLACE FUNCTION undodb._left_by(undo_id bigint) RETURNS undodb.span
LANGUAGE plpgsql STABLE AS $$
DECLARE
  span undodb.span := undodb._whole('{}');
BEGIN
  span.remainders := ARRAY(SELECT action FROM undodb.remainders WHERE left_by = undo_id
                           UNION SELECT action FROM undodb.remaining_schema_changes WHERE left_by = undo_id);
  span.left_by := array_fill(undo_id, ARRAY[cardinality(span.remainders)]);
  RETURN span;
END $$;
