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
  -- A transaction goes whole or not at all, or its handle would undo only a part of it.
  locked := ARRAY(
    SELECT handle FROM undodb.actions WHERE transaction = ANY (ARRAY(
      SELECT transaction FROM undodb.actions oldest
      WHERE created_at < cutoff AND step = (SELECT min(step) FROM undodb.actions WHERE transaction = oldest.transaction)
        AND NOT EXISTS (SELECT FROM undodb.actions young WHERE young.transaction = oldest.transaction AND young.created_at >= cutoff)
      ORDER BY created_at LIMIT greatest(batch_size, 1) FOR UPDATE SKIP LOCKED))
    FOR UPDATE SKIP LOCKED);
  WITH gone AS (
    DELETE FROM undodb.actions WHERE transaction = ANY (ARRAY(
      SELECT transaction FROM undodb.actions a WHERE transaction = ANY (ARRAY(SELECT transaction FROM undodb.actions WHERE handle = ANY (locked)))
      GROUP BY transaction HAVING bool_and(handle IN (SELECT unnest(locked)))))
    RETURNING id, handle
  ), gone_changes AS (
    DELETE FROM undodb.changes WHERE action = ANY (ARRAY(SELECT id FROM gone))
  ), gone_reversals AS (
    DELETE FROM undodb.reversals WHERE undo = ANY (ARRAY(SELECT handle FROM gone))
  )
  SELECT count(*) INTO purged FROM gone;
  DELETE FROM undodb.approvals WHERE id = ANY (ARRAY(
    SELECT id FROM undodb.approvals WHERE created_at < cutoff AND (expires_at < clock_timestamp() OR status = 'used')
    FOR UPDATE SKIP LOCKED));
  RETURN purged;
END $$;
