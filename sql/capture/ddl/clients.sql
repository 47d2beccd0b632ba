-- Records every client's DDL, where the installer may create event triggers. ddl_command_end and sql_drop say what a
-- statement touched, and whatever was not described beforehand makes the action irreversible.
--
-- One command can run inside another, so the setting undodb.ddl_stack has an entry for each, the innermost first:
--   an address   that of its row in undodb.open_schema_changes
--   + and an id  it can only make new objects, so there was nothing to describe
--   !            DROP INDEX CONCURRENTLY
--   -            it is not recorded
-- An "x" before it marks an extension's script, which is all part of the outer command, and a "*" a command that had
-- another inside. The setting outlasts the transaction, since a CONCURRENTLY form commits in its middle.

CREATE OR REPLACE FUNCTION undodb._ddl_stack() RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT string_to_array(coalesce(current_setting('undodb.ddl_stack', true), ''), ' ')
$$;

CREATE OR REPLACE FUNCTION undodb._set_ddl_stack(stack text[]) RETURNS text
LANGUAGE sql AS $$
  SELECT set_config('undodb.ddl_stack', array_to_string(stack, ' '), false)
$$;

-- The session's DDL is recorded only where it loses values: a restore would be slowed for nothing, pg_repack changes
-- nothing, and an exempt role's writes are missing anyway.
CREATE OR REPLACE FUNCTION undodb._records_only_losses() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  application text := current_setting('application_name');
BEGIN
  RETURN application = 'pg_repack' OR NOT undodb._is_recorded_session()
      OR (undodb._is_restoring() AND (application = 'pg_restore' OR (
            application = 'psql' AND statement_timestamp() = transaction_timestamp() AND strpos(current_query(), 'row_security') = 0)));
END $$;

-- The gate has opened a schema change for this CONCURRENTLY form, perhaps on another connection of a pool.
CREATE OR REPLACE FUNCTION undodb._gate_has_opened(wanted jsonb) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM undodb.open_schema_changes WHERE statements = wanted AND action IS NOT NULL
                 AND id > (date_part('epoch', statement_timestamp()) - 60) * 1e9)
$$;

