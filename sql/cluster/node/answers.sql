-- What the coordinator asks of each node's history. Citus cannot send a call that the planner would inline.

-- The actions with a change between two ids, oldest first. The other arguments may be NULL. "searched" is shape -> places.
-- With "fields", an image must have one of those values at the first place; otherwise it is as for _batch_matches.
CREATE OR REPLACE FUNCTION undodb._find_on_node(since bigint, until bigint, role_name text, shapes bigint[], fields text[],
                                                searched jsonb, must_change boolean, needle text, most int)
RETURNS TABLE (action bigint) LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET jit = off AS $$
BEGIN
  RETURN QUERY
  SELECT DISTINCT * FROM (
    SELECT c.action FROM undodb.shard_changes c
    WHERE c.id BETWEEN since AND until AND (role_name IS NULL OR c.db_user = role_name)
      AND CASE WHEN c.shape <> ALL (shapes) THEN false
               WHEN searched IS NULL THEN true
               WHEN NOT searched ? c.shape::text THEN false
               WHEN fields IS NULL THEN undodb._batch_matches(c.before, c.after, searched -> c.shape::text, must_change, needle)
               ELSE EXISTS (SELECT FROM unnest(c.before || c.after) image, undodb._fields(image) parsed
                            WHERE undodb._unquote(parsed[(searched -> c.shape::text -> 0)::int]) = ANY (fields)) END
    ORDER BY c.id LIMIT most) oldest;
END $$;

-- The id of the change that lies so many before another, or NULL if there are fewer.
CREATE OR REPLACE FUNCTION undodb._earlier_on_node(until bigint, how_many bigint) RETURNS bigint
LANGUAGE sql STABLE SET enable_sort = off AS $$
  SELECT id FROM undodb.shard_changes WHERE id <= until ORDER BY id DESC OFFSET how_many LIMIT 1
$$;

CREATE OR REPLACE FUNCTION undodb._transactions_on_node(handles uuid[]) RETURNS TABLE (action bigint)
LANGUAGE sql STABLE SET enable_seqscan = off AS $$
  SELECT DISTINCT c.action FROM unnest(handles) handle, undodb._transaction_key(handle) key
  JOIN undodb.shard_changes c ON c.action BETWEEN key AND key + 100000000 AND undodb._transaction_key(c.transaction) = key
$$;

-- Takes the shards' ids and the spelled-out operators from a statement that Citus has rewritten.
CREATE OR REPLACE FUNCTION undodb._as_written(statement text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT regexp_replace(regexp_replace(replace(statement COLLATE "C", 'OPERATOR(pg_catalog.=)', '='), $re$_[0-9]{6,}(?: AS citus_table_alias)?\M$re$, '', 'g'),
                        $re$OPERATOR\(pg_catalog\.([^)]+)\)$re$, $re$\1$re$, 'g')
$$;

-- This node's part of the actions, or of all. "overwritten" are the shapes that had an update or a delete.
CREATE OR REPLACE FUNCTION undodb._actions_on_node(action_ids bigint[])
RETURNS TABLE (action bigint, transaction uuid, first_id bigint, rows bigint, db_user text, statement text, overwritten bigint[], missed text)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET jit = off AS $$
BEGIN
  RETURN QUERY
  SELECT c.action, c.transaction, min(c.id), sum(c.rows), min(c.db_user), undodb._as_written((array_agg(c.statement ORDER BY c.id))[1]) COLLATE "default",
         array_agg(c.shape) FILTER (WHERE c.op IN ('update', 'delete')), min(c.missed)
  FROM undodb.shard_changes c WHERE action_ids IS NULL OR c.action = ANY (action_ids) GROUP BY c.action, c.transaction;
END $$;

CREATE OR REPLACE FUNCTION undodb._counts_on_node(action_ids bigint[])
RETURNS TABLE (action bigint, shape bigint, op text, rows bigint, first_id bigint) LANGUAGE sql STABLE SET jit = off AS $$
  SELECT action, shape, op, sum(rows), min(id) FROM undodb.shard_changes WHERE action = ANY (action_ids) AND rows > 0 GROUP BY 1, 2, 3
$$;

