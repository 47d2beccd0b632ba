-- Actions that mix schema changes with writes.

-- Moves changes out of the sight of the row undo, and back. Only this transaction ever sees them moved.
CREATE OR REPLACE FUNCTION undodb._flip_changes(action_ids bigint[], after_id bigint DEFAULT 0,
                                                before_id bigint DEFAULT NULL) RETURNS bigint
LANGUAGE sql AS $$
  WITH flipped AS (
    UPDATE undodb.changes SET action = ~action
    WHERE action = ANY (action_ids) AND id > after_id AND (id < before_id OR before_id IS NULL)
      AND (op IN ('insert', 'update', 'delete', 'truncate') OR after_id = 0 AND before_id IS NULL) RETURNING 1)
  SELECT count(*) FROM flipped
$$;

-- Why the action is irreversible, apart from its steps.
CREATE OR REPLACE FUNCTION undodb._reasons_beside_steps(action undodb.actions) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT unnest(action.reasons)
  EXCEPT SELECT jsonb_array_elements_text(detail -> 'obstacles') FROM undodb.changes c
         WHERE c.action = _reasons_beside_steps.action.id AND op = 'schema'
$$;

-- Whether all that makes the action irreversible is known to lie in some of its steps, or in writes that it kept from
-- the recorder. Leaving those out, an operator can still get a dropped table back.
CREATE OR REPLACE FUNCTION undodb._is_rescuable(action undodb.actions) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT NOT action.is_erased AND action.tier = 'irreversible'
     AND EXISTS (SELECT FROM undodb.changes c
                 WHERE c.action = _is_rescuable.action.id AND op IN ('drop', 'alter') AND rows > 0)
     AND NOT EXISTS (SELECT FROM undodb._reasons_beside_steps(action) reason
                     WHERE NOT starts_with(reason, undodb._switched_off_reason('')))
$$;

-- A step with only caveats is undone as nearly as it can be. One with other obstacles is left as it is, unless it
-- dropped tables: those that were not saved come back empty.
CREATE OR REPLACE FUNCTION undodb._rescue_step(step undodb.changes, undo_id bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  differences jsonb := step.detail -> 'differences';
BEGIN
  IF coalesce(step.detail -> 'obstacles', '[]') = '[]' THEN
    PERFORM undodb._undo_step(step, undo_id);
    RETURN '[]';
  END IF;
  -- An invalid index is left out, since it usually cannot be built.
  differences := (
    SELECT coalesce(jsonb_agg(d ORDER BY n), '[]') FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n)
    WHERE (d -> 'before' -> 'oid' IN (SELECT before -> 'oid' FROM undodb._each_difference(differences)
                                      WHERE kind = 'index' AND before ? 'caveat')) IS NOT TRUE);
  step.detail := jsonb_set(step.detail, '{differences}', differences);
  IF step.detail -> 'caveats' @> (step.detail -> 'obstacles') THEN
    PERFORM undodb._undo_step(step, undo_id);
  ELSIF step.detail -> 'altered' = '[]'
     AND EXISTS (SELECT FROM undodb._each_difference(differences) WHERE kind = 'table' AND after IS NULL) THEN
    step.detail := jsonb_set(step.detail, '{differences}', (
      SELECT jsonb_agg(differences -> (n::int - 1) ORDER BY n) FROM undodb._each_difference(differences)
      WHERE coalesce(main, part) ? 'make' AND (part ? 'make' OR part @> '{"is_derived": true}')));
    PERFORM undodb._undo_step(step, undo_id);
  END IF;
  RETURN (SELECT jsonb_agg(jsonb_build_object('reason', obstacle))
          FROM jsonb_array_elements(step.detail -> 'obstacles') obstacle);
END $$;

-- Goes newest first. The row undo takes all the changes of the actions that it is given, so it is shown one stretch of
-- writes at a time.
CREATE OR REPLACE FUNCTION undodb._reverse_with_steps(ids bigint[], handles text[], undo_id bigint, on_conflict text,
                                                      lock_mode text)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  hidden bigint[] := ARRAY(SELECT ~id FROM unnest(ids) id);
  steps undodb.changes[] := ARRAY(SELECT c FROM undodb.changes c
                                  WHERE action = ANY (ids) AND op = 'schema' ORDER BY id DESC);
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
    skipped := skipped || undodb._rescue_step(step, undo_id);
    newer := step.id;
  END LOOP;
  PERFORM undodb._flip_changes(hidden);
  RETURN skipped;
END $$;
