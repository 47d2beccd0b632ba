-- Dropping history that is past its retention, or past its undo window while the history is too large.

-- A call that is still to be sent or compensated, or whose outcome nobody knows.
CREATE OR REPLACE FUNCTION undodb._is_outstanding(call undodb.tool_calls) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT call.state IN ('held', 'running', 'unknown', 'compensating')
$$;

-- A task goes before its actions, so its handle never undoes only a part of it.
CREATE OR REPLACE FUNCTION undodb._purge_tasks(cutoff timestamptz, batch_size int) RETURNS bigint
LANGUAGE sql AS $$
  WITH gone AS (
    DELETE FROM undodb.task_runs WHERE handle = ANY (ARRAY(
      SELECT t.handle FROM undodb.task_runs t
      WHERE t.ended_at < cutoff AND (undodb._task_progress(t.handle)).state <> 'needs_attention'
        AND NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.task = t.handle AND undodb._is_outstanding(c))
      ORDER BY t.ended_at LIMIT batch_size FOR UPDATE SKIP LOCKED))
    RETURNING handle
  ), gone_calls AS (
    DELETE FROM undodb.task_calls WHERE task = ANY (ARRAY(SELECT handle FROM gone))
  )
  SELECT count(*) FROM gone
$$;

-- Whether a task or an outstanding call still needs the action.
CREATE OR REPLACE FUNCTION undodb._is_in_use(action undodb.actions) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT (action.task IS NOT NULL AND EXISTS (SELECT FROM undodb.task_runs t WHERE t.handle = action.task))
      OR (action.tier <> 'reversible' AND EXISTS (
        SELECT FROM undodb.tool_calls c WHERE c.handle = action.handle AND undodb._is_outstanding(c)))
$$;

-- All that began before "cutoff" may go, and up to "size_cutoff" what has expired.
CREATE OR REPLACE FUNCTION undodb._may_go(action undodb.actions, cutoff timestamptz, size_cutoff timestamptz, undo_window interval)
RETURNS boolean LANGUAGE sql STABLE AS $$
  SELECT (action.created_at < cutoff
          OR (action.created_at <= size_cutoff AND coalesce(action.undo_until, action.created_at + undo_window) < now()))
     AND NOT undodb._is_in_use(action)
$$;

-- The first actions of the oldest transactions that may go. One goes whole or not at all, or its handle would undo
-- only a part of it.
CREATE OR REPLACE FUNCTION undodb._purgeable(cutoff timestamptz, size_cutoff timestamptz, batch_size int)
RETURNS SETOF undodb.actions LANGUAGE plpgsql AS $$
DECLARE
  undo_window interval := undodb._policy('undo_window');
BEGIN
  RETURN QUERY
  SELECT * FROM undodb.actions oldest
  WHERE created_at <= greatest(cutoff, size_cutoff) AND undodb._may_go(oldest, cutoff, size_cutoff, undo_window)
    AND ordinal = (SELECT min(ordinal) FROM undodb.actions WHERE transaction = oldest.transaction)
    AND NOT EXISTS (SELECT FROM undodb.actions other
                    WHERE other.transaction = oldest.transaction AND NOT undodb._may_go(other, cutoff, size_cutoff, undo_window))
  ORDER BY created_at LIMIT batch_size FOR UPDATE SKIP LOCKED;
END $$;

-- How far into the expired actions a batch must go to free this much. If they do not suffice, all the way.
CREATE OR REPLACE FUNCTION undodb._size_cutoff(excess bigint, batch_size int) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
  oldest record;
BEGIN
  IF excess <= 0 THEN
    RETURN '-infinity';
  END IF;
  FOR oldest IN
    SELECT max(a.created_at) AS ended_at, sum(undodb._action_bytes(a)) AS bytes
    FROM undodb._purgeable('-infinity', now(), batch_size) p JOIN undodb.actions a USING (transaction)
    GROUP BY transaction, p.created_at ORDER BY p.created_at
  LOOP
    excess := excess - oldest.bytes;
    IF excess <= 0 THEN
      RETURN oldest.ended_at;
    END IF;
  END LOOP;
  RETURN now();
END $$;

