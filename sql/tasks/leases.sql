-- Who is still at work. A lease lapses when its time runs out, or sooner when its connection is seen to be gone.

-- Takes or renews a lease, and returns its length in seconds. A pooler reports a process id of its own making,
-- so one that is not found among the role's sessions is left out.
CREATE OR REPLACE FUNCTION undodb._hold_lease(lease_id text, backend_pid int, worker_name text) RETURNS float8
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  length interval := undodb._policy('lease')::interval;
BEGIN
  INSERT INTO undodb.leases AS l
  VALUES (lease_id::uuid::text, session_user, left(worker_name, 200),
          (SELECT pid FROM pg_stat_activity WHERE pid = backend_pid AND usename = session_user), pg_postmaster_start_time(),
          clock_timestamp(), clock_timestamp() + length)
  ON CONFLICT (id) DO UPDATE
  SET backend = excluded.backend, server_started_at = excluded.server_started_at, seen_at = excluded.seen_at, expires_at = excluded.expires_at
  WHERE l.db_user = excluded.db_user;
  IF NOT FOUND THEN
    PERFORM undodb._fail('UD005', 'That lease is another role''s. Take one of your own.');
  END IF;
  RETURN extract(epoch FROM length);
END $$;

-- A worker's stays for a day, as its last heartbeat.
CREATE OR REPLACE FUNCTION undodb._release_lease(lease_id text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  DELETE FROM undodb.leases WHERE id = lease_id AND db_user = session_user::text COLLATE "default" AND worker IS NULL;
  UPDATE undodb.leases SET seen_at = clock_timestamp(), expires_at = clock_timestamp()
  WHERE id = lease_id AND db_user = session_user::text COLLATE "default";
$$;

-- Volatile, so that it also sees a lease that is newer than the query which asks. The list of sessions is read once
-- in a transaction, so it says nothing about a lease taken since. Nor does it after a restart or a failover, which ends
-- the connections of processes that live on.
CREATE OR REPLACE FUNCTION undodb._is_leased(lease_id text, by_time_alone boolean DEFAULT false) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN lease_id IS NOT NULL AND EXISTS (
    SELECT FROM undodb.leases WHERE id = lease_id AND expires_at > clock_timestamp()
      AND (by_time_alone OR backend IS NULL OR seen_at >= now() OR server_started_at <> pg_postmaster_start_time()
           OR EXISTS (SELECT FROM pg_stat_get_activity(backend))));
END $$;

-- A process can outlive its connection, so it gets a last few seconds in which to renew its lease: one that is making a
-- call does so every second. Returns whether they are still running.
CREATE OR REPLACE FUNCTION undodb._give_notice(lease_id text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  UPDATE undodb.leases SET expires_at = least(expires_at, clock_timestamp() + interval '5 seconds')
  WHERE id = lease_id AND expires_at > clock_timestamp();
  RETURN FOUND;
END $$;

-- An effect outside the database follows this commit, so the commit must outlast a crash of the server.
CREATE OR REPLACE FUNCTION undodb._commit_durably() RETURNS void
LANGUAGE sql AS $$
  SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
$$;
