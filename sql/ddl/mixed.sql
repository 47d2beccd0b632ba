-- Actions that mix schema changes with writes.

-- Moves changes out of the sight of the row undo, and back. Only this transaction ever sees them moved.
CREATE OR REPLACE FUNCTION undodb._flip_changes(action_ids bigint[], after_id bigint DEFAULT 0, before_id bigint DEFAULT NULL) RETURNS bigint
LANGUAGE sql AS $$
  WITH flipped AS (
    UPDATE undodb.changes SET action = ~action WHERE action = ANY (action_ids) AND id > after_id AND (id < before_id OR before_id IS NULL)
      AND (op IN ('insert', 'update', 'delete', 'truncate') OR after_id = 0 AND before_id IS NULL) RETURNING 1)
  SELECT count(*) FROM flipped
$$;

-- Goes newest first. The row undo takes all the changes of the
-- actions that it is given, so it is shown one stretch of writes at a time.
CREATE OR REPLACE FUNCTION undodb._reverse_with_steps(ids bigint[], handles text[], undo_id bigint, on_conflict text, lock_mode text)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  hidden bigint[] := ARRAY(SELECT ~id FROM unnest(ids) id);
  steps undodb.changes[] := ARRAY(SELECT c FROM undodb.changes c WHERE action = ANY (ids) AND op = 'schema' ORDER BY id DESC);
  step undodb.changes;
  newer bigint;
  skipped jsonb := '[]';
BEGIN
  IF steps = '{}' THEN
    RETURN undodb._reverse(ids, handles, undo_id, on_conflict, lock_mode);
  END IF;
  PERFORM undodb._flip_changes(ids);
  FOR n IN 1 .. cardinality(steps) + 1 LOOP
    step := steps[n];
    IF undodb._flip_changes(hidden, coalesce(step.id, 1), newer) > 0 THEN
      PERFORM undodb._flip_changes(ARRAY[undo_id]);
      skipped := skipped || undodb._reverse(ids, handles, undo_id, on_conflict, lock_mode);
      PERFORM undodb._flip_changes(ids), undodb._flip_changes(ARRAY[~undo_id]);
    END IF;
    EXIT WHEN step.id IS NULL;
    step.action := ~step.action;
    PERFORM undodb._undo_step(step, undo_id);
    newer := step.id;
  END LOOP;
  PERFORM undodb._flip_changes(hidden);
  RETURN skipped;
END $$;
