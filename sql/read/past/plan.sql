-- Works out which changes lie between a moment and now, and refuses wherever the answer would be a guess.

CREATE OR REPLACE FUNCTION undodb._fail_unreadable(rel oid, why text) RETURNS void
LANGUAGE sql STABLE STRICT AS $$
  SELECT undodb._fail('UD007', format('%s cannot be read as it was then: %s. A later time may work, and '
                                      'undodb show still gives what each action changed.', rel::regclass, why))
$$;

-- The layouts that can hold the table's rows, each with the table that has its columns today.
CREATE OR REPLACE FUNCTION undodb._past_layouts(rel oid)
RETURNS TABLE (layout undodb.layouts, relid oid, joined bigint, is_dropped boolean)
LANGUAGE sql STABLE ROWS 3 AS $$
  SELECT l, coalesce(t.relid, rel), t.joined, t.relid IS NULL FROM undodb._recording_tables(rel) t JOIN undodb.layouts l USING (table_id)
$$;

-- The rows that the actions saved from those tables, by the batch.
CREATE OR REPLACE FUNCTION undodb._past_saves(rel oid, action_ids bigint[])
RETURNS TABLE (action bigint, id bigint, schema_change bigint, loss undodb.loss, layout undodb.layouts, relid oid, is_dropped boolean)
LANGUAGE sql STABLE ROWS 3 AS $$
  SELECT s.action, s.id, s.schema_change, s.loss, p.layout, p.relid, p.is_dropped
  FROM undodb.saved_rows s JOIN undodb._past_layouts(rel) p ON (p.layout).id = s.layout
  WHERE s.loss IS NOT NULL AND s.action IN (SELECT unnest(action_ids))
$$;

-- The actions from before the moment that were undone after it.
CREATE OR REPLACE FUNCTION undodb._undone_by_any(later undodb.actions[]) RETURNS bigint[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT a.id FROM unnest(later) u JOIN undodb.reversals r ON r.undo = u.handle JOIN undodb.actions a ON a.handle = r.action
               WHERE u.is_undo EXCEPT SELECT id FROM unnest(later))
$$;

-- Why the table, or a part of it, is not the one that stood at the moment. NULL if it is.
CREATE OR REPLACE FUNCTION undodb._why_another_table(rel oid, moment timestamptz, later undodb.actions[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN CASE
    WHEN EXISTS (SELECT FROM undodb._past_saves(rel, undodb._undone_by_any(later)) WHERE loss = 'drop')
      THEN 'it, or a partition of it, was in a dropped state'
    WHEN EXISTS (SELECT FROM undodb._past_saves(rel, ARRAY(SELECT id FROM unnest(later) WHERE tier <> 'reversible')) WHERE loss = 'drop')
      THEN 'an irreversible action has dropped a partition or child of it since'
    WHEN EXISTS (SELECT FROM undodb._with_ancestors(rel) a JOIN pg_partitioned_table p ON p.partdefid = a.relid
                 JOIN undodb.children c ON c.parent = undodb._table_id(p.partrelid) WHERE c.joined > undodb._id_at(moment))
      THEN 'it is a default partition, and a newer partition has taken over some of its range'
  END;
END $$;

CREATE OR REPLACE FUNCTION undodb._plan_past(rel oid, moment timestamptz) RETURNS undodb.past
LANGUAGE plpgsql STABLE AS $$
DECLARE
  later undodb.actions[];
  layout_then undodb.layouts;
  past undodb.past;
BEGIN
  PERFORM undodb._fail_unreadable(rel, undodb._why_unrecorded_since(rel, moment));
  layout_then := undodb._layout_at(rel, moment);
  past.rel := rel;
  SELECT coalesce(array_agg(id), '{}'), coalesce(array_agg(a) FILTER (WHERE is_undo OR id IN (SELECT action FROM undodb.saved_rows)), '{}')
  INTO past.actions, later FROM undodb._actions_after(moment) a;
  PERFORM undodb._fail_unreadable(rel, undodb._why_another_table(rel, moment, later));
  past.snapshot := undodb._past_snapshot(rel, moment, later);
  past.columns := undodb._columns_at(rel, layout_then, later);
  IF past.snapshot IS NULL AND undodb._may_have_migrated(rel, moment, layout_then.id) THEN
    PERFORM undodb._fail_unreadable(rel, 'its columns may have been rewritten since, which undodb cannot tell without event triggers');
  END IF;
  -- A layout is stored once, so after a change and its undo an older one is in force again.
  IF coalesce(undodb._stored_layout(undodb._signature(rel, undodb._table_id(rel))) > layout_then.id, true) THEN
    PERFORM undodb._require_readable_layout(past, layout_then, rel);
  END IF;
  RETURN past;
END $$;
