-- Finds the words of the DDL that another client is running. ddl_command_start does not name its targets, so they are
-- guessed from the statement's text.

-- Of the top-level statements with this command, the one that is running: they run in order.
CREATE OR REPLACE FUNCTION undodb._running_statement(command text) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  message text := statement_timestamp()::text || hashtext(current_query());
  state jsonb := nullif(current_setting('undodb.script', true), '');
  seen int;
BEGIN
  IF state ->> 'message' IS DISTINCT FROM message THEN
    SELECT jsonb_build_object('message', message, 'seen', '{}'::jsonb,
                              'statements', coalesce(jsonb_object_agg(kind, statements), '{}')) INTO state
    FROM (SELECT undodb._command(undodb._text_array(s)), jsonb_agg(s ORDER BY n)
          FROM jsonb_array_elements(undodb._ddl_statements(current_query())) WITH ORDINALITY e (s, n)
          GROUP BY 1) kinds (kind, statements)
    WHERE kind IS NOT NULL;
  END IF;
  -- A rollback inside the text takes the count back too, so any of its drops may be the one.
  IF command LIKE 'drop %' AND current_query() ~* $re$\mrollback\M$re$ THEN
    RETURN nullif(ARRAY(SELECT jsonb_array_elements_text(s)
                        FROM jsonb_array_elements(state -> 'statements' -> command) s), '{}');
  END IF;
  seen := coalesce((state -> 'seen' -> command)::int, 0);
  PERFORM set_config('undodb.script', jsonb_set(state, ARRAY['seen', command], to_jsonb(seen + 1))::text, false);
  RETURN nullif(undodb._text_array(coalesce(state -> 'statements' -> command -> seen,
                                            state -> 'statements' -> command -> -1)), '{}');
END $$;

-- The words of the DDL that is starting. Inside a function, the error context quotes its text.
CREATE OR REPLACE FUNCTION undodb._starting_statement(tag text, context text) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  command text := undodb._command(string_to_array(lower(tag), ' '));
BEGIN
  IF context IS NULL THEN
    RETURN undodb._running_statement(command);
  END IF;
  -- One EXECUTE can hold several such statements, and nothing says which is running.
  RETURN (SELECT nullif(array_agg(word ORDER BY n, place), '{}')
          FROM jsonb_array_elements(undodb._ddl_statements(
                 substring(split_part(context, E'"\nPL/pgSQL function ', 1) FROM '"(.*)'))) WITH ORDINALITY e (s, n),
               jsonb_array_elements_text(s) WITH ORDINALITY w (word, place)
          WHERE undodb._command(undodb._text_array(s)) = command);
END $$;
