-- What needs a person now, for the status and the metrics.

CREATE OR REPLACE FUNCTION undodb._waiting_requests() RETURNS SETOF undodb.approvals
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.approvals WHERE status = 'pending' AND expires_at > now()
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
        ((status #> '{work,in_review}')::bigint, '1 task waits to be kept or rolled back', '%s tasks wait to be kept or rolled back',
         'See: undodb task list --state in_review'),
        ((status #> '{work,needs_attention}')::bigint, '1 task or effect needs attention', '%s tasks or effects need attention',
         'See: undodb task list, and undodb effect list'),
        ((status #> '{work,overdue}')::bigint, '1 effect is overdue', '%s effects are overdue', 'Run: undodb worker MODULE'),
        ((status #> '{history,is_near_limit}' = 'true')::int, 'The history is near max_history_size', NULL,
         'Raise that policy, or shorten the retention')
      ) found (how_many, one, several, next_step)
      WHERE how_many > 0))
  FROM (SELECT count(*), min(created_at) FROM undodb._waiting_requests()) requests (waiting, oldest)
$$;
