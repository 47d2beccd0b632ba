-- Several actions are taken back in one piece where that is sure to equal taking them one by one. Where it is not, as
-- when a migration came between them, they are halved, and the newer half goes first.

-- Transactions stay whole while there are several. Of two that wrote one row, the first had ended before the second wrote.
CREATE OR REPLACE FUNCTION undodb._halves(handles text[], OUT older text[], OUT newer text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
  is_one_transaction boolean := (SELECT min(transaction) = max(transaction) FROM undodb.actions WHERE handle = ANY (handles));
BEGIN
  SELECT array_agg(handle) FILTER (WHERE half = 1), array_agg(handle) FILTER (WHERE half = 2) INTO older, newer
  FROM (SELECT array_agg(a.handle) AS members, ntile(2) OVER (ORDER BY max(latest)) AS half
        FROM undodb.actions a, LATERAL (SELECT max(c.id) FROM undodb.all_changes c WHERE c.action = a.id) c (latest)
        WHERE a.handle = ANY (handles) GROUP BY CASE WHEN is_one_transaction THEN a.handle ELSE a.transaction END) pieces,
       unnest(members) handle;
END $$;

CREATE OR REPLACE FUNCTION undodb._reverse_in_parts(plan undodb.plan) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  -- Each part's work tables hold locks until the transaction ends, and the application needs the lock table too.
  most_parts constant int := 64;
  parts int := 1;
  waiting text[] := ARRAY[plan.handles::text];
  halves record;
  table_name text;
  skipped jsonb := '[]';
BEGIN
  plan.undone_actions := undodb._actions_in(undodb._span_of(plan, plan.handles));
  WHILE waiting <> '{}' LOOP
    plan.handles := waiting[1]::text[];
    plan.span := undodb._span_of(plan, plan.handles);
    waiting := waiting[2:];
    BEGIN
      skipped := skipped || undodb._reverse_with_schema_changes(plan);
    EXCEPTION WHEN SQLSTATE 'UD001' OR SQLSTATE 'UDX10' THEN
      IF SQLSTATE = 'UD001' AND (parts = most_parts OR NOT undodb._spans_a_migration(plan)) THEN
        RAISE;
      ELSIF parts = most_parts THEN
        GET STACKED DIAGNOSTICS table_name = PG_EXCEPTION_DETAIL;
        PERFORM undodb._raise_failure(ARRAY[to_regclass(table_name)::oid], format(
          '%s, so its rows cannot be followed through so many actions at once; take a shorter time, the newest first', SQLERRM));
      END IF;
      halves := undodb._halves(plan.handles);
      waiting := ARRAY[halves.newer::text, halves.older::text] || waiting;
      parts := parts + 1;
    END;
  END LOOP;
  RETURN skipped;
END $$;

-- Tries again whenever a lock is not to be had, letting go of all its own in between. That is how an undo
-- gives way in a deadlock.
CREATE OR REPLACE FUNCTION undodb._reverse_patiently(plan undodb.plan, OUT handles text[], OUT skipped jsonb)
LANGUAGE plpgsql SET lock_timeout = 0 AS $$
DECLARE
  patience interval := undodb._policy('lock_wait')::interval;
  deadline timestamptz;
  started timestamptz;
  needed text;
BEGIN
  LOOP
    started := clock_timestamp();
    BEGIN
      SELECT * INTO handles, skipped FROM undodb._reverse_with_dependants(plan);
      RETURN;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
      GET STACKED DIAGNOSTICS needed = PG_EXCEPTION_HINT;
      IF needed IN ('EXCLUSIVE', 'ACCESS EXCLUSIVE') THEN
        plan.lock_mode := needed;
      ELSIF clock_timestamp() - started > '500 ms' THEN
        plan.lock_mode := coalesce(plan.lock_mode, 'EXCLUSIVE');  -- too much work to lose again to one busy row
      END IF;
    END;
    deadline := coalesce(deadline, clock_timestamp() + patience);
    IF clock_timestamp() >= deadline THEN
      PERFORM undodb._fail('55P03', format('Other transactions held rows or tables that the undo needs for %s. '
                                           'Nothing was changed. Try again when they have finished.', undodb._policy('lock_wait')));
    END IF;
    PERFORM pg_sleep(0.01 + random() * 0.08);
  END LOOP;
END $$;
