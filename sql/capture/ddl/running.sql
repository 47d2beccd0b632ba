-- Finds the DDL statement that a client is starting, since ddl_command_start does not name its targets. Where several
-- statements may be the one, all are given.

CREATE OR REPLACE FUNCTION undodb._statements_of(script text, command text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_agg(tokens), '[]') FROM undodb._statements(script) tokens
          WHERE undodb._command(tokens) = command AND NOT undodb._is_about_the_server(tokens));
END $$;

-- The statements of a message run in order, so the setting undodb.script keeps the place that it has reached. A rollback
-- would take that place back, and a message that has one gets the place 0.
CREATE OR REPLACE FUNCTION undodb._running_statement(command text) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  script text := current_query();
  message text := format('%s/%s/', extract(epoch FROM statement_timestamp()), hashtext(left(script, 1000)));
  state text := current_setting('undodb.script', true);
  place int := 1;
  statement record;
BEGIN
  IF starts_with(state, message) THEN
    place := substr(state, length(message) + 1);
  ELSIF script ~* 'rollback|abort' THEN
    place := (NOT EXISTS (SELECT FROM undodb._statements(script) tokens WHERE tokens[1] IN ('rollback', 'abort')))::int;
  END IF;
  WHILE place > 0 LOOP
    statement := undodb._next_statement(script, place);
    place := statement.place;
    IF undodb._command(statement.tokens) = command AND NOT undodb._is_about_the_server(statement.tokens) THEN
      state := set_config('undodb.script', message || coalesce(place, 0), false);
      RETURN jsonb_build_array(statement.tokens);
    END IF;
  END LOOP;
  state := set_config('undodb.script', message || 0, false);
  RETURN undodb._statements_of(script, command);
END $$;

CREATE OR REPLACE FUNCTION undodb._call_stack() RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  stack text;
BEGIN
  GET DIAGNOSTICS stack = PG_CONTEXT;
  RETURN stack;
END $$;

-- The text of the statement at the top of a call stack, or NULL if something else is there. The words around it are in
-- the session's language, so they are learnt from a statement whose text is known.
CREATE OR REPLACE FUNCTION undodb._quoted_statement(stack text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  probe constant text := 'SELECT undodb._call_stack()';
  frame text;
  pieces text[];
  closing text;
  statement text;
BEGIN
  EXECUTE probe INTO frame;
  frame := split_part(frame, E'\n', 2);
  IF NOT starts_with(stack, split_part(frame, probe, 1)) THEN
    RETURN NULL;
  END IF;
  closing := split_part(frame, probe, 2) || E'\n';
  pieces := string_to_array(substr(stack, length(split_part(frame, probe, 1)) + 1) || E'\n', closing);
  -- The closing quote can also be part of a name, a string or a comment, where no semicolon would end the statement.
  FOR n IN 1 .. cardinality(pieces) LOOP
    statement := array_to_string(pieces[:n], closing);
    EXIT WHEN '{undodb}'::text[] IN (SELECT undodb._statements(statement || ' ;undodb'));
  END LOOP;
  RETURN statement;
END $$;

-- "stack" is that of the functions that are running it, if any. One in LANGUAGE sql shows only its name there.
CREATE OR REPLACE FUNCTION undodb._starting_statements(command text, stack text) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  IF stack IS NULL THEN
    RETURN undodb._running_statement(command);
  END IF;
  RETURN undodb._statements_of(coalesce(undodb._quoted_statement(stack), (
    SELECT string_agg(prosrc, E'\n;') FROM pg_proc
    WHERE prolang = (SELECT oid FROM pg_language WHERE lanname = 'sql') AND provolatile = 'v'
      AND strpos(split_part(stack, E'\n', 1), proname) > 0)), command);
END $$;
