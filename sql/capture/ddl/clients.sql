-- Saves what any other client drops, where the installer may create event triggers.
--
-- A step is opened on what the statement seems to name (client_statements.sql). sql_drop then says exactly what went,
-- and whatever went unsaved makes the action irreversible.

-- A statement that is its own whole transaction, and drops nothing, can never be part of an action worth keeping.
CREATE OR REPLACE FUNCTION undodb._is_worth_noting(tag text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN tag LIKE 'DROP %' OR (NOT undodb._is_restoring() AND statement_timestamp() <> transaction_timestamp())
      OR current_query() ~* $re$\m(drop|begin\s*(;|work|transaction|isolation)|start\s+transaction)$re$;
END $$;

-- The wrapper judges its own DDL, and so does an undo that is running.
CREATE OR REPLACE FUNCTION undodb._makes_its_own_steps() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  action undodb.actions := undodb._latest_action();
BEGIN
  RETURN (action.via_gate OR (action.is_undo AND action.is_open)) IS TRUE;
END $$;

-- Whether what the statement changes is among the parts that a step describes. To rebuild an index or to refill a
-- materialized view changes none.
CREATE OR REPLACE FUNCTION undodb._is_described(tag text, words text[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  kinds constant text := 'table|index|view|materialized view|sequence|foreign table|type|domain|schema|function|'
                         'procedure|routine|aggregate|trigger|rule|policy';
  statement text := array_to_string(words, ' ');
BEGIN
  RETURN coalesce(CASE
    WHEN tag = 'COMMENT' THEN statement ~ format('^comment on (%s|column|constraint) ', kinds)
    WHEN tag IN ('GRANT', 'REVOKE') THEN statement !~ $re$ on (foreign|language|large object)\M$re$
    WHEN tag = 'ALTER DEFAULT PRIVILEGES' THEN statement ~ ' in schema '
    WHEN tag = 'ALTER PUBLICATION' THEN statement ~ ' (add|drop) table '
    ELSE lower(tag) ~ format('^(create|alter|drop) (%s)$', kinds)
      OR tag IN ('CREATE TABLE AS', 'SELECT INTO', 'CREATE STATISTICS', 'CREATE EXTENSION', 'DROP EXTENSION', 'REINDEX',
                 'REFRESH MATERIALIZED VIEW') END, false);
END $$;

-- Returns whether it opened a step. A nested statement, as in an extension's script, is part of the outer one's work.
CREATE OR REPLACE FUNCTION undodb._open_client_step(tag text, context text, path name[], is_nested boolean)
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  words text[];
  is_unknown boolean;
BEGIN
  IF NOT undodb._is_worth_noting(tag) OR undodb._makes_its_own_steps() THEN
    RETURN false;
  END IF;
  words := undodb._starting_statement(tag, context);
  is_unknown := NOT (is_nested OR undodb._is_described(tag, words));
  -- CONCURRENTLY must be the first thing that its transaction writes.
  IF NOT is_unknown AND (
       words IS NULL OR words[2:3] && '{temp,temporary}' OR 'concurrently' = ANY (words)
       OR (words[1] NOT IN ('create', 'select') AND undodb._objects_in(words, path) = '[]')) THEN
    RETURN false;
  END IF;
  -- Retyped values are copied only for a transaction that is known to drop something.
  PERFORM undodb._begin_statement(coalesce(words, '{}'), path, (
    current_query() ~* $re$\mdrop\s+(?!constraint\M|default\M|not\M|index\M|view\M|type\M)$re$
    OR EXISTS (SELECT FROM undodb.schema_changes WHERE action = (SELECT (undodb._latest_action()).id) AND NOT is_noted)));
  IF is_unknown THEN
    UPDATE undodb.schema_changes c SET detail = c.detail || jsonb_build_object('obstacle', 'undodb cannot take back its ' || tag)
    FROM undodb._unclosed_step((undodb._latest_action()).id) step WHERE c.action = step.action AND c.id = step.id;
  END IF;
  RETURN true;
EXCEPTION
  WHEN lock_not_available OR deadlock_detected OR SQLSTATE 'UD005' THEN
    RAISE;
  WHEN OTHERS THEN
    RETURN false;  -- the migration must not fail because undodb is there
END $$;

-- Brings the transaction's steps into the history.
CREATE OR REPLACE FUNCTION undodb._count_noted_steps() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  action_id bigint := (undodb._open_action()).id;
  obstacles text[];
BEGIN
  WITH counted AS (UPDATE undodb.schema_changes SET is_noted = false
                   WHERE action = action_id AND is_noted AND NOT detail ? 'open' RETURNING detail)
  SELECT array_agg(obstacle) INTO obstacles FROM counted, jsonb_array_elements_text(detail -> 'obstacles') obstacle;
  PERFORM undodb._lose(obstacle) FROM unnest(obstacles) obstacle;
END $$;

-- A drop cannot be undone: refuses it under guard_drops, and otherwise marks the action.
CREATE OR REPLACE FUNCTION undodb._lose(reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._policy('guard_drops') = 'on' THEN
    PERFORM undodb._fail('UD005',
                         format('guard_drops is on, and this drop could not be undone: %s. Nothing was dropped. '
                                'An operator can run: undodb policy guard_drops off', reason));
  END IF;
  PERFORM undodb._mark_irreversible(reason);
END $$;

CREATE OR REPLACE FUNCTION undodb._close_client_step() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  step undodb.schema_changes := undodb._unclosed_step((undodb._latest_action()).id);
  drops_tracked boolean := step.detail ? 'drops_tracked';
BEGIN
  IF step.is_noted IS NOT TRUE THEN
    RETURN;
  END IF;
  BEGIN
    PERFORM undodb._end_step(step);
  EXCEPTION WHEN OTHERS THEN
    UPDATE undodb.schema_changes SET detail = jsonb_build_object(
      'differences', '[]'::jsonb, 'obstacles', ARRAY['a schema change could not be recorded: ' || SQLERRM])
    WHERE action = step.action AND id = step.id;
  END;
  IF drops_tracked OR EXISTS (SELECT FROM undodb.schema_changes WHERE action = step.action AND NOT is_noted) THEN
    PERFORM undodb._count_noted_steps();
  END IF;
END $$;

-- It runs as the caller, to learn the caller's path. The setting undodb.ddl is a stack with a letter for each
-- running command, since one can run inside another: "s" if it has a step.
CREATE OR REPLACE FUNCTION undodb._around_ddl() RETURNS event_trigger
LANGUAGE plpgsql AS $$
DECLARE
  stack text := coalesce(pg_catalog.current_setting('undodb.ddl', true), '');
  context text;
BEGIN
  IF pg_catalog.current_setting('undodb.own_ddl', true) OPERATOR(pg_catalog.=) 'on' THEN
    RETURN;
  ELSIF TG_EVENT OPERATOR(pg_catalog.=) 'ddl_command_start' THEN
    GET DIAGNOSTICS context = PG_CONTEXT;
    stack := pg_catalog.concat(CASE WHEN undodb._open_client_step(TG_TAG, pg_catalog.substring(context, $re$\n(.*)$re$),
                                                                  pg_catalog.current_schemas(false),
                                                                  stack OPERATOR(pg_catalog.<>) '')
                                    THEN 's' ELSE '-' END, stack);
  ELSE
    IF pg_catalog.starts_with(stack, 's') THEN
      PERFORM undodb._close_client_step();
    END IF;
    stack := pg_catalog.substr(stack, 2);
  END IF;
  stack := pg_catalog.set_config('undodb.ddl', stack, true);
EXCEPTION WHEN insufficient_privilege THEN
  NULL;  -- a restore without privileges has closed undodb's schema; a drop is then marked as unsaved
END $$;

CREATE OR REPLACE FUNCTION undodb._after_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  step undodb.schema_changes;
  gone record;
BEGIN
  IF current_setting('undodb.own_ddl', true) = 'on' THEN
    RETURN;
  END IF;
  -- A table was tracked if its recorder went with it.
  FOR gone IN
    WITH dropped AS MATERIALIZED (SELECT * FROM pg_event_trigger_dropped_objects())
    SELECT objid, object_identity FROM dropped d
    WHERE CASE object_type
      WHEN 'table' THEN address_names IN (SELECT address_names[1:2] FROM dropped
                                          WHERE object_type = 'trigger' AND address_names[3] LIKE $re$undodb\_truncate%$re$)
      WHEN 'table column' THEN undodb._table_id(objid) IS NOT NULL ELSE false END
  LOOP
    EXIT WHEN undodb._makes_its_own_steps();
    step := undodb._unclosed_step((undodb._latest_action()).id);
    IF step.detail -> 'roots' @> jsonb_build_array(undodb._root('pg_class', gone.objid)) THEN
      UPDATE undodb.schema_changes SET detail = detail || '{"drops_tracked": true}'
      WHERE action = step.action AND id = step.id AND NOT detail ? 'drops_tracked';
    ELSE
      PERFORM undodb._lose(format('%s was dropped by a statement that does not name it, so it was not saved',
                                  gone.object_identity));
    END IF;
  END LOOP;
END $$;
