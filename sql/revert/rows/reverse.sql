-- The undo of rows, from top to bottom.
--
-- A plain action is replayed backwards; any other is reduced to its net effect first.
-- Either way the undo writes first and explains afterwards. Each write is a compare-and-set, and what the
-- recorder then saw must be the exact negation of the action. Only if it is not does it look for conflicts.

-- The way that works for any action. Returns what it skipped, and raises UD001 if it may not skip.
CREATE OR REPLACE FUNCTION undodb._reverse_net_effect(plan undodb.plan, expects_conflicts boolean) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  span undodb.span := plan.span;
  maps jsonb;
  failure text;
  skipped jsonb;
BEGIN
  PERFORM undodb._create_work_tables();
  PERFORM undodb._choose_targets(plan);
  maps := undodb._maps(ARRAY(
    SELECT l.id FROM undodb.layouts l JOIN unnest(undodb._layouts_in(span)) used ON used = l.id
    WHERE undodb._partition_root(undodb._layout_table(l)) IN (SELECT relid FROM pg_temp.undodb_targets)));

  PERFORM undodb._progress('Reading the history');
  PERFORM undodb._stage(span, maps);
  PERFORM undodb._follow_chains(plan, maps, relid, rules) FROM pg_temp.undodb_targets;
  PERFORM undodb._rebase(plan, maps);
  PERFORM undodb._find_silent_conflicts(plan);

  PERFORM undodb._progress('Restoring rows');
  -- With no counters, a cascade into an unrecorded table would go unseen, so the checks come first.
  failure := CASE WHEN current_setting('track_counts')::boolean AND NOT expects_conflicts AND NOT undodb._has_conflicts()
                  THEN undodb._try_paired(plan) ELSE '' END;
  IF failure IS NOT NULL THEN
    PERFORM undodb._progress('Looking for conflicts');
    PERFORM undodb._settle_conflicts(plan, maps);
    IF failure = '' OR undodb._has_conflicts() THEN
      failure := undodb._try_paired(plan);
    END IF;
  END IF;
  IF failure IS NOT NULL THEN
    failure := undodb._try_unpaired(plan, maps);
  END IF;
  IF failure IS NOT NULL THEN
    PERFORM undodb._raise_failure(undodb._partition_roots(span), failure);
  END IF;

  skipped := undodb._conflict_list(plan);
  PERFORM undodb._leave_links(plan, maps);
  PERFORM undodb._leave_other_tables(plan, ARRAY(SELECT layout FROM jsonb_to_recordset(maps) m (layout bigint))) WHERE skipped <> '[]';
  DROP TABLE pg_temp.undodb_targets, pg_temp.undodb_rows, pg_temp.undodb_links, pg_temp.undodb_conflicts;
  RETURN skipped;
EXCEPTION WHEN OTHERS THEN
  IF NOT undodb._is_rejection(SQLSTATE) THEN
    RAISE;
  END IF;
  -- Merely reading an image back runs the checks of its domains.
  PERFORM undodb._raise_failure(undodb._partition_roots(span), undodb._old_values_rejected(SQLSTATE));
END $$;

-- The tables through which the actions' rows are written back.
CREATE OR REPLACE FUNCTION undodb._partition_roots(span undodb.span) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_in(span);
BEGIN
  RETURN array_remove(ARRAY(SELECT DISTINCT undodb._partition_root(undodb._layout_table(l)) FROM undodb.layouts l
                            WHERE l.id = ANY (layout_ids)), NULL);
END $$;

