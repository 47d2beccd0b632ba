-- The outbox of `undodb worker --notify`. The worker fills it by reading, so that no write pays for it.
-- An event's facts are names and counts. Parameters, arguments, errors and reasons can hold a row's values, and stay out.

CREATE OR REPLACE FUNCTION undodb._request_events() RETURNS TABLE (kind text, subject text, facts jsonb)
LANGUAGE sql STABLE AS $$
  SELECT 'request', id, jsonb_build_object(
           'actor', actor, 'db_user', db_user, 'statement', undodb._without_literals(redacted), 'tier', preview -> 'tier',
           'tables', preview -> 'tables', 'is_uncounted', preview -> 'rows' = 'null', 'expires_at', expires_at)
  FROM undodb._waiting_requests()
$$;

-- A flagged task is told twice: when it starts to wait, and when it has been kept with effects that are still held.
CREATE OR REPLACE FUNCTION undodb._review_events() RETURNS TABLE (kind text, subject text, facts jsonb)
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN undodb._is_in_review(t) THEN 'review' ELSE 'kept' END, t.handle, jsonb_build_object(
           'actor', t.actor, 'db_user', t.db_user, 'goal', left(t.goal, 300), 'until', t.review_until, 'reviewed_by', t.reviewed_by,
           'actions', cardinality(undodb._task_actions(t.handle)), 'held', held.calls, 'due_at', held.due_at,
           'hold', undodb._policy('review_hold'))
  FROM undodb.task_runs t,
       LATERAL (SELECT count(*), min(due_at) FROM undodb.tool_calls c WHERE c.task = t.handle AND c.state = 'held' AND c.attempts = 0) held (calls, due_at)
  WHERE t.review_until IS NOT NULL AND (t.verdict IS NULL OR (t.verdict = 'kept' AND held.calls > 0))
$$;

-- An effect in a task is reported as that task's trouble.
CREATE OR REPLACE FUNCTION undodb._trouble_events() RETURNS TABLE (kind text, subject text, facts jsonb)
LANGUAGE sql STABLE AS $$
  SELECT 'effect', handle, jsonb_build_object('actor', actor, 'db_user', db_user, 'tool', tool, 'state', state)
  FROM undodb._troubled_effects() WHERE task IS NULL
  UNION ALL
  SELECT 'task', handle, jsonb_build_object('actor', actor, 'db_user', db_user, 'goal', left(goal, 300),
                                            'steps', cardinality((undodb._task_progress(handle)).remaining))
  FROM undodb._troubled_tasks()
  UNION ALL
  SELECT 'history', '', jsonb_build_object('bytes', undodb._history_bytes(), 'max_bytes', undodb._max_history_bytes())
  WHERE undodb._history_is_near_limit()
$$;

-- An undo is irreversible whenever it cancels a tool call, which is no news. Only a request has counts of unrecorded rows.
CREATE OR REPLACE FUNCTION undodb._action_events(handles text[]) RETURNS TABLE (kind text, subject text, facts jsonb)
LANGUAGE plpgsql STABLE AS $$
DECLARE
  max_rows bigint := undodb._policy('max_rows');
BEGIN
  RETURN QUERY
  WITH notable AS MATERIALIZED (
    SELECT a.*, a.tier = 'irreversible' AND NOT a.is_undo AS is_final
    FROM undodb.history h JOIN undodb.actions a USING (handle)
    WHERE h.handle = ANY (handles) AND (h.rows > max_rows OR (a.tier = 'irreversible' AND NOT a.is_undo)))
  SELECT CASE WHEN n.is_final THEN 'irreversible' ELSE 'large' END, n.handle COLLATE "default", jsonb_build_object(
           'actor', n.actor, 'db_user', n.db_user, 'statement', undodb._without_literals(n.statement), 'approved_by', n.approved_by,
           'tables', o.tables || coalesce(jsonb_path_query_array(r.preview, '$.tables[*] ? (@.recorded == false)'), '[]'))
  FROM notable n JOIN undodb._outlines(ARRAY(SELECT handle FROM notable)) o ON n.handle = o.handle COLLATE "C"
  LEFT JOIN undodb.approvals r ON r.id = n.approval;
END $$;

