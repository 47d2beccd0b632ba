-- What every part of an undo asks of its plan.

CREATE OR REPLACE FUNCTION undodb._merges(plan undodb.plan) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT plan.on_conflict IN ('merge', 'merge_or_skip', 'merge_by_column')
$$;

CREATE OR REPLACE FUNCTION undodb._skips(plan undodb.plan) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT plan.on_conflict IN ('skip', 'merge_or_skip', 'merge_by_column')
$$;

-- The span's changes without their images. A query that reads _changes_in itself is planned anew at every call.
CREATE OR REPLACE FUNCTION undodb._batches_in(span undodb.span) RETURNS TABLE (action bigint, id bigint, layout bigint, op text, rows int)
LANGUAGE plpgsql STABLE ROWS 10 SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
  RETURN QUERY SELECT c.action, c.id, c.layout, c.op, c.rows FROM undodb._changes_in(span) c;
END $$;

CREATE OR REPLACE FUNCTION undodb._has_an_undo(handles text[]) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
  RETURN EXISTS (SELECT FROM undodb.actions WHERE handle = ANY (handles) AND is_undo);
END $$;

-- Keeps a schema change, or the rest of one, for a later undo.
CREATE OR REPLACE FUNCTION undodb._leave_schema_change(plan undodb.plan, change undodb.schema_changes, is_whole boolean)
RETURNS void LANGUAGE sql AS $$
  INSERT INTO undodb.remaining_schema_changes VALUES (change.action, plan.undo, change.id, is_whole)
$$;

-- Whether a table's columns changed between the plan's actions.
CREATE OR REPLACE FUNCTION undodb._spans_a_migration(plan undodb.plan) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_in(plan.span);
BEGIN
  RETURN cardinality(plan.handles) > 1 AND EXISTS (
    SELECT FROM undodb.layouts WHERE id = ANY (layout_ids) GROUP BY table_id HAVING count(DISTINCT columns) > 1);
END $$;

-- What the plan takes back of these actions. An action and its undo cancel only if no merge came between them, so a
-- rewind takes both.
CREATE OR REPLACE FUNCTION undodb._span_of(plan undodb.plan, handles text[]) RETURNS undodb.span
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF plan.moment IS NULL THEN
    RETURN undodb._remaining(handles);
  END IF;
  RETURN undodb._whole(ARRAY(SELECT id FROM undodb.actions WHERE handle = ANY (handles)));
END $$;
