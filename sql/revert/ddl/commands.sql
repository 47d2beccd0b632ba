-- Running the commands of an undo.

-- Making an object can run its owner's code, so the owner does it. An owner who was given the object may not be
-- allowed to create in its schema, and is lent that right for the one command.
CREATE OR REPLACE FUNCTION undodb._run_as_its_owner(item jsonb, commands text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  lent text := (SELECT string_agg(privilege, ', ') FROM unnest('{CREATE,USAGE}'::text[]) privilege
                WHERE NOT has_schema_privilege(item ->> 'owner', item ->> 'schema', privilege));
BEGIN
  IF lent IS NOT NULL THEN
    EXECUTE format('GRANT %s ON SCHEMA %I TO %I', lent, item ->> 'schema', item ->> 'owner');
  END IF;
  PERFORM undodb._as_role((item ->> 'owner')::name, commands, false,
                          concat_ws(', ', 'pg_catalog', quote_ident(item ->> 'schema'), 'public', 'pg_temp'));
  IF lent IS NOT NULL THEN
    EXECUTE format('REVOKE %s ON SCHEMA %I FROM %I', lent, item ->> 'schema', item ->> 'owner');
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._run_command(plan undodb.plan, change undodb.schema_changes, command jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  CASE coalesce(command ->> 'task', '')
    WHEN 'rows' THEN PERFORM undodb._load_rows(change, command ->> 'table', command ->> 'path');
    WHEN 'columns' THEN PERFORM undodb._restore_columns(plan, change, command ->> 'table', command -> 'items');
    WHEN 'retype' THEN PERFORM undodb._retype_in_place(command);
    WHEN 'sequence' THEN PERFORM undodb._reset_sequence(command);
    WHEN 'rebuild' THEN PERFORM undodb._rebuild(command);
    WHEN 'pour' THEN PERFORM undodb._pour(plan, command);
    ELSE
      IF command ? 'by_installer' THEN
        EXECUTE command ->> 'sql';
      ELSE
        PERFORM undodb._run_as_its_owner(command, command ->> 'sql');
      END IF;
  END CASE;
  IF command ? 'seal' THEN
    EXECUTE command ->> 'seal';
  END IF;
END $$;

-- The ranks give a good order but cannot give a perfect one: a function may use a view that uses a function. What fails
-- is tried again for as long as others succeed. Returns the failures that remain, as conflicts.
CREATE OR REPLACE FUNCTION undodb._run_commands(plan undodb.plan, change undodb.schema_changes, commands jsonb[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  command jsonb;
  postponed jsonb[];
  failures jsonb[];
  rows_in_the_way text;
BEGIN
  LOOP
    postponed := '{}';
    failures := '{}';
    FOREACH command IN ARRAY commands LOOP
      BEGIN
        PERFORM undodb._run_command(plan, change, command);
      EXCEPTION WHEN OTHERS THEN
        IF left(SQLSTATE, 2) IN ('08', '40', '53', '57', '58', 'XX') OR SQLSTATE IN ('55P03', 'UD005') THEN
          RAISE;
        END IF;
        GET STACKED DIAGNOSTICS rows_in_the_way = TABLE_NAME;
        postponed := postponed || command;
        -- Other messages can quote values that the caller may not see.
        failures := failures || jsonb_build_object(
          'table_name', coalesce(CASE SQLSTATE WHEN 'UDX01' THEN nullif(rows_in_the_way, '') END, command ->> 'table', undodb._object_name(command)),
          'items', CASE WHEN command ? 'items' THEN jsonb_path_query_array(command, '$.items.name') ELSE jsonb_build_array(command -> 'name') END,
          'reason', format('%s cannot be %s: %s', command ->> 'name', CASE WHEN command ? 'removes' THEN 'removed' ELSE 'put back' END,
                           CASE WHEN left(SQLSTATE, 2) IN ('0A', '23', '2B', '3F', '42', '54', '55', 'UD') THEN SQLERRM
                                ELSE undodb._old_values_rejected(SQLSTATE) END));
      END;
    END LOOP;
    EXIT WHEN cardinality(postponed) IN (0, cardinality(commands));
    commands := postponed;
  END LOOP;
  RETURN to_jsonb(failures);
END $$;