-- The actions that have committed since the channel last looked.
--
-- An action is dated when it starts, and may commit hours later. So "new" is decided by the channel's snapshot, and time
-- only bounds the search: it reaches further back just once, when a long transaction has ended. A snapshot need not list
-- a transaction that began after the look before it, hence read_from is two looks old. The margin is for the moment
-- between an action's date and its transaction's id.
CREATE OR REPLACE FUNCTION undodb._newly_committed(channel undodb.channels) RETURNS text[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  moment timestamptz := clock_timestamp();
  present pg_snapshot;
  still_running jsonb;
  since timestamptz;
BEGIN
  PERFORM pg_current_xact_id();
  present := pg_current_snapshot();
  SELECT coalesce(jsonb_object_agg(id::text, coalesce(channel.running -> id::text, to_jsonb(channel.read_from))), '{}')
  INTO still_running FROM pg_snapshot_xip(present) id;
  SELECT least(min(began::timestamptz), channel.read_from) - interval '5 seconds' INTO since
  FROM jsonb_each_text(channel.running) earlier (id, began) WHERE NOT still_running ? id;
  UPDATE undodb.channels SET snapshot = present, running = still_running, read_from = read_at, read_at = moment WHERE id = channel.id;
  RETURN ARRAY(
    SELECT handle FROM undodb.actions
    WHERE created_at >= since AND pg_visible_in_snapshot(xid, present) AND pg_visible_in_snapshot(xid, channel.snapshot) IS NOT TRUE);
END $$;

-- Takes the channel for this transaction, unless another worker has it. The lock goes with a killed worker's connection,
-- and the timeout frees it from a frozen one.
CREATE OR REPLACE FUNCTION undodb._take_channel(channel_id text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._require_operator('send notifications');
  PERFORM set_config('idle_in_transaction_session_timeout', '2min', true);
  RETURN pg_try_advisory_xact_lock(hashtextextended('undodb channel ' || channel_id, 0));
END $$;

-- Adds what is new to the channel's outbox. Troubles and reviews are dearer to find, so the worker may ask less often.
CREATE OR REPLACE FUNCTION undodb._queue_notifications(channel_id text, with_troubles boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  first_look timestamptz := clock_timestamp() - interval '1 hour';
  committed text[];
BEGIN
  IF NOT undodb._take_channel(channel_id) THEN
    RETURN;
  END IF;
  INSERT INTO undodb.channels (id, read_at, read_from) VALUES (channel_id, first_look, first_look) ON CONFLICT DO NOTHING;
  committed := undodb._newly_committed((SELECT c FROM undodb.channels c WHERE id = channel_id));
  WITH events AS MATERIALIZED (
    SELECT * FROM undodb._request_events()
    UNION ALL
    SELECT * FROM undodb._review_events() WHERE with_troubles
    UNION ALL
    SELECT * FROM undodb._trouble_events() WHERE with_troubles
    UNION ALL
    SELECT * FROM undodb._action_events(committed) WHERE committed <> '{}'
  ), ended AS (
    -- What no longer needs a person is forgotten, so that it is news if it comes back.
    DELETE FROM undodb.notifications n
    WHERE n.channel = channel_id AND (n.kind, n.subject) NOT IN (SELECT kind, subject FROM events)
      AND CASE WHEN n.kind IN ('irreversible', 'large') THEN n.is_sent ELSE n.kind = 'request' OR with_troubles END
  )
  INSERT INTO undodb.notifications (channel, kind, subject, facts) SELECT channel_id, * FROM events ON CONFLICT DO NOTHING;

  WITH abandoned AS (
    DELETE FROM undodb.channels WHERE read_at < first_look - undodb._policy('retention')::interval RETURNING id)
  DELETE FROM undodb.notifications WHERE channel IN (SELECT id FROM abandoned);
END $$;

-- What the channel is to be told now. The caller keeps its transaction open while it sends. That transaction has
-- written nothing, so it holds back no vacuum.
CREATE OR REPLACE FUNCTION undodb._claim_notifications(channel_id text, at_once boolean)
RETURNS TABLE (kind text, subject text, facts jsonb)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF undodb._take_channel(channel_id) THEN
    RETURN QUERY
    SELECT n.kind, n.subject, n.facts FROM undodb.notifications n JOIN undodb.channels c ON c.id = n.channel
    WHERE c.id = channel_id AND NOT n.is_sent AND (at_once OR c.next_at <= clock_timestamp())
    ORDER BY n.created_at;
  END IF;
END $$;

-- Records how the claimed message went, and when the next may go: what comes meanwhile is sent as one digest.
-- That is after 2 seconds, and after 10 once about ten messages have gone in a row. A failure's wait doubles up to a minute.
CREATE OR REPLACE FUNCTION undodb._finish_notifications(channel_id text, was_sent boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  moment timestamptz := clock_timestamp();
BEGIN
  IF NOT undodb._take_channel(channel_id) THEN
    RETURN;
  ELSIF was_sent THEN
    UPDATE undodb.notifications SET is_sent = true WHERE channel = channel_id AND NOT is_sent;
    UPDATE undodb.channels
    SET failures = 0, busy_until = greatest(busy_until, moment) + interval '10 seconds',
        next_at = greatest(moment + interval '2 seconds', busy_until - interval '70 seconds')
    WHERE id = channel_id;
  ELSE
    UPDATE undodb.channels SET failures = failures + 1, next_at = moment + make_interval(secs => least(2 ^ least(failures + 1, 6), 60))
    WHERE id = channel_id;
  END IF;
END $$;
