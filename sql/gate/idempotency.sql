-- What lets a write be sent twice and run once: its idempotency key, or its place in a task. Each commits with the write.

-- A second call under the key waits here for the first one's transaction.
CREATE OR REPLACE FUNCTION undodb._claim_key(given_key text, given_digest text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO undodb.idempotency_keys (db_user, key, digest) VALUES (session_user, undodb._checked_key(given_key), given_digest)
  ON CONFLICT DO NOTHING;
  IF NOT FOUND THEN
    PERFORM undodb._fail('UDX07', 'The key has just been used. Send the call again to get its first outcome.');
  END IF;
END $$;

-- Stored results name their columns' types, since OIDs do not outlast a restore. A type that has gone is read as text.
CREATE OR REPLACE FUNCTION undodb._with_types_as(form text, results jsonb) RETURNS jsonb
LANGUAGE sql STABLE STRICT AS $$
  SELECT jsonb_agg(r.result || jsonb_build_object('types', ARRAY(
    SELECT CASE form WHEN 'name' THEN to_jsonb(format_type(type::oid, NULL))
                     ELSE to_jsonb(coalesce(to_regtype(type), 'text')::oid::bigint) END
    FROM jsonb_array_elements_text(r.result -> 'types') type)) ORDER BY r.n)
  FROM jsonb_array_elements(results) WITH ORDINALITY r (result, n)
$$;

-- "options" are those of _begin_write, with the call's row_count and, in a task with a key, its results.
CREATE OR REPLACE FUNCTION undodb._store_idempotency_record(options jsonb, judged jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  stored jsonb := jsonb_build_object('verdict', judged, 'row_count', options -> 'row_count', 'targets', options -> 'targets');
BEGIN
  IF options ? 'key' THEN
    UPDATE undodb.idempotency_keys SET outcome = stored
    WHERE db_user = session_user::text COLLATE "default" AND key = options ->> 'key' AND outcome IS NULL;
  END IF;
  INSERT INTO undodb.task_calls (task, parent, key, digest, transaction, action, outcome, results)
  SELECT t.handle, options ->> 'parent', options ->> 'key', options ->> 'digest',
         judged ->> 'transaction', coalesce(judged ->> 'last_action', judged ->> 'handle'), stored, undodb._with_types_as('name', options -> 'results')
  FROM undodb.task_runs t WHERE t.handle = options ->> 'task' AND t.db_user = session_user::text COLLATE "default";
END $$;

-- The outcome of the first call under this key, or NULL.
CREATE OR REPLACE FUNCTION undodb._keyed_outcome(given_key text, given_digest text) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  used undodb.idempotency_keys;
BEGIN
  SELECT * INTO used FROM undodb.idempotency_keys WHERE db_user = session_user::text COLLATE "default" AND key = given_key;
  IF used.digest <> given_digest THEN
    PERFORM undodb._fail('UD009', format('The idempotency key %L was used for another statement, or with other parameters. '
                                         'Nothing was changed. Give each new call a key of its own.', given_key));
  END IF;
  RETURN CASE WHEN used.key IS NOT NULL THEN coalesce(used.outcome, '{}') END;
END $$;

CREATE OR REPLACE FUNCTION undodb._task_outcome(task_handle text, call_id bigint) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT c.outcome || jsonb_build_object('results', undodb._with_types_as('oid', c.results))
  FROM undodb.task_calls c JOIN undodb.task_runs t ON t.handle = c.task
  WHERE c.task = task_handle AND c.id = call_id AND t.db_user = session_user::text COLLATE "default"
$$;

-- So that a resumed task may try the call again, and is not taken to have strayed.
CREATE OR REPLACE FUNCTION undodb._note_failed_write(task_handle text, lease_id text, call_digest text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  INSERT INTO undodb.task_calls (task, digest)
  SELECT handle, call_digest FROM undodb.task_runs
  WHERE handle = task_handle AND lease = lease_id AND db_user = session_user::text COLLATE "default"
$$;
