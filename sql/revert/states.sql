-- An action is in effect, undone (undone_by), or partly undone (left_by). A reversal keeps its state on both sides of an
-- undo, so that undoing the undo puts back the state along with the rows.

CREATE OR REPLACE FUNCTION undodb._has_state(action undodb.actions, is_undone boolean, left_by bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT (action.undone_by IS NOT NULL) = is_undone AND action.left_by IS NOT DISTINCT FROM left_by
$$;

-- False where it is partly undone because an undo of it is. What remains of it is then kept only as part of that undo.
CREATE OR REPLACE FUNCTION undodb._has_own_remainder(action undodb.actions) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM undodb.reversals r WHERE r.action = $1.handle AND r.left_by = $1.left_by AND r.is_direct)
$$;

-- Zero if the change cancels itself. Summed over changes, it compares two net effects.
CREATE OR REPLACE FUNCTION undodb._net_weight(old text, new text, seed bigint) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
  SELECT coalesce(undodb._weight(1, new, seed), 0)::numeric + coalesce(undodb._weight(-1, old, seed), 0)
$$;

-- What the undo has left, without the changes that come to nothing.
CREATE OR REPLACE FUNCTION undodb._settled_remainders(undo_id bigint) RETURNS undodb.span
LANGUAGE plpgsql AS $$
DECLARE
  seed bigint := undodb._random_seed();
