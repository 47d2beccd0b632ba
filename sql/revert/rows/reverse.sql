-- The undo of rows, from top to bottom.
--
-- A plain action is replayed backwards; any other is reduced to its net effect first.
-- Either way the undo writes first and explains afterwards. Each write is a compare-and-set, and what the
-- recorder then saw must be the exact negation of the action. Only if it is not does it look for conflicts.

-- The way that works for any action. Returns what it skipped, and raises UD001 if it may not skip.
CREATE OR REPLACE FUNCTION undodb._reverse_net_effect(ids bigint[], handles text[], undo_id bigint, on_conflict text,
                                                      expects_conflicts boolean) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  maps jsonb;
  failure text;
  skipped jsonb;
BEGIN
  PERFORM undodb._create_work_tables();
  PERFORM undodb._choose_targets(ids, on_conflict = 'merge');
  maps := undodb._maps(ARRAY(
    SELECT l.id FROM undodb.layouts l JOIN unnest(undodb._layouts_in(ids)) used ON used = l.id
    WHERE undodb._partition_root(undodb._layout_table(l)) IN (SELECT relid FROM pg_temp.undodb_targets)));

  PERFORM undodb._progress('Reading the history');
  PERFORM undodb._stage(ids, maps);
  PERFORM undodb._rebase(ids, maps, on_conflict = 'merge');
  PERFORM undodb._find_moved_keys(ids, handles);

  PERFORM undodb._progress('Restoring rows');
  -- With no counters, a cascade into an unrecorded table would go unseen, so the checks come first.
  failure := CASE WHEN current_setting('track_counts')::boolean AND NOT expects_conflicts AND NOT undodb._has_conflicts()
                  THEN undodb._try_paired(ids, undo_id) ELSE '' END;
  IF failure IS NOT NULL THEN
    PERFORM undodb._progress('Looking for conflicts');
    PERFORM undodb._settle_conflicts(ids, maps, on_conflict = 'skip');
    IF failure = '' OR undodb._has_conflicts() THEN
      failure := undodb._try_paired(ids, undo_id);
    END IF;
  END IF;
  IF failure IS NOT NULL THEN
    failure := undodb._try_unpaired(ids, maps, undo_id, on_conflict = 'skip');
  END IF;
  IF failure IS NOT NULL THEN
    PERFORM undodb._raise_failure(undodb._partition_roots(ids), failure);
  END IF;

  skipped := undodb._conflict_list(ids);
  DROP TABLE pg_temp.undodb_targets, pg_temp.undodb_rows, pg_temp.undodb_conflicts;
  RETURN skipped;
EXCEPTION WHEN OTHERS THEN
  IF NOT undodb._is_rejection(SQLSTATE) THEN
    RAISE;
  END IF;
  -- Merely reading an image back runs the checks of its domains.
  PERFORM undodb._raise_failure(undodb._partition_roots(ids), undodb._old_values_rejected(SQLSTATE));
END $$;

-- The tables through which the actions' rows are written back.
CREATE OR REPLACE FUNCTION undodb._partition_roots(ids bigint[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_in(ids);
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

-- One attempt. Returns what it skipped.
CREATE OR REPLACE FUNCTION undodb._reverse(ids bigint[], handles text[], undo_id bigint, on_conflict text, lock_mode text)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  roots oid[] := undodb._partition_roots(ids);
  silenced oid[] := undodb._silenced_tables(roots);
  resume text[];
  replayed boolean;
  skipped jsonb := '[]';
BEGIN
  PERFORM undodb._progress('Locking tables');
  PERFORM undodb._lock_tables(silenced, lock_mode);
  IF undodb._partition_roots(ids) <> roots THEN  -- a migration held the lock
    RAISE lock_not_available;
  END IF;
  PERFORM undodb._require_current_definitions(roots);
  resume := undodb._suspend_user_code(silenced);
  replayed := CASE WHEN on_conflict <> 'merge' THEN undodb._replay(ids, handles, roots, undo_id) END;
  IF replayed IS NOT TRUE THEN
    skipped := undodb._reverse_net_effect(ids, handles, undo_id, on_conflict, replayed IS FALSE);
  END IF;
  PERFORM undodb._own_ddl(command) FROM unnest(resume) command;
  RETURN skipped;
END $$;

-- Tries again whenever a lock is not to be had, letting go of all its own in between. That is how an undo
-- gives way in a deadlock.
CREATE OR REPLACE FUNCTION undodb._reverse_patiently(ids bigint[], handles text[], undo_id bigint, on_conflict text)
RETURNS jsonb LANGUAGE plpgsql SET lock_timeout = 0 AS $$
DECLARE
  patience interval := undodb._policy('lock_wait')::interval;
  deadline timestamptz;
  started timestamptz;
  lock_mode text;
  needed text;
BEGIN
  LOOP
    started := clock_timestamp();
    BEGIN
      RETURN undodb._reverse_in_parts(ids, handles, undo_id, on_conflict, lock_mode);
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
      GET STACKED DIAGNOSTICS needed = PG_EXCEPTION_HINT;
      IF needed IN ('EXCLUSIVE', 'ACCESS EXCLUSIVE') THEN
        lock_mode := needed;
      ELSIF clock_timestamp() - started > '500 ms' THEN
        lock_mode := coalesce(lock_mode, 'EXCLUSIVE');  -- too much work to lose again to one busy row
      END IF;
    END;
    deadline := coalesce(deadline, clock_timestamp() + patience);
    IF clock_timestamp() >= deadline THEN
      PERFORM undodb._fail('55P03', format('Other transactions held rows or tables that the undo needs for %s. '
                                           'Nothing was changed. Try again when they have finished.', undodb._policy('lock_wait')));
    END IF;
    PERFORM pg_sleep(0.01 + random() * 0.08);
  END LOOP;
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
