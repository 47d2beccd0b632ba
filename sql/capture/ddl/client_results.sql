-- The end of a client's DDL command: what Postgres says that it touched is checked against what was described.

-- The schema change of the innermost command, or NULL. A client can write the stack, so the row must be the kind that
-- only a running command has.
CREATE OR REPLACE FUNCTION undodb._running_change(tag text, removes boolean) RETURNS undodb.open_schema_changes
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  entry text := ltrim((undodb._ddl_stack())[1], 'x*');
  change undodb.open_schema_changes;
BEGIN
  IF starts_with(entry, '+') THEN
    change := undodb._blank_change(NULL);
    change.id := CASE entry WHEN '+0' THEN change.id ELSE least(change.id, entry::bigint) END;
  ELSIF entry = '!' AND tag = 'DROP INDEX' THEN
    change := nullif(current_setting('undodb.dropped_index'), '')::undodb.open_schema_changes;
  ELSIF starts_with(entry, '(') AND removes THEN
    DELETE FROM undodb.open_schema_changes WHERE ctid = entry::tid AND action IS NULL RETURNING * INTO change;
  ELSIF starts_with(entry, '(') THEN
    SELECT * INTO change FROM undodb.open_schema_changes WHERE ctid = entry::tid AND action IS NULL;
  END IF;
  RETURN change;
END $$;

-- Refuses a drop that could not be undone, if guard_drops is on. Through the gate a person decides.
CREATE OR REPLACE FUNCTION undodb._guard_drop(reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._policy('guard_drops') = 'on' AND (undodb._latest_action()).via_gate IS NOT TRUE THEN
    PERFORM undodb._fail('UD005',
                         format('guard_drops is on, and this drop could not be undone: %s. Nothing was dropped. '
                                'An operator can run: undodb policy guard_drops off', reason));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._after_client_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  open undodb.open_schema_changes;
  unseen record;
BEGIN
  IF current_setting('undodb.own_ddl', true) = 'on' THEN
    RETURN;
  END IF;
  open := undodb._running_change(TG_TAG, false);
  IF open.items IS NULL THEN
    RETURN;
  END IF;
  WITH dropped AS MATERIALIZED (SELECT * FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary)
  SELECT format('%s %s was dropped by a statement that undodb could not follow, so it was not saved', object_type, object_identity) AS reason,
         -- A table was tracked if its recorder went with it.
         CASE object_type
           WHEN 'table' THEN address_names IN (SELECT address_names[1:2] FROM dropped
                                               WHERE object_type = 'trigger' AND starts_with(address_names[3], 'undodb_truncate'))
           WHEN 'table column' THEN undodb._table_id(objid) IS NOT NULL ELSE false END AS was_tracked INTO unseen
  FROM dropped WHERE (object_type IN ('table', 'table column') OR (original OR normal) AND TG_TAG LIKE 'DROP %')
    AND objid NOT IN (SELECT unnest(open.doomed)) AND NOT open.items @> jsonb_build_array(jsonb_build_object('key', object_type || ' ' || objid))
    AND NOT (object_type = 'trigger' AND starts_with(address_names[3], 'undodb_'))
  ORDER BY 2 DESC, original DESC LIMIT 1;
  IF FOUND THEN
    PERFORM undodb._guard_drop(unseen.reason) WHERE unseen.was_tracked;
    PERFORM undodb._record_client_change(undodb._blank_change(NULL), undodb._failed_change(undodb._blank_change(NULL), unseen.reason));
  END IF;
END $$;

-- A rewrite that no statement foresaw may have recomputed any column.
CREATE OR REPLACE FUNCTION undodb._before_rewrite() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  column_rewrite constant int := 4;
  rel oid := pg_event_trigger_table_rewrite_oid();
BEGIN
  IF current_setting('undodb.own_ddl', true) IS DISTINCT FROM 'on' AND pg_event_trigger_table_rewrite_reason() & column_rewrite > 0
     AND (undodb._running_change(TG_TAG, false)).retypes @> jsonb_build_array(jsonb_build_object('tables', ARRAY[rel::bigint])) IS FALSE THEN
    PERFORM undodb._note_recomputed(rel, attname) FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND undodb._is_own_row(xmin);
  END IF;
END $$;

-- The objects that the ending command has made, and why its work is not all described, if it is not.
CREATE OR REPLACE FUNCTION undodb._command_results(tag text, open undodb.open_schema_changes, OUT created undodb.object[], OUT obstacle text)
LANGUAGE plpgsql AS $$
DECLARE
  touched undodb.object[] := '{}';
  done record;
  object undodb.object;
BEGIN
  created := undodb._created_by_name(open);
  FOR done IN SELECT classid, objid, command_tag, schema_name, object_identity FROM pg_event_trigger_ddl_commands() LOOP
    CONTINUE WHEN done.schema_name = 'pg_temp' OR strpos(done.object_identity, ' on pg_temp') > 0;
    object := CASE WHEN done.classid IS NOT NULL THEN undodb._object_of(done.classid, done.objid) END;
    IF done.classid IS NULL AND open.objects <> '{}' THEN  -- GRANT names no object
      NULL;
    ELSIF object.id IS NULL OR NOT undodb._is_user_schema(coalesce(done.schema_name, '')::name)
          OR object.class::regclass::text NOT IN ('pg_class', 'pg_type', 'pg_proc', 'pg_namespace', 'pg_extension') THEN
      obstacle := 'undodb cannot take back its ' || tag;
    -- What CREATE OR REPLACE has made must have been looked for beforehand.
    ELSIF done.command_tag IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE SEQUENCE', 'CREATE TYPE', 'CREATE DOMAIN',
                               'CREATE MATERIALIZED VIEW', 'CREATE SCHEMA') THEN
      created := created || object;
    ELSE
      touched := touched || object;
    END IF;
  END LOOP;
  IF obstacle IS NULL AND NOT touched <@ (open.objects || created) THEN
    obstacle := format('its %s changed an object that undodb had not found in it', tag);
  ELSIF obstacle IS NULL AND (FOUND OR tag = 'ALTER PUBLICATION') AND open.statements <> '[]'
        AND NOT undodb._is_described(undodb._text_array(open.statements -> 0)) AND (touched <> '{}' OR done.classid IS NULL) THEN
    obstacle := 'undodb cannot take back its ' || tag;
  END IF;
