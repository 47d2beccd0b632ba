-- Settings. Defaults live here and not in rows, so that a restored extension has no rows to collide with.

CREATE OR REPLACE FUNCTION undodb._policy_default(setting text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE setting
    WHEN 'undo_window' THEN '24 hours'
    WHEN 'retention' THEN '7 days'
    WHEN 'max_rows' THEN '10000'
    WHEN 'dry_run' THEN 'two_pass'
    WHEN 'approval_window' THEN '1 hour'
    WHEN 'review_hold' THEN '10 minutes'
    WHEN 'lock_wait' THEN '10 seconds'
    WHEN 'max_saved_size' THEN '1 GB'
    WHEN 'max_history_size' THEN 'off'
    WHEN 'recorder' THEN 'sql'
    WHEN 'guard_drops' THEN 'off'
    WHEN 'end_user_setting' THEN 'request.jwt.claims'
    WHEN 'end_users_may_undo' THEN 'off'
    WHEN 'lease' THEN '30 seconds'
    WHEN 'max_attempts' THEN '10'
  END
$$;

CREATE OR REPLACE FUNCTION undodb._policy(setting text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN coalesce((SELECT value FROM undodb.settings WHERE name = setting), undodb._policy_default(setting));
END $$;

CREATE OR REPLACE FUNCTION undodb._limit_lock_waits() RETURNS text
LANGUAGE sql AS $$
  SELECT set_config('lock_timeout', greatest(ceil(extract(epoch FROM least(undodb._policy('lock_wait')::interval, '1 day')) * 1000), 1)::text, true)
$$;
