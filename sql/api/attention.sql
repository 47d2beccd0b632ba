-- What needs a person now. The status, the metrics and the notifications all read it from here.

CREATE OR REPLACE FUNCTION undodb._waiting_requests() RETURNS SETOF undodb.approvals
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.approvals WHERE status = 'pending' AND expires_at > now()
$$;

CREATE OR REPLACE FUNCTION undodb._troubled_effects() RETURNS SETOF undodb.tool_calls
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.tool_calls c WHERE error IS NOT NULL AND undodb._trouble(c) IS NOT NULL
$$;

-- A task's state is dear to work out, so it is only asked of those in which something has failed.
CREATE OR REPLACE FUNCTION undodb._troubled_tasks() RETURNS SETOF undodb.task_runs
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.task_runs t
  WHERE CASE WHEN t.verdict = 'rolled_back' OR t.handle IN (SELECT task FROM undodb.tool_calls WHERE error IS NOT NULL)
                  OR t.handle IN (SELECT task FROM undodb.task_calls WHERE obstacle IS NOT NULL)
             THEN (undodb._task_progress(t.handle)).state = 'needs_attention' END
$$;

-- For undodb.status(). "status" is the rest of it, and "needs_person" sums that up in sentences.
CREATE OR REPLACE FUNCTION undodb._with_attention(status jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT status || jsonb_build_object(
    'requests', jsonb_build_object('waiting', waiting, 'oldest', oldest,
                                   'oldest_seconds', round(extract(epoch FROM clock_timestamp() - oldest))),
    'needs_person', ARRAY(
      SELECT format(CASE how_many WHEN 1 THEN one ELSE several END, how_many) || '. ' || next_step
      FROM (VALUES
        (waiting, '1 request waits for an answer', '%s requests wait for an answer', 'See: undodb pending'),
        ((status #> '{work,needs_attention}')::bigint, '1 task or effect needs attention', '%s tasks or effects need attention',
         'See: undodb task list, and undodb effect list'),
        ((status #> '{work,overdue}')::bigint, '1 effect is overdue', '%s effects are overdue', 'Run: undodb worker MODULE')
      ) found (how_many, one, several, next_step)
      WHERE how_many > 0))
  FROM (SELECT count(*), min(created_at) FROM undodb._waiting_requests()) requests (waiting, oldest)
$$;
