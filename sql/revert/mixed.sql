-- Actions that mix schema changes with writes.

-- Why the action is irreversible, apart from its steps.
CREATE OR REPLACE FUNCTION undodb._reasons_beside_steps(action undodb.actions) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT unnest(action.reasons)
  EXCEPT SELECT jsonb_array_elements_text(detail -> 'obstacles') FROM undodb.schema_changes c
         WHERE c.action = _reasons_beside_steps.action.id AND NOT is_noted
$$;

-- Whether all that makes the action irreversible is known to lie in some of its steps, or in writes that it kept from
-- the recorder. Leaving those out, an operator can still get a dropped table back.
CREATE OR REPLACE FUNCTION undodb._is_rescuable(action undodb.actions) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT NOT action.is_erased AND action.tier = 'irreversible'
     AND EXISTS (SELECT FROM undodb.saved_rows c
                 WHERE c.action = _is_rescuable.action.id AND loss IS NOT NULL AND rows > 0)
     AND NOT EXISTS (SELECT FROM undodb._reasons_beside_steps(action) reason
                     WHERE NOT starts_with(reason, undodb._switched_off_reason('')))
$$;

-- A step with only caveats is undone as nearly as it can be. One with other obstacles is left as it is, unless it
-- dropped tables: those that were not saved come back empty.
CREATE OR REPLACE FUNCTION undodb._rescue_step(plan undodb.plan, step undodb.schema_changes) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  differences jsonb := step.detail -> 'differences';
BEGIN
  IF coalesce(step.detail -> 'obstacles', '[]') = '[]' THEN
    PERFORM undodb._undo_step(step, plan.undo);
    RETURN '[]';
  END IF;
  -- An invalid index is left out, since it usually cannot be built.
  differences := (
    SELECT coalesce(jsonb_agg(d ORDER BY n), '[]') FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n)
    WHERE (d -> 'before' -> 'oid' IN (SELECT before -> 'oid' FROM undodb._each_difference(differences)
                                      WHERE kind = 'index' AND before ? 'caveat')) IS NOT TRUE);
  step.detail := jsonb_set(step.detail, '{differences}', differences);
  IF step.detail -> 'caveats' @> (step.detail -> 'obstacles') THEN
    PERFORM undodb._undo_step(step, plan.undo);
  ELSIF step.detail -> 'altered' = '[]'
     AND EXISTS (SELECT FROM undodb._each_difference(differences) WHERE kind = 'table' AND after IS NULL) THEN
    step.detail := jsonb_set(step.detail, '{differences}', (
      SELECT jsonb_agg(differences -> (n::int - 1) ORDER BY n) FROM undodb._each_difference(differences)
      WHERE coalesce(main, part) ? 'make' AND (part ? 'make' OR part @> '{"is_derived": true}')));
    PERFORM undodb._undo_step(step, plan.undo);
  ELSE
    PERFORM undodb._leave_schema_change(plan, step, true);
  END IF;
  RETURN (SELECT jsonb_agg(jsonb_build_object('reason', obstacle))
          FROM jsonb_array_elements(step.detail -> 'obstacles') obstacle);
END $$;

-- Takes back schema changes and the stretches of writes between them, newest first. Returns what it skipped.
CREATE OR REPLACE FUNCTION undodb._reverse_with_steps(plan undodb.plan) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  steps undodb.schema_changes[] := ARRAY(SELECT c FROM undodb._schema_changes_in(plan.span) c ORDER BY id DESC);
  stretch undodb.span := plan.span;
  skipped jsonb := '[]';
BEGIN
  FOR n IN 1 .. cardinality(steps) + 1 LOOP
    stretch.after_id := coalesce(steps[n].id, 0);
    plan.span := stretch;
    IF EXISTS (SELECT FROM undodb._changes_in(stretch)) THEN
      skipped := skipped || undodb._reverse(plan);
    END IF;
    EXIT WHEN n > cardinality(steps);
    skipped := skipped || undodb._rescue_step(plan, steps[n]);
    stretch.before_id := steps[n].id;
  END LOOP;
  RETURN skipped;
END $$;