-- Above READ COMMITTED the undo reads the catalog as it was, and would write to the tables as they are.
CREATE OR REPLACE FUNCTION undodb._require_current_definitions(roots oid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  changed regclass;
BEGIN
  IF NOT undodb._keeps_one_snapshot() THEN
    RETURN;
  END IF;
  SELECT root INTO changed FROM unnest(roots) root, undodb._with_partitions(root) part
  WHERE (SELECT nullif(relfilenode, 0) FROM pg_class WHERE oid = part) <> pg_relation_filenode(part)
     OR undodb._columns_changed_unseen(part);
  IF FOUND THEN
    PERFORM undodb._fail('40001', format('%s was altered or rewritten after this transaction began. Nothing was changed. '
                                         'Try again in a new transaction.', changed));
  END IF;
END $$;

-- A replay takes back whole rows, and knows nothing of what a newer part of the undo has skipped.
CREATE OR REPLACE FUNCTION undodb._may_replay(plan undodb.plan) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT num_nonnulls((plan.selection).columns, (plan.selection).row_key) = 0
     AND NOT (undodb._skips(plan) AND (undodb._left_by(plan.undo)).remainders <> '{}')
$$;

-- One attempt at a stretch of writes. Returns what it skipped.
CREATE OR REPLACE FUNCTION undodb._reverse(plan undodb.plan) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  span undodb.span := plan.span;
BEGIN
  IF (plan.selection).table_id IS NOT NULL THEN
    span.layouts := undodb._selected_layouts(plan.selection);
    PERFORM undodb._leave_other_tables(plan, span.layouts);
    plan.span := span;
  END IF;
  RETURN CASE WHEN EXISTS (SELECT FROM undodb._changes_in(span)) THEN undodb._reverse_tables(plan) ELSE '[]' END;
END $$;

CREATE OR REPLACE FUNCTION undodb._reverse_tables(plan undodb.plan, may_use_replica_mode boolean DEFAULT true) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  roots oid[] := undodb._partition_roots(plan.span);
  own undodb.span := undodb._next_writes(plan.undo);
  silencing jsonb := undodb._silencing(plan.span, roots);
  in_replica_mode boolean := may_use_replica_mode AND undodb._suits_replica_mode(plan.span, roots, silencing);
  resume text[];
  replayed boolean;
  skipped jsonb := '[]';
BEGIN
  PERFORM undodb._progress('Locking tables');
  resume := undodb._lock_and_silence(plan.span, roots, silencing, plan.lock_mode, in_replica_mode);
  replayed := CASE WHEN undodb._may_replay(plan) THEN undodb._replay(plan, roots) END;
  IF replayed IS NOT TRUE THEN
    resume := undodb._lift_domain_checks(plan, roots) || resume;
    skipped := undodb._reverse_net_effect(plan, replayed IS FALSE AND NOT undodb._merges(plan));
  END IF;
  PERFORM undodb._verify_unchecked_writes(own) WHERE in_replica_mode;
  PERFORM undodb._own_ddl(command) FROM unnest(resume) command;
  RETURN skipped;
EXCEPTION WHEN SQLSTATE 'UDX20' THEN
  RETURN undodb._reverse_tables(plan, false);
END $$;

-- Moves each sequence that a TRUNCATE restarted up to where it was. No rollback takes this back, so it is last.
CREATE OR REPLACE FUNCTION undodb._advance_sequences(ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM undodb.changes WHERE action = ANY (ids) AND detail IS NOT NULL) THEN
    RETURN;
  END IF;
  PERFORM setval(s.sequence_id, least(greatest(wanted - q.seqincrement, q.seqmin), q.seqmax)::bigint)
  FROM undodb.changes c JOIN undodb.layouts l ON l.id = c.layout,
       undodb._layout_table(l) rel, undodb._column_pairs(l, rel) p,
       LATERAL (SELECT (c.detail -> 'sequences' -> (p.old ->> 'number'))::numeric) saved (wanted),
       undodb._owned_sequences(rel) s JOIN pg_sequence q ON q.seqrelid = s.sequence_id
  WHERE c.action = ANY (ids) AND c.detail ? 'sequences' AND s.column_number = (p.new -> 'number')::int
    AND CASE WHEN s.column_number = (p.new -> 'number')::int
             THEN (wanted - undodb._sequence_position(s.sequence_id)) * q.seqincrement > 0 END;
END $$;
