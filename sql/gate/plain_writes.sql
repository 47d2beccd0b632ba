-- The short way for a write whose footprint is known and all recorded, such as an UPDATE by key. It only has to notice
-- that something is amiss: it then raises UDX06, or the recorder raises UD004, and the gate goes the long way.
--
-- None of the application's code runs in such a write, so it is counted once, at its end. Only an agent role,
-- which might never send that end, has each of its writes tallied as it is made.

CREATE OR REPLACE FUNCTION undodb._go_the_long_way() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RAISE SQLSTATE 'UDX06' USING MESSAGE = 'The write needs a closer look, so undodb judges it again.';
END $$;

CREATE OR REPLACE FUNCTION undodb._begin_plain_write(actor_name text, statement_text text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
  IF length(actor_name) NOT BETWEEN 1 AND 200 OR undodb._keeps_one_snapshot() THEN
    PERFORM undodb._go_the_long_way();
  ELSIF current_setting('undodb.action', true) <> ''
        OR undodb._start_first_action(actor_name, statement_text, true, false) IS NULL THEN
    PERFORM undodb._start_action(actor_name, statement_text, true, counts_itself => true);
  END IF;
END $$;

-- [handle, transaction, undo_until, [[table, op, rows], ...]], or NULL if nothing changed. "goes_on" is false
-- if the transaction commits next.
CREATE OR REPLACE FUNCTION undodb._finish_plain_write(goes_on boolean) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  result json;
  action undodb.actions;
BEGIN
  SELECT (
    SELECT json_build_array(a.handle, a.transaction, a.undo_until, array_agg(ARRAY[
             (SELECT l.relid::regclass::text FROM undodb.layouts l WHERE l.id = c.layout), c.op, c.rows::text]))
    FROM undodb.row_changes c WHERE c.action = a.id
    -- Within a transaction, a plan may not have heard of a new policy yet.
    HAVING bool_and(c.op IN ('insert', 'update', 'delete'))
       AND (a.counts_rows OR a.overwritten + sum(c.rows) FILTER (WHERE c.op <> 'insert') <= coalesce(
              CASE WHEN NOT goes_on THEN undodb._planned_max_rows() END, undodb._policy('max_rows')::bigint)) IS NOT FALSE)
  INTO result FROM undodb.actions a
  WHERE a.ctid = undodb._unchecked_address() AND undodb._takes_writes(a) AND a.reasons IS NULL
    AND (NOT EXISTS (SELECT FROM undodb.pauses) OR undodb._is_unpaused(a.actor));
  IF result IS NOT NULL THEN
    IF goes_on THEN
      PERFORM undodb._start_watching();
    END IF;
    RETURN result;
  END IF;
  action := undodb._latest_action();
  IF (action.is_open AND NOT action.is_provisional AND undodb._is_blank(action)) IS NOT TRUE THEN
    PERFORM undodb._go_the_long_way();
  END IF;
  PERFORM undodb._drop_blank(action);
  RETURN NULL;
END $$;
