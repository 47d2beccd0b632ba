-- Locks tables before their triggers change, without harm to the application.
--
-- It waits long only while it holds nothing. Once it holds a table it gives up quickly, lets go of all, and
-- starts again with the busy one, long before Postgres would pick a victim for a deadlock.
CREATE OR REPLACE FUNCTION undodb._lock_for_triggers(tables oid[], mode text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  outer_timeout text := current_setting('lock_timeout');
  deadline timestamptz := clock_timestamp() + coalesce(nullif(outer_timeout, '0'), undodb._policy('lock_wait'))::interval;
  -- Autovacuum gives way only to a wait of this length.
  long_wait interval := current_setting('deadlock_timeout')::interval + '200 ms';
  rel oid;
BEGIN
  LOOP
    BEGIN
      PERFORM set_config('lock_timeout', greatest(1, extract(epoch FROM least(long_wait, deadline - clock_timestamp())) * 1000)::int::text, true);
      FOREACH rel IN ARRAY coalesce(tables, '{}') LOOP
        CONTINUE WHEN undodb._why_untrackable(rel) IS NOT NULL OR NOT EXISTS (SELECT FROM pg_class WHERE oid = rel);
        EXECUTE format('LOCK TABLE ONLY %s IN %s MODE', rel::regclass, mode);
        PERFORM set_config('lock_timeout', '50', true);
      END LOOP;
      PERFORM set_config('lock_timeout', outer_timeout, true);
      RETURN;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
      tables := rel || array_remove(tables, rel);
    END;
    IF clock_timestamp() >= deadline THEN
      PERFORM undodb._fail('55P03', format('%s is in use by another transaction, so its triggers cannot be changed. Nothing was '
                                           'changed. Try again when that has ended, or raise lock_timeout.', rel::regclass));
    END IF;
    PERFORM pg_sleep(0.02 + random() * 0.08);
  END LOOP;
END $$;
