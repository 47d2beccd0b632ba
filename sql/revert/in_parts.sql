-- Actions of several transactions have one net effect only if nothing came between them. Where another writer or a
-- migration did, they are taken back in parts, newest first, as a person would take them one by one.

-- The actions divided by transaction. Of two transactions that wrote one row, the first had ended before the second wrote.
CREATE OR REPLACE FUNCTION undodb._halves(handles text[], OUT older text[], OUT newer text[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
  SELECT array_agg(handle) FILTER (WHERE half = 1), array_agg(handle) FILTER (WHERE half = 2) INTO older, newer
  FROM (SELECT array_agg(a.handle) AS members, ntile(2) OVER (ORDER BY max(latest)) AS half
        FROM undodb.actions a, LATERAL (SELECT max(c.id) FROM undodb.all_changes c WHERE c.action = a.id) c (latest)
        WHERE a.handle = ANY (handles) GROUP BY a.transaction) transactions, unnest(members) handle;
END $$;

-- Under 'fail' another writer's change is a conflict either way, so only a migration is a reason to divide.
CREATE OR REPLACE FUNCTION undodb._may_succeed_in_parts(plan undodb.plan) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_in(plan.span);
BEGIN
  RETURN cardinality(plan.handles) > 1 AND (plan.on_conflict <> 'fail' OR EXISTS (
    SELECT FROM undodb.layouts WHERE id = ANY (layout_ids) GROUP BY table_id HAVING count(DISTINCT columns) > 1));
END $$;

CREATE OR REPLACE FUNCTION undodb._reverse_in_parts(plan undodb.plan) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  -- Each part's work tables hold locks until the transaction ends, and the application needs the lock table too.
  most_parts constant int := 64;
  parts int := 1;
  waiting text[] := ARRAY[plan.handles::text];
  halves record;
  skipped jsonb := '[]';
BEGIN
  WHILE waiting <> '{}' LOOP
    plan.handles := waiting[1]::text[];
    plan.span := undodb._remaining(plan.handles);
    waiting := waiting[2:];
    BEGIN
      skipped := skipped || undodb._reverse_with_steps(plan);
    EXCEPTION WHEN SQLSTATE 'UD001' THEN
      IF parts = most_parts OR NOT undodb._may_succeed_in_parts(plan) THEN
        RAISE;
      END IF;
      halves := undodb._halves(plan.handles);
      IF halves.newer IS NULL THEN
        RAISE;
      END IF;
      waiting := ARRAY[halves.newer::text, halves.older::text] || waiting;
      parts := parts + 1;
    END;
  END LOOP;
  RETURN skipped;
END $$;

-- Tries again whenever a lock is not to be had, letting go of all its own in between. That is how an undo
-- gives way in a deadlock.
CREATE OR REPLACE FUNCTION undodb._reverse_patiently(plan undodb.plan) RETURNS jsonb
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
      RETURN undodb._reverse_in_parts(plan);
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
