-- Where the recorder cannot see everything, the write goes through and its action is marked irreversible.

-- A query on the catalog sees the transaction's snapshot, while the write used the newest definition.
CREATE OR REPLACE FUNCTION undodb._catalog_may_be_stale(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT undodb._keeps_one_snapshot()
     AND (NOT EXISTS (SELECT FROM pg_class WHERE oid = rel AND xmax = 0)
          OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = rel AND NOT xmax = 0))
$$;

-- has_column_privilege looks at the newest definition, and gives NULL for a column that is not there.
CREATE OR REPLACE FUNCTION undodb._columns_changed_unseen(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT undodb._catalog_may_be_stale(rel) AND EXISTS (
    SELECT FROM generate_series(1, 1600) n
    LEFT JOIN pg_attribute a ON a.attrelid = rel AND a.attnum = n AND NOT a.attisdropped
    WHERE (has_column_privilege(rel, n::int2, 'SELECT') IS NULL) <> (a.attnum IS NULL))
$$;

-- Tables that a foreign key's action can change when this table's rows do, and that do not record everyone.
CREATE OR REPLACE FUNCTION undodb._unrecorded_cascades(rel oid) RETURNS SETOF oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT child FROM (
    SELECT DISTINCT t.tgconstrrelid FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
    WHERE t.tgrelid = ANY (ARRAY(SELECT undodb._with_partitions(rel))) AND p.proname ~ '^RI_FKey_(cascade|setnull|setdefault)_'
    OFFSET 0) children (child)  -- keeps the planner from asking the slow questions about every trigger
  WHERE (NOT undodb._is_recorded(child) OR (undodb._is_agents_only(child) AND NOT undodb._is_agents_only(rel)))
    AND NOT undodb._is_allowed_table(child);
END $$;

-- The layout for a write that no plan could vouch for, once the write's blind spots have been marked.
CREATE OR REPLACE FUNCTION undodb._checked_layout(rel oid, table_id uuid, op text, per_statement boolean) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
  child oid;
  action undodb.actions;
BEGIN
  IF undodb._keeps_one_snapshot() THEN
    IF undodb._columns_changed_unseen(rel) THEN
      PERFORM undodb._mark_missed(rel, format('the columns of %s changed after this transaction began', rel::regclass));
    END IF;
  END IF;
  -- A partition that kept its row triggers has its rows recorded by its parent as well.
  IF NOT per_statement AND op <> 'truncate' AND pg_partition_root(rel) IS NOT NULL THEN
    IF NOT undodb._is_recorded(rel) THEN
      PERFORM undodb._mark_missed(rel, format('%s has become a partition; run undodb install', rel::regclass));
    END IF;
  END IF;
  IF op IN ('update', 'delete') THEN
    -- An undo writes to ONLY the parent.
    IF (CASE WHEN per_statement AND undodb._has_children(rel) THEN NOT (undodb._open_action()).is_undo END) THEN
      PERFORM undodb._mark_missed(rel, format('%s has gained inheritance children; run undodb install', rel::regclass));
    END IF;
    FOR child IN SELECT * FROM undodb._unrecorded_cascades(rel) LOOP
      action := undodb._open_action();
      -- The counters may include earlier statements. The wrapper and undo compare them exactly instead.
      CONTINUE WHEN action.is_undo OR (action.via_gate AND NOT action.is_agent_role);
      CONTINUE WHEN undodb._is_announced(action) AND undodb._is_recorded(child);  -- an agents-only table records it
      IF EXISTS (SELECT FROM undodb._with_partitions(child) part
                 WHERE part IN (SELECT undodb._write_locked_tables())
                   AND (pg_stat_get_xact_tuples_deleted(part) + pg_stat_get_xact_tuples_updated(part) > 0
                        OR NOT current_setting('track_counts')::boolean)) THEN
        PERFORM undodb._mark_irreversible(format('a foreign key changed rows of %s, which is not recorded', child::regclass));
      END IF;
    END LOOP;
  END IF;
  RETURN undodb._layout(rel, table_id);
END $$;
