-- The undo of tool calls. It cancels or orders in its own transaction; a worker does the rest.

-- A call that has not happened, and that nobody is making.
CREATE OR REPLACE FUNCTION undodb._is_unsent(call undodb.tool_calls) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT call.state IN ('held', 'failed', 'cancelled')
$$;

CREATE OR REPLACE FUNCTION undodb._why_not_compensable(call undodb.tool_calls) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT format('the call of %s %s, and %s', call.tool,
                CASE call.state WHEN 'done' THEN 'has been made' WHEN 'running' THEN 'has been begun' ELSE 'may have been made' END,
                CASE call.tier WHEN 'irreversible' THEN 'was irreversible' ELSE 'the tool has no compensation' END)
  WHERE NOT call.can_compensate
$$;

-- Whether a worker will have something to finish, once the chosen ones among these actions are undone.
CREATE OR REPLACE FUNCTION undodb._leaves_compensations(handles text[], chosen text[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = ANY (handles) AND c.state IN ('running', 'unknown', 'compensating')
                   AND c.undone_by IS NOT NULL)
      OR EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = ANY (chosen) AND NOT undodb._is_unsent(c));
END $$;

-- Undoing again has a compensation that has given up start over.
CREATE OR REPLACE FUNCTION undodb._retry_compensations(handles text[]) RETURNS void
LANGUAGE sql AS $$
  UPDATE undodb.tool_calls SET state = CASE state WHEN 'unknown' THEN 'running' ELSE state END, attempts = 0, due_at = clock_timestamp()
  WHERE handle = ANY (handles) AND undone_by IS NOT NULL AND state IN ('unknown', 'compensating') AND due_at IS NULL
$$;

CREATE OR REPLACE FUNCTION undodb._take_back_effects(handles text[], undo_handle text) RETURNS void
LANGUAGE sql AS $$
  UPDATE undodb.tool_calls c
  SET undone_by = undo_handle, error = CASE WHEN undodb._is_unsent(c) THEN error END,
      state = CASE WHEN undodb._is_unsent(c) THEN 'cancelled' WHEN state = 'done' THEN 'compensating' ELSE 'running' END,
      attempts = CASE WHEN undodb._is_unsent(c) THEN attempts ELSE 0 END,
      -- The newest is due first, so that a worker need not look far for the one whose turn it is.
      due_at = CASE WHEN NOT undodb._is_unsent(c) THEN now() - greatest(created_at - (
        SELECT min(created_at) FROM undodb.tool_calls WHERE handle = ANY (handles)), '0') / 1000 END
  WHERE handle = ANY (handles);
  UPDATE undodb.actions
  SET tier = 'irreversible', undo_until = NULL, reasons = ARRAY['it took back a tool call, which only its tool can make again']
  WHERE handle = undo_handle;
$$;