-- Returns how many there were.
CREATE OR REPLACE FUNCTION undodb._delete_actions(handles text[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
  ids bigint[];
  action_ids bigint[];
  value_ids uuid[];
BEGIN
  PERFORM undodb._note_purge(handles);
  WITH gone AS (DELETE FROM undodb.actions WHERE handle = ANY (handles) RETURNING id) SELECT ARRAY(TABLE gone) INTO ids;
  WITH gone AS (DELETE FROM undodb.changes WHERE action = ANY (ids) RETURNING action, large_values)
  SELECT array_agg(action), array_agg(value) INTO action_ids, value_ids FROM gone, unnest(large_values) value;
  PERFORM undodb._release_values(action_ids, value_ids);
  DELETE FROM undodb.schema_changes WHERE action = ANY (ids);
  DELETE FROM undodb.saved_rows WHERE action = ANY (ids);
  DELETE FROM undodb.remainders WHERE action = ANY (ids);
  DELETE FROM undodb.remaining_schema_changes WHERE action = ANY (ids);
  DELETE FROM undodb.tool_calls WHERE handle = ANY (handles);
  DELETE FROM undodb.reversals WHERE undo = ANY (handles);
  RETURN cardinality(ids);
END $$;

-- Leaves a transaction of which another session has locked some action.
CREATE OR REPLACE FUNCTION undodb._purge_transactions(transactions text[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
  locked text[] := ARRAY(SELECT handle FROM undodb.actions WHERE transaction = ANY (transactions) FOR UPDATE SKIP LOCKED);
BEGIN
  RETURN undodb._delete_actions(ARRAY(
    SELECT unnest(array_agg(handle)) FROM undodb.actions WHERE transaction = ANY (transactions)
    GROUP BY transaction HAVING bool_and(handle IN (SELECT unnest(locked)))));
END $$;

CREATE OR REPLACE FUNCTION undodb._purge_leftovers(cutoff timestamptz) RETURNS void
LANGUAGE sql AS $$
  DELETE FROM undodb.approvals WHERE id = ANY (ARRAY(
    SELECT id FROM undodb.approvals WHERE created_at < cutoff AND (expires_at < clock_timestamp() OR status = 'used')
    FOR UPDATE SKIP LOCKED));
  DELETE FROM undodb.idempotency_keys WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM undodb.idempotency_keys WHERE created_at < cutoff FOR UPDATE SKIP LOCKED));
  DELETE FROM undodb.leases WHERE id = ANY (ARRAY(
    SELECT id FROM undodb.leases WHERE expires_at < clock_timestamp() - interval '1 day' FOR UPDATE SKIP LOCKED));
$$;

-- Drops one batch of history, and returns how many actions went. Call it until it returns 0, committing in between.
-- It locks only old history, so no writer waits for it.
CREATE OR REPLACE FUNCTION undodb.purge(batch_size int DEFAULT 1000) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  cutoff timestamptz := clock_timestamp() - undodb._policy('retention')::interval;
  expired_before timestamptz := now() - undodb._policy('undo_window')::interval;
  excess bigint;
  size_cutoff timestamptz;
  purged_tasks bigint;
  purged bigint;
BEGIN
  PERFORM undodb._require_operator('purge history');
  batch_size := greatest(batch_size, 1);
  excess := undodb._history_excess();
  LOOP
    size_cutoff := undodb._size_cutoff(excess, batch_size);
    purged_tasks := undodb._purge_tasks(greatest(cutoff, least(size_cutoff, expired_before)), batch_size);
    IF purged_tasks > 0 THEN
      size_cutoff := undodb._size_cutoff(excess, batch_size);  -- their actions may be older still
    END IF;
    purged := undodb._purge_transactions(ARRAY(SELECT transaction FROM undodb._purgeable(cutoff, size_cutoff, batch_size)));
    EXIT WHEN purged > 0 OR purged_tasks = 0;  -- a batch of tasks with no actions must not pass for the end
  END LOOP;
  PERFORM undodb._purge_leftovers(cutoff);
  PERFORM undodb._delete_unused_values(ARRAY(SELECT id FROM undodb.large_values WHERE action IS NULL)) WHERE purged = 0;
  RETURN purged;
END $$;
