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

-- Takes back these schema changes and the stretches of writes between them, newest first. Returns what it skipped.
CREATE OR REPLACE FUNCTION undodb._reverse_in_turn(plan undodb.plan, changes undodb.schema_changes[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  dropped jsonb := CASE WHEN cardinality(changes) > 1 THEN undodb._dropped_in(plan.span) END;
  stretch undodb.span := plan.span;
  waiting jsonb := '[]';
  outcome record;
  skipped jsonb := '[]';
BEGIN
  FOR n IN 1 .. cardinality(changes) + 1 LOOP
    stretch.after_id := coalesce(changes[n].id, 0);
    plan.span := stretch;
    skipped := skipped || undodb._reverse(plan);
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

-- The changes that did nothing but replace a function from which a stored column is generated.
CREATE OR REPLACE FUNCTION undodb._replaced_generators(changes undodb.schema_changes[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT id FROM unnest(changes) WHERE CASE
      WHEN jsonb_array_length(differences) = 1 AND differences @? '$[0] ? (@.before.kind == "function" && @.before.name == @.after.name)'
      THEN to_regprocedure(substr(differences -> 0 -> 'after' ->> 'name', length('function ') + 1))::oid
           IN (SELECT function_id FROM undodb._generated_by_functions()) END);
END $$;

-- Only the old function gives an old row its generated values. So where the usual order fails, that comes back first.
CREATE OR REPLACE FUNCTION undodb._reverse_with_schema_changes(plan undodb.plan) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  changes undodb.schema_changes[] := ARRAY(SELECT undodb._schema_changes_to_undo(plan.span));
  generators bigint[] := CASE WHEN cardinality(changes) > 0 THEN undodb._replaced_generators(changes) END;
  change undodb.schema_changes;
  skipped jsonb := '[]';
BEGIN
  IF coalesce(generators, '{}') = '{}' THEN
    RETURN undodb._reverse_in_turn(plan, changes);
  END IF;
  BEGIN
    RETURN undodb._reverse_in_turn(plan, changes);
  EXCEPTION WHEN SQLSTATE 'UD001' THEN
    FOR change IN SELECT * FROM unnest(changes) WHERE id = ANY (generators) LOOP
      skipped := skipped || (undodb._undo_what_can_be(plan, change, NULL, '[]')).skipped;
    END LOOP;
    RETURN skipped || undodb._reverse_in_turn(plan, ARRAY(SELECT c FROM unnest(changes) c WHERE id <> ALL (generators)));
  END;
END $$;
