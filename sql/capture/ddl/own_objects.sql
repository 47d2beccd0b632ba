-- Keeps undodb's own objects from the loops and tools that reset a database by dropping or emptying all that is in it.

CREATE OR REPLACE FUNCTION undodb._refuse_own_objects() RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD005', 'The schema undodb holds the undo history. Tell your migration tool to leave it alone, '
                               'or run: undodb uninstall')
$$;

CREATE OR REPLACE FUNCTION undodb._keep_own_objects() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  -- pg_repack drops only its trigger and the indexes that it has rebuilt, and if it is refused it tries again for ever.
  IF current_setting('undodb.own_ddl', true) IS DISTINCT FROM 'on' AND current_setting('application_name') <> 'pg_repack' THEN
    PERFORM undodb._refuse_own_objects() FROM pg_event_trigger_dropped_objects()
    WHERE original AND (schema_name = 'undodb' OR (object_type, object_name) = ('extension', 'undodb_native'));
  END IF;
END $$;

-- Dropping the schema drops the event triggers before sql_drop could fire, so that is refused as the statement starts.
CREATE OR REPLACE FUNCTION undodb._keep_own_schema(statements jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._refuse_own_objects() FROM jsonb_array_elements(statements) statement, undodb._text_array(statement) tokens
  WHERE CASE tokens[2] WHEN 'schema' THEN tokens && ARRAY['undodb', '"undodb'] AND tokens[cardinality(tokens)] = 'cascade'
                       ELSE ('pg_namespace'::regclass, 'undodb'::regnamespace)::undodb.object = ANY (undodb._belongings(tokens, '{o}')) END;
END $$;

-- A parallel restore empties each table before it loads it.
CREATE OR REPLACE FUNCTION undodb._keep_own_rows() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF current_setting('undodb.own_ddl', true) IS DISTINCT FROM 'on' AND current_setting('application_name') <> 'pg_restore' THEN
    PERFORM undodb._refuse_own_objects();
  END IF;
  RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION undodb._guard_own_tables() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  rel regclass;
BEGIN
  FOR rel IN
    SELECT oid FROM pg_class c WHERE relnamespace = 'undodb'::regnamespace AND relkind = 'r'
      AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'keep_rows')
  LOOP
    PERFORM undodb._own_ddl(format('CREATE TRIGGER keep_rows AFTER TRUNCATE ON %s EXECUTE FUNCTION undodb._keep_own_rows();
                                    ALTER TABLE %1$s ENABLE ALWAYS TRIGGER keep_rows', rel));
  END LOOP;
END $$;