END $$;

-- A view's old rows are not saved, so an undo of the writes alone would leave their traces in it. A refresh that comes
-- after no write is not recorded. A trigger can run before the recorder has seen its write. Only a filled view has a caveat.
CREATE OR REPLACE FUNCTION undodb._why_refresh_stays(items jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  latest undodb.actions := undodb._latest_action();
BEGIN
  RETURN (
    SELECT format('it refreshes %s, whose old rows undodb does not record', item ->> 'name')
    FROM jsonb_path_query(items, '$[*] ? (@.kind == "materialized view" && exists(@.caveat))') item
    WHERE (pg_trigger_depth() > 0 OR latest.id IS NOT NULL) AND NOT EXISTS (
      -- The undo drops or empties one that the action has made or first filled. A redo fills it at that point.
      SELECT FROM undodb._action_differences(latest.id) WHERE after -> 'key' = item -> 'key' AND (before ? 'caveat') IS NOT TRUE
        AND NOT EXISTS (SELECT FROM undodb.changes WHERE action = latest.id AND id > change_id))
    LIMIT 1);
END $$;

-- The outer command's differences include what the commands inside it did to the same objects.
CREATE OR REPLACE FUNCTION undodb._absorb_inner_changes(outer_change undodb.schema_changes) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  covered jsonb := jsonb_path_query_array(outer_change.differences, '$[*] ? (!exists(@.is_renamed)).*.key');
  created jsonb := jsonb_path_query_array(outer_change.differences, '$[*] ? (!exists(@.before)).after ? (@.is_main == true).object_oid');
BEGIN
  UPDATE undodb.schema_changes c SET differences = (
    SELECT coalesce(jsonb_agg(d), '[]') FROM jsonb_array_elements(c.differences) d, coalesce(d -> 'before', d -> 'after') item
    WHERE NOT covered ? (item ->> 'key') AND NOT created @> (item -> 'object_oid'))
  WHERE action = outer_change.action AND id > outer_change.id;
  DELETE FROM undodb.schema_changes WHERE action = outer_change.action AND id > outer_change.id AND differences = '[]' AND obstacles = '{}';
END $$;

-- An action is undone whole, so guard_drops looks at all of its schema changes.
CREATE OR REPLACE FUNCTION undodb._record_client_change(open undodb.open_schema_changes, change undodb.schema_changes)
RETURNS undodb.schema_changes LANGUAGE plpgsql AS $$
BEGIN
  change := undodb._record_change(open, change);
  IF change.obstacles <> '{}' OR open.saved <> '{}' THEN
    PERFORM undodb._guard_drop(obstacle) FROM undodb._schema_obstacles(change.action) obstacle
    WHERE undodb._policy('guard_drops') = 'on' AND EXISTS (SELECT FROM undodb.saved_rows WHERE action = change.action AND loss IS NOT NULL);
  END IF;
  RETURN change;
END $$;

CREATE OR REPLACE FUNCTION undodb._after_client_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  stack text[] := undodb._ddl_stack();
  open undodb.open_schema_changes;
  results record;
  change undodb.schema_changes;
  setting text;
BEGIN
  IF current_setting('undodb.own_ddl', true) = 'on' THEN
    RETURN;
  END IF;
  IF stack[1] <> '-' THEN
    open := undodb._running_change(TG_TAG, true);
  END IF;
  setting := undodb._set_ddl_stack(array_remove(stack[2:], ''));
  IF open.id IS NULL THEN
    RETURN;
  END IF;
  results := undodb._command_results(TG_TAG, open);
  IF TG_TAG = 'REFRESH MATERIALIZED VIEW' THEN
    results.obstacle := coalesce(results.obstacle, undodb._why_refresh_stays(open.items));
  END IF;
  open.obstacles := array_remove(open.obstacles || results.obstacle, NULL);
  change := undodb._record_client_change(open, undodb._compare_harmlessly(open, results.created));
  IF starts_with(stack[1], '*') THEN
    PERFORM undodb._absorb_inner_changes(change);
  END IF;
END $$;
