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

CREATE OR REPLACE FUNCTION undodb._must_stay(action undodb.actions, cutoff timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT action.created_at >= cutoff
      OR (action.task IS NOT NULL AND EXISTS (SELECT FROM undodb.task_runs t WHERE t.handle = action.task))
      OR (action.tier <> 'reversible' AND EXISTS (
        SELECT FROM undodb.tool_calls c WHERE c.handle = action.handle AND undodb._is_outstanding(c)))
$$;

-- Drops one batch of history that is past its retention, and returns how many actions went. Call it until
-- it returns 0, committing in between. It locks only old history, so no writer waits for it.
CREATE OR REPLACE FUNCTION undodb.purge(batch_size int DEFAULT 1000) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  cutoff timestamptz := clock_timestamp() - undodb._policy('retention')::interval;
  locked text[];
  purged bigint;
BEGIN
  PERFORM undodb._require_operator('purge history');
  -- A batch of tasks with no actions must not pass for the end.
  WHILE undodb._purge_tasks(cutoff, greatest(batch_size, 1)) > 0 LOOP
    EXIT WHEN EXISTS (SELECT FROM undodb.actions a WHERE a.created_at < cutoff AND NOT undodb._must_stay(a, cutoff));
  END LOOP;
  -- A transaction goes whole or not at all, or its handle would undo only a part of it.
  locked := ARRAY(
    SELECT handle FROM undodb.actions WHERE transaction = ANY (ARRAY(
      SELECT transaction FROM undodb.actions oldest
      WHERE created_at < cutoff AND ordinal = (SELECT min(ordinal) FROM undodb.actions WHERE transaction = oldest.transaction)
        AND NOT EXISTS (SELECT FROM undodb.actions young WHERE young.transaction = oldest.transaction AND undodb._must_stay(young, cutoff))
      ORDER BY created_at LIMIT greatest(batch_size, 1) FOR UPDATE SKIP LOCKED))
    FOR UPDATE SKIP LOCKED);
  WITH gone AS (
    DELETE FROM undodb.actions WHERE transaction = ANY (ARRAY(
      SELECT transaction FROM undodb.actions a WHERE transaction = ANY (ARRAY(SELECT transaction FROM undodb.actions WHERE handle = ANY (locked)))
      GROUP BY transaction HAVING bool_and(handle IN (SELECT unnest(locked)))))
    RETURNING id, handle
  ), gone_changes AS (
    DELETE FROM undodb.changes WHERE action = ANY (ARRAY(SELECT id FROM gone))
  ), gone_schema_changes AS (
    DELETE FROM undodb.schema_changes WHERE action = ANY (ARRAY(SELECT id FROM gone))
  ), gone_saved_rows AS (
    DELETE FROM undodb.saved_rows WHERE action = ANY (ARRAY(SELECT id FROM gone))
  ), gone_remainders AS (
    DELETE FROM undodb.remainders WHERE action = ANY (ARRAY(SELECT id FROM gone))
  ), gone_remaining_schema_changes AS (
    DELETE FROM undodb.remaining_schema_changes WHERE action = ANY (ARRAY(SELECT id FROM gone))
  ), gone_calls AS (
    DELETE FROM undodb.tool_calls WHERE handle = ANY (ARRAY(SELECT handle FROM gone))
  ), gone_reversals AS (
    DELETE FROM undodb.reversals WHERE undo = ANY (ARRAY(SELECT handle FROM gone))
  )
  SELECT count(*) INTO purged FROM gone;
  DELETE FROM undodb.approvals WHERE id = ANY (ARRAY(
    SELECT id FROM undodb.approvals WHERE created_at < cutoff AND (expires_at < clock_timestamp() OR status = 'used')
    FOR UPDATE SKIP LOCKED));
  DELETE FROM undodb.idempotency_keys WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM undodb.idempotency_keys WHERE created_at < cutoff FOR UPDATE SKIP LOCKED));
  DELETE FROM undodb.leases WHERE id = ANY (ARRAY(
    SELECT id FROM undodb.leases WHERE expires_at < clock_timestamp() - interval '1 day' FOR UPDATE SKIP LOCKED));
  RETURN purged;
END $$;