-- Each action's first changes from either end, or all.
CREATE OR REPLACE FUNCTION undodb._changes_on_node(action_ids bigint[], most_rows bigint, newest_first boolean)
RETURNS SETOF undodb.shard_changes LANGUAGE sql STABLE SET jit = off AS $$
  SELECT * FROM undodb.shard_changes WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM (SELECT ctid, sum(rows) OVER (ORDER BY CASE WHEN newest_first THEN -id ELSE id END, ctid) - rows AS start
                      FROM undodb.shard_changes WHERE action = ANY (action_ids)) placed
    WHERE start < most_rows OR most_rows IS NULL))
$$;

CREATE OR REPLACE FUNCTION undodb._take_from_node(action_ids bigint[]) RETURNS SETOF undodb.shard_changes
LANGUAGE sql AS $$
  DELETE FROM undodb.shard_changes WHERE action = ANY (action_ids) RETURNING *
$$;

CREATE OR REPLACE FUNCTION undodb._delete_on_node(action_ids bigint[]) RETURNS bigint
LANGUAGE sql AS $$
  WITH gone AS (DELETE FROM undodb.shard_changes WHERE action = ANY (action_ids) RETURNING 1) SELECT count(*) FROM gone
$$;

CREATE OR REPLACE FUNCTION undodb._pause_on_node(paused undodb.pauses[]) RETURNS boolean
LANGUAGE sql AS $$
  DELETE FROM undodb.pauses WHERE undodb._own_group() <> 0;
  INSERT INTO undodb.pauses SELECT * FROM unnest(paused) WHERE undodb._own_group() <> 0;
  SELECT true;
$$;

-- The keys of the transactions whose changes here other sessions have yet to commit or roll back.
CREATE OR REPLACE FUNCTION undodb._unfinished_on_node() RETURNS TABLE (key bigint)
LANGUAGE sql AS $$
  SELECT DISTINCT classid::bigint << 32 | objid::bigint FROM pg_locks
  WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ShareLock' AND pid IS DISTINCT FROM pg_backend_pid()
$$;

-- The tables of which this session has changed unrecorded rows here. The coordinator sees to its plain tables itself.
CREATE OR REPLACE FUNCTION undodb._unrecorded_on_node() RETURNS text[]
LANGUAGE sql AS $$
  SELECT ARRAY(
    SELECT DISTINCT coalesce(CASE WHEN is_shard THEN undodb._table_of_shard(rel) END, rel::regclass)::text
    FROM undodb._write_locked_tables() rel, relation_is_a_known_shard(rel) is_shard
    WHERE CASE WHEN undodb._write_counts(rel) = '{0,0,0}' AND current_setting('track_counts')::boolean THEN false
               WHEN undodb._shard_records(rel) THEN false
               WHEN is_shard THEN true
               ELSE undodb._own_group() <> 0 AND rel IN (SELECT oid FROM undodb._user_tables() WHERE oid = rel AND NOT undodb._is_sharded(rel)) END)
$$;

-- For the gate, on the writer's own connection, which alone sees what it has not committed. The images go into a file
-- that Citus lets only the installer fetch, since the writer may have no right to read them.
-- {file, is_split, unrecorded}, with no file if there is no change. Citus fetches each name only once.
CREATE OR REPLACE FUNCTION undodb._offer_changes() RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
DECLARE
  action_id bigint := undodb._action_id(undodb._announced_ordinal());
  file text := (SELECT 'undodb_' || gen_random_uuid() FROM undodb.shard_changes WHERE action = action_id LIMIT 1);
BEGIN
  PERFORM create_intermediate_result(file, format('SELECT c::text FROM undodb.shard_changes c WHERE action = %s', action_id))
  WHERE file IS NOT NULL;
  RETURN jsonb_build_object('file', file, 'unrecorded', undodb._unrecorded_on_node(),
                            'is_split', undodb._action_id(0) IN (SELECT key FROM undodb._unfinished_on_node()));
END $$;

-- {version, history_bytes, clock, unrecorded}: the last are tracked tables with a shard here whose triggers are missing or off.
CREATE OR REPLACE FUNCTION undodb._node_status(tracked text[]) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT jsonb_build_object(
    'version', undodb._version(), 'history_bytes', pg_total_relation_size('undodb.shard_changes'), 'clock', clock_timestamp(),
    'unrecorded', ARRAY(
      SELECT DISTINCT name FROM unnest(tracked) name, undodb._shards_here(to_regclass(name))
      WHERE NOT undodb._shard_records(shard) ORDER BY 1))
$$;
