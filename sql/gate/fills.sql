-- Filling a column that the same actor has just added overwrites nothing, and so does not count toward max_rows.

-- How many of the action's updated rows of one layout differ only in these columns, or in those that follow by
-- themselves. None, unless one of these columns did change.
CREATE OR REPLACE FUNCTION undodb._rows_filled(action_id bigint, shape undodb.layouts, added text[]) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
  filled int[] := array_remove(undodb._places(shape, added), 0);
  others int[] := ARRAY(
    SELECT generate_series(1, jsonb_array_length(shape.columns))
    EXCEPT SELECT unnest(filled || undodb._places(shape, ARRAY(
      SELECT column_name FROM undodb._column_kinds(shape.relid) WHERE kind = 'bookkeeping' OR is_generated))));
BEGIN
  RETURN (
    SELECT CASE WHEN bool_or(EXISTS (SELECT FROM unnest(filled) place WHERE was[place] <> now[place])) THEN count(*) ELSE 0 END
    FROM (SELECT undodb._fields(r.before) AS was, undodb._fields(r.after) AS now
          FROM undodb.row_changes c, unnest(c.before, c.after) r (before, after)
          WHERE c.action = action_id AND c.layout = shape.id AND c.op = 'update' OFFSET 0) updated
    WHERE NOT EXISTS (SELECT FROM unnest(others) place WHERE was[place] IS DISTINCT FROM now[place]));
END $$;

-- The action, with its fills taken off its count. A count that is small anyway is not worth the search.
CREATE OR REPLACE FUNCTION undodb._without_fills(action undodb.actions) RETURNS undodb.actions
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF action.overwritten > least(100, undodb._policy('max_rows')::bigint) AND action.row_counts @? '$.*[1] ? (@ > 0)'
     AND NOT action.is_undo THEN
    action.overwritten := action.overwritten - (
      SELECT coalesce(sum(undodb._rows_filled(_without_fills.action.id, l, added.names)), 0)
      FROM (SELECT rel, array_agg(DISTINCT column_name::text) AS names
            FROM undodb._added_columns(_without_fills.action.actor, now() - undodb._policy('undo_window')::interval) GROUP BY rel) added
      JOIN undodb.layouts l ON l.relid = added.rel AND l.id = ANY (undodb._layouts_in(undodb._whole(ARRAY[_without_fills.action.id]))));
  END IF;
  RETURN action;
END $$;