-- Before Postgres 16, this rule turns an empty table into a view, unless the table has ever had a trigger since its last
-- vacuum. The recorder's must not be what stops it. If the statement fails, they are back.
CREATE OR REPLACE FUNCTION undodb._make_way_for_view_rule(statements jsonb, path name[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  tokens text[] := undodb._text_array(statements -> 0);
  rel oid;
BEGIN
  IF jsonb_array_length(statements) = 1 AND undodb._has_phrase(tokens, ARRAY['rule', '"_RETURN', 'as', 'on', 'select']) THEN
    rel := (undodb._tables_among(undodb._droppable(undodb._targets(tokens, path))))[1];
  END IF;
  IF undodb._table_id(rel) IS NOT NULL AND has_table_privilege('pg_class', 'UPDATE') THEN
    PERFORM undodb._detach(rel);
    UPDATE pg_class SET relhastriggers = false WHERE oid = rel AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = rel);
  END IF;
END $$;

-- Returns the command's entry for the stack.
CREATE OR REPLACE FUNCTION undodb._open_command(tag text, call_stack text, path name[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  command text := undodb._command(string_to_array(lower(tag), ' '));
  action undodb.actions := undodb._latest_action();
  only_losses boolean := action.via_gate IS NOT TRUE AND undodb._records_only_losses();
  statements jsonb := '[]';
  change undodb.open_schema_changes;
BEGIN
  IF (action.is_undo AND action.is_open) OR tag = 'REINDEX' THEN
    RETURN '-';
  ELSIF only_losses AND current_setting('application_name') = 'pg_restore' AND action.tier = 'reversible' THEN
    PERFORM undodb._mark_irreversible('it is part of a restore, whose DDL is not recorded');
  END IF;
  IF only_losses AND (CASE tag WHEN 'ALTER TABLE' THEN call_stack IS NULL AND current_query() !~* $re$\m(drop|type)\M$re$
                               ELSE tag <> 'CREATE RULE' AND tag NOT LIKE 'DROP %' END) THEN
    RETURN '-';
  ELSIF command IN ('create table', 'select into', 'create sequence', 'create type', 'create domain', 'create materialized') THEN
    RETURN '+' || (undodb._blank_change(path)).id;
  END IF;
  BEGIN
    statements := undodb._starting_statements(command, call_stack);
  EXCEPTION WHEN OTHERS THEN
    NULL;  -- the end of the command then finds that nothing was described
  END;
  IF tag IN ('DROP SCHEMA', 'DROP OWNED') THEN
    PERFORM undodb._keep_own_schema(statements);
  ELSIF tag = 'CREATE RULE' AND current_setting('server_version_num')::int < 160000 THEN
    PERFORM undodb._make_way_for_view_rule(statements, path);
  END IF;
  IF statements -> 0 ? 'concurrently' AND undodb._gate_has_opened(statements) THEN
    RETURN '-';
  END IF;
  change := undodb._open_change(statements, path, only_losses);
  IF change.id IS NULL OR (change.objects = '{}' AND command IN ('grant', 'revoke')
                           AND undodb._names_a_temporary_object(undodb._text_array(statements -> 0))) THEN
    RETURN '-';
  ELSIF command = 'drop index' AND statements -> 0 ->> 2 = 'concurrently' THEN
    -- It must be the first thing that its transaction writes. No client's code runs that could change the setting.
    RETURN '!' || left(set_config('undodb.dropped_index', change::text, false), 0);
  END IF;
  RETURN undodb._store_open_change(change);
END $$;

CREATE OR REPLACE FUNCTION undodb._open_client_change(tag text, call_stack text, path name[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
DECLARE
  stack text[] := undodb._ddl_stack();
  entry text;
BEGIN
  IF starts_with(stack[1], 'x') AND pg_current_xact_id_if_assigned() IS NOT NULL THEN
    entry := 'x-';
  ELSE
    IF call_stack IS NULL THEN
      stack := '{}';  -- what a CONCURRENTLY form left when it failed
    ELSIF stack <> '{}' THEN
      stack[1] := '*' || ltrim(stack[1], '*');
    END IF;
    entry := CASE WHEN tag LIKE '% EXTENSION' THEN 'x' ELSE '' END || undodb._open_command(tag, call_stack, path);
  END IF;
  entry := undodb._set_ddl_stack(entry || stack) || set_config('undodb.saw_ddl', 'on', true);
END $$;

-- It runs as the caller, to learn the caller's path.
CREATE OR REPLACE FUNCTION undodb._before_client_ddl() RETURNS event_trigger
LANGUAGE plpgsql AS $$
DECLARE
  call_stack text;
BEGIN
  IF pg_catalog.current_setting('undodb.own_ddl', true) OPERATOR(pg_catalog.=) 'on' THEN
    RETURN;
  END IF;
  IF pg_catalog.current_setting('undodb.dropped_index', true) OPERATOR(pg_catalog.<>) '' THEN
    call_stack := pg_catalog.set_config('undodb.dropped_index', '', false);
  END IF;
  -- A restore without privileges has closed undodb's schema. The end of the command then finds that nothing was described.
  IF NOT pg_catalog.has_schema_privilege('undodb', 'USAGE') THEN
    call_stack := pg_catalog.set_config('undodb.ddl_stack', pg_catalog.concat('+0 ', pg_catalog.current_setting('undodb.ddl_stack', true)), false);
    RETURN;
  END IF;
  GET DIAGNOSTICS call_stack = PG_CONTEXT;
  PERFORM undodb._open_client_change(TG_TAG, pg_catalog.substring(call_stack, $re$\n(.*)$re$), pg_catalog.current_schemas(false));
END $$;
