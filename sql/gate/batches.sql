-- A procedure that commits as it goes. It cannot be tried, so it is judged beforehand by the size of its tables. Its
-- transactions are recorded one by one, and afterwards become the actions of a single transaction, with one handle.
--
-- They are told from other sessions' by a passing application_name, which a pooler carries from one to the next.

-- {concerns} if a person must approve, or else what _finish_batches needs.
CREATE OR REPLACE FUNCTION undodb._begin_batches(actor_name text, overwritten oid[], is_approved boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  max_rows bigint := undodb._policy('max_rows');
  application text := current_setting('application_name');
  large text;
BEGIN
  PERFORM undodb._require_unpaused(undodb._checked_actor(actor_name));
  SELECT string_agg(rel::regclass::text, ', ' ORDER BY rel) INTO large
  FROM unnest(overwritten) rel, undodb._rows_before(rel, '[0, 0, 0]') size
  WHERE NOT is_approved HAVING sum(coalesce(size, max_rows + 1)) > max_rows;
  IF large IS NOT NULL THEN
    RETURN jsonb_build_object('concerns', ARRAY[format(
      'it commits as it goes, so it cannot be tried, and it may overwrite more rows of %s than max_rows, which is %s', large, max_rows)]);
  END IF;
  RETURN jsonb_build_object('since', clock_timestamp(), 'application', application,
                            'mark', set_config('application_name', 'undodb batches ' || gen_random_uuid(), false));
END $$;

-- Returns how many actions this transaction has taken over.
CREATE OR REPLACE FUNCTION undodb._gather_batches(begun jsonb, actor_name text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
  gathered bigint;
BEGIN
  UPDATE undodb.actions a
  SET transaction = undodb._transaction_handle(), ordinal = batch.ordinal, actor = coalesce(actor_name, a.actor),
      application = begun ->> 'application', via_gate = true, is_open = false,
      row_counts = (SELECT jsonb_object_agg(name, counts) FROM (
        SELECT l.relid::regclass::text, ARRAY[coalesce(sum(rows) FILTER (WHERE op = 'insert'), 0),
                                              coalesce(sum(rows) FILTER (WHERE op = 'update'), 0),
                                              coalesce(sum(rows) FILTER (WHERE op IN ('delete', 'truncate')), 0)]
        FROM undodb.row_changes c JOIN undodb.layouts l ON l.id = c.layout WHERE c.action = a.id GROUP BY 1) tables (name, counts))
  FROM (SELECT handle, row_number() OVER (ORDER BY created_at) AS ordinal FROM undodb.reachable_actions
        WHERE created_at >= (begun ->> 'since')::timestamptz AND application = begun ->> 'mark'
          AND starts_with(application, 'undodb batches ') AND db_user = session_user::text COLLATE "default") batch
  WHERE a.handle = batch.handle;
  GET DIAGNOSTICS gathered = ROW_COUNT;
  RETURN gathered;
END $$;

-- The verdict on the transaction's actions together.
CREATE OR REPLACE FUNCTION undodb._batches_verdict(last undodb.actions) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  WITH batches AS (SELECT * FROM undodb.actions WHERE transaction = last.transaction),
  tables AS (SELECT key, ARRAY[sum((value -> 0)::bigint), sum((value -> 1)::bigint), sum((value -> 2)::bigint)] AS counts
             FROM batches, jsonb_each(row_counts) GROUP BY key)
  SELECT jsonb_build_object(
    'handle', last.transaction, 'transaction', last.transaction, 'last_action', last.handle,
    'tier', CASE WHEN bool_and(tier = 'reversible') THEN 'reversible' ELSE 'irreversible' END,
    'undo_until', CASE WHEN bool_and(tier = 'reversible') THEN min(undo_until) END,
    'reasons', ARRAY(SELECT DISTINCT unnest(reasons) FROM batches),
    'effects', (SELECT jsonb_object_agg(key, counts) FROM tables),
    'overwritten', (SELECT coalesce(sum(counts[2] + counts[3]), 0) FROM tables))
  FROM batches
$$;

-- "options" are those of _begin_write. NULL if nothing changed.
CREATE OR REPLACE FUNCTION undodb._finish_batches(begun jsonb, actor_name text, options jsonb) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
DECLARE
  verdict jsonb;
BEGIN
  PERFORM set_config('application_name', begun ->> 'application', false);
  IF undodb._gather_batches(begun, undodb._checked_actor(actor_name)) > 0 THEN
    verdict := undodb._batches_verdict(undodb._latest_action());
    PERFORM undodb._use_approval(options ->> 'approval', options -> 'call') WHERE options ? 'approval';
    PERFORM undodb._join_task(options ->> 'task', options ->> 'task_lease') WHERE options ? 'task';
    UPDATE undodb.actions a
    SET task = last.task, approval = last.approval, approved_by = last.approved_by,
        overwritten = CASE WHEN last.approval IS NULL THEN last.overwritten + (verdict -> 'overwritten')::bigint ELSE 0 END
    FROM undodb._latest_action() last WHERE a.transaction = last.transaction;
  END IF;
  PERFORM undodb._claim_key(options ->> 'key', options ->> 'digest') WHERE options ? 'key';
  PERFORM undodb._store_idempotency_record(options, verdict);
  RETURN verdict;
END $$;
