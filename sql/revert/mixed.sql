-- Actions that mix schema changes with writes.

-- Why the action is irreversible, apart from its schema changes.
CREATE OR REPLACE FUNCTION undodb._reasons_beside_schema_changes(action undodb.actions) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT unnest(action.reasons) EXCEPT SELECT undodb._schema_obstacles(action.id)
$$;

-- Whether an operator can get a part of an irreversible action back, by leaving out the rest: what its schema changes
-- saved, or anything at all if only those make it irreversible.
CREATE OR REPLACE FUNCTION undodb._is_rescuable(action undodb.actions) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT NOT action.is_erased AND action.tier = 'irreversible' AND (
    EXISTS (SELECT FROM undodb.saved_rows s WHERE s.action = _is_rescuable.action.id AND loss IS NOT NULL AND rows > 0)
    OR NOT EXISTS (SELECT FROM undodb._reasons_beside_schema_changes(action)) AND EXISTS (
      SELECT FROM undodb.schema_changes c WHERE c.action = _is_rescuable.action.id
        AND (differences <> '[]' OR EXISTS (SELECT FROM undodb.row_changes r WHERE r.action = c.action))))
$$;

-- The span's schema changes, newest first, each with only the differences that are still in effect.
CREATE OR REPLACE FUNCTION undodb._schema_changes_to_undo(span undodb.span) RETURNS SETOF undodb.schema_changes
LANGUAGE plpgsql STABLE AS $$
DECLARE
  change undodb.schema_changes;
BEGIN
  FOR change IN SELECT * FROM undodb._schema_changes_in(span) ORDER BY id DESC LOOP
    change.differences := coalesce((
      SELECT differences FROM undodb.remaining_schema_changes
      WHERE (action, left_by, id) = (change.action, span.left_by[array_position(span.remainders, change.action)], change.id)), change.differences);
    RETURN NEXT change;
  END LOOP;
END $$;

-- The tables and columns that the span's schema changes dropped, as the keys of an object, each with its first such change.
CREATE OR REPLACE FUNCTION undodb._dropped_in(span undodb.span) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT coalesce(jsonb_object_agg(item ->> 'name', id), '{}') FROM undodb._schema_changes_to_undo(span), jsonb_path_query(
    differences, '$[*] ? (!exists(@.after)).before ? (@.kind == "table" || @.kind == "column")') item
$$;

-- Takes back schema changes and the stretches of writes between them, newest first. Returns what it skipped.
CREATE OR REPLACE FUNCTION undodb._reverse_with_schema_changes(plan undodb.plan) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  changes undodb.schema_changes[] := ARRAY(SELECT undodb._schema_changes_to_undo(plan.span));
  dropped jsonb := CASE WHEN cardinality(changes) > 1 THEN undodb._dropped_in(plan.span) END;
  stretch undodb.span := plan.span;
  waiting jsonb := '[]';
  outcome record;
  skipped jsonb := '[]';
BEGIN
  FOR n IN 1 .. cardinality(changes) + 1 LOOP
    stretch.after_id := coalesce(changes[n].id, 0);
    plan.span := stretch;
    IF EXISTS (SELECT FROM undodb._changes_in(stretch)) THEN
      skipped := skipped || undodb._reverse(plan);
    END IF;
    EXIT WHEN n > cardinality(changes);
    outcome := undodb._undo_what_can_be(
      plan, changes[n], (SELECT jsonb_object_agg(key, value) FROM jsonb_each(dropped) WHERE value::bigint < changes[n].id), waiting);
    skipped := skipped || outcome.skipped;
    waiting := outcome.waiting;
    stretch.before_id := changes[n].id;
  END LOOP;
  PERFORM undodb._raise_schema_conflicts(jsonb_agg(undodb._schema_conflict(command, format('%s has later values, which would be lost', command ->> 'name'))))
  FROM jsonb_array_elements(waiting) command WHERE command ->> 'kind' <> 'sequence';
  RETURN skipped;
END $$;