BEGIN
  DELETE FROM undodb.remainders WHERE left_by = undo_id AND action IN (
    SELECT action FROM undodb.remainders, unnest(before, after) images (old, new) WHERE left_by = undo_id
    GROUP BY action HAVING sum(undodb._net_weight(old, new, seed # layout)) = 0);
  RETURN undodb._left_by(undo_id);
END $$;

-- Of the actions that the undo left something of, those that it left just as they were.
CREATE OR REPLACE FUNCTION undodb._untouched(earlier undodb.span, remaining undodb.span) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
  seed bigint := undodb._random_seed();
BEGIN
  RETURN ARRAY(
    SELECT unnest(undodb._actions_in(earlier))
    EXCEPT
    SELECT action FROM (SELECT *, 1 AS sign FROM undodb._changes_in(earlier) UNION ALL SELECT *, -1 FROM undodb._changes_in(remaining)) c,
         unnest(before, after) images (old, new)
    GROUP BY action HAVING sum(sign * undodb._net_weight(old, new, seed # layout)) <> 0
    EXCEPT
    SELECT action FROM undodb._schema_changes_in(earlier) c WHERE NOT EXISTS (
      SELECT FROM undodb.remaining_schema_changes r WHERE (r.action, r.left_by, r.id) = (c.action, remaining.left_by[1], c.id) AND r.is_whole));
END $$;

CREATE OR REPLACE FUNCTION undodb._set_states(undo undodb.actions, handles text[], are_undone boolean[], left_bys bigint[], is_direct boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  WITH changed AS (
    UPDATE undodb.actions a SET undone_by = CASE WHEN s.is_undone THEN _set_states.undo.handle END, left_by = s.left_by, is_open = false
    FROM unnest(handles, are_undone, left_bys) s (handle, is_undone, left_by), undodb.actions old
    WHERE a.handle = ANY (handles) AND a.handle = s.handle AND old.handle = ANY (handles) AND old.handle = a.handle
    RETURNING a.handle, s.is_undone, s.left_by, old.undone_by IS NOT NULL AS was_undone, old.left_by AS was_left_by
  )
  INSERT INTO undodb.reversals (undo, action, left_undone, left_by, was_undone, was_left_by, is_direct)
  SELECT _set_states.undo.handle, handle, is_undone, left_by, was_undone, was_left_by, _set_states.is_direct FROM changed
  ON CONFLICT ON CONSTRAINT reversals_pkey DO UPDATE SET left_undone = EXCLUDED.left_undone, left_by = EXCLUDED.left_by,
    is_direct = EXCLUDED.is_direct;
END $$;

-- Undoing an undo puts what it had undone back as it was, and so on down. A later undo may have built on it.
CREATE OR REPLACE FUNCTION undodb._put_back_states(undo undodb.actions, earlier undodb.actions, is_whole boolean, taken text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  moved_on text := (SELECT min(a.handle) FROM undodb.reversals r JOIN undodb.actions a ON a.handle = r.action
                    WHERE r.undo = earlier.handle AND NOT a.is_undo AND NOT undodb._has_state(a, r.left_undone, r.left_by)
                      AND (a.left_by = earlier.left_by OR a.left_by = _put_back_states.undo.id) IS NOT TRUE
                      AND (is_whole OR a.handle <> ALL (taken)) AND NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = a.handle));
BEGIN
  IF moved_on IS NOT NULL THEN
    PERFORM undodb._refuse('UD001', format('%s cannot be undone, because a later undo has changed how much of %s is in effect. Nothing was '
                                           'changed. Undo that later undo first.', earlier.handle, moved_on),
                           earlier.handle, format('a later undo has changed how much of %s is in effect', moved_on));
  END IF;
  PERFORM undodb._set_states(_put_back_states.undo, array_agg(action), array_agg(is_whole AND was_undone),
                             array_agg(CASE WHEN is_whole THEN was_left_by ELSE _put_back_states.undo.id END), false)
  FROM undodb.reversals r WHERE r.undo = earlier.handle AND (is_whole OR r.action <> ALL (taken))
    AND NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = r.action);
END $$;

-- Marks the actions by what the undo left of each. Returns those that it took back, wholly or in part.
CREATE OR REPLACE FUNCTION undodb._mark(plan undodb.plan, undo undodb.actions, handles text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  remaining undodb.span := undodb._settled_remainders(undo.id);
  -- Something always remains of an irreversible action whose tables were rescued.
  unfinished undodb.span := undodb._span_of(plan, ARRAY(
    SELECT handle FROM undodb.actions a WHERE handle = ANY (handles)
      AND (id IN (SELECT unnest(remaining.remainders)) OR CASE WHEN tier = 'irreversible' THEN undodb._is_beyond_the_log(a) END)));
  unfinished_ids bigint[] := undodb._actions_in(unfinished);
  untouched bigint[] := CASE WHEN unfinished_ids <> '{}' THEN undodb._untouched(unfinished, remaining) ELSE '{}' END;
  taken text[] := ARRAY(SELECT handle FROM undodb.actions WHERE handle = ANY (handles) AND id NOT IN (SELECT unnest(untouched)));
  earlier undodb.actions;
BEGIN
  IF untouched <> '{}' THEN
    DELETE FROM undodb.remainders WHERE action = ANY (untouched) AND left_by = undo.id;
    DELETE FROM undodb.remaining_schema_changes WHERE action = ANY (untouched) AND left_by = undo.id;
  END IF;
  IF undodb._has_an_undo(taken) THEN
    FOREACH earlier IN ARRAY ARRAY(SELECT a FROM undodb.actions a WHERE handle = ANY (taken) AND is_undo ORDER BY created_at DESC) LOOP
      PERFORM undodb._put_back_states(undo, earlier, earlier.id <> ALL (unfinished_ids), taken);
    END LOOP;
  END IF;
  -- A rewind of a part leaves the rest of each whole action. That is what remains of it only if no other undo has a share in it.
  PERFORM undodb._set_states(undo, array_agg(handle), array_agg(is_whole), array_agg(CASE WHEN NOT is_whole THEN undo.id END), is_direct)
  FROM undodb.actions a, LATERAL (SELECT a.id NOT IN (SELECT unnest(unfinished_ids))) w (is_whole), LATERAL (
    SELECT is_whole OR plan.moment IS NULL OR a.left_by IS NULL AND NOT EXISTS (
      SELECT FROM undodb.reversals r WHERE r.undo = a.handle AND r.action = ANY (taken))) d (is_direct)
  WHERE a.handle = ANY (taken) AND a.undone_by IS NULL GROUP BY is_direct;
  UPDATE undodb.actions SET is_open = false WHERE handle = undo.handle;
  RETURN taken;
END $$;
