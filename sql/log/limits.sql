-- The limits that SQL enforces on each write of an action that counts its rows, whatever the client is.

CREATE OR REPLACE FUNCTION undodb._require_approval(reason text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD004', format('A person must approve this, because %s. Send less, or send it through '
                                      'undodb.connect or undodb exec, which ask for approval.', reason))
$$;

-- _require_unpaused as a condition, for a query that has found some pause.
CREATE OR REPLACE FUNCTION undodb._is_unpaused(actor_name text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._require_unpaused(actor_name);
  RETURN true;
END $$;

CREATE OR REPLACE FUNCTION undodb._too_many_rows(overwritten bigint) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('the transaction or task deletes or overwrites %s %s, and max_rows is %s', overwritten,
                CASE overwritten WHEN 1 THEN 'row' ELSE 'rows' END, max_rows)
  FROM undodb._policy('max_rows') max_rows WHERE overwritten > max_rows::bigint
$$;

-- The first table that has more row_counts than a preview shows, or NULL.
CREATE OR REPLACE FUNCTION undodb._beyond_preview(preview jsonb, row_counts jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT min(done.key) FROM jsonb_each(row_counts) done
  WHERE NOT EXISTS (
    SELECT FROM jsonb_to_recordset(preview -> 'tables') seen ("table" text, inserted bigint, updated bigint, deleted bigint)
    WHERE seen."table" = done.key AND (done.value ->> 0)::bigint <= seen.inserted
      AND (done.value ->> 1)::bigint <= seen.updated AND (done.value ->> 2)::bigint <= seen.deleted)
$$;

-- Why the action has written too much, or NULL. An approval lifts max_rows only for rows that the person saw counted.
CREATE OR REPLACE FUNCTION undodb._excess(action undodb.actions) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  seen jsonb := (SELECT preview FROM undodb.approvals WHERE id = action.approval);
BEGIN
  IF seen ->> 'rows' IS NULL THEN
    RETURN undodb._too_many_rows(action.overwritten);
  END IF;
  RETURN 'it changes more rows of ' || undodb._beyond_preview(seen, action.row_counts) || ' than were approved';
END $$;

CREATE OR REPLACE FUNCTION undodb._enforce_limits(action undodb.actions) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  excess text := CASE WHEN NOT action.is_provisional THEN undodb._excess(action) END;
BEGIN
  IF excess IS NOT NULL THEN
    PERFORM undodb._require_approval(excess);
  END IF;
  -- Deferred triggers write later, under another statement's text.
  IF action.is_agent_role AND pg_trigger_depth() = 1
     AND EXISTS (SELECT FROM undodb.approvals WHERE id = action.approval AND (call -> 'statements' ? current_query()) IS NOT TRUE) THEN
    PERFORM undodb._require_approval('it is not the statement that was approved');
  END IF;
END $$;

-- Has the open action count its rows from now on, starting with those that it has overwritten so far.
CREATE OR REPLACE FUNCTION undodb._start_watching() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  pointer text;
BEGIN
  UPDATE undodb.actions a SET counts_rows = true, overwritten = a.overwritten + (
    SELECT coalesce(sum(c.rows), 0) FROM undodb.all_changes c WHERE c.action = a.id AND c.op <> 'insert')
  WHERE a.ctid = undodb._unchecked_address() AND NOT a.counts_rows
  RETURNING undodb._point_at(a.ctid) INTO pointer;
END $$;

-- Adds a write to the open action's counts, and raises if the action may not make it.
CREATE OR REPLACE FUNCTION undodb._tally_table(table_name text, op text, row_count bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  written record;
BEGIN
  UPDATE undodb.actions a
  SET row_counts = coalesce(a.row_counts, '{}') || jsonb_build_object(table_name, ARRAY[
        coalesce((a.row_counts -> table_name -> 0)::bigint, 0) + row_count * (op = 'insert')::int,
        coalesce((a.row_counts -> table_name -> 1)::bigint, 0) + row_count * (op = 'update')::int,
        coalesce((a.row_counts -> table_name -> 2)::bigint, 0) + row_count * (op IN ('delete', 'truncate'))::int]),
      overwritten = a.overwritten + row_count * (op <> 'insert' AND NOT a.is_undo)::int,
      statement = coalesce(a.statement, undodb._without_literals(current_query()))
  WHERE a.ctid = undodb._action_address()
  RETURNING a AS action, undodb._point_at(a.ctid), EXISTS (SELECT FROM undodb.pauses) AS has_pauses,
            (a.via_gate OR a.is_agent_role) AND NOT a.is_undo
            AND (a.approval IS NOT NULL OR op <> 'insert' AND NOT a.is_provisional AND a.overwritten > coalesce(
              (SELECT value FROM undodb.settings WHERE name = 'max_rows'), undodb._policy_default('max_rows'))::bigint)
            AS near_a_limit
  INTO written;
  IF written.has_pauses THEN
    PERFORM undodb._require_unpaused((written.action).actor);
  END IF;
  IF written.near_a_limit THEN
    PERFORM undodb._enforce_limits(written.action);
  END IF;
END $$;
