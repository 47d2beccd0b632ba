-- The commands that take a step back, and running them.

-- A new object may get privileges by default, so all who could have any lose them first.
CREATE OR REPLACE FUNCTION undodb._regrant_sql(before jsonb, after jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN after IS NOT NULL OR by_default IS NOT NULL OR NOT before @> '{"is_default": true}'
                OR before ->> 'granted' LIKE 'SCHEMA %'
              THEN format('REVOKE ALL ON %s FROM %s CASCADE; %s', before ->> 'granted',
                          concat_ws(', ', 'PUBLIC', quote_ident(before ->> 'owner'), before ->> 'grantees',
                                    after ->> 'grantees', by_default),
                          before ->> 'make') END
  FROM (SELECT string_agg(undodb._grantees(defaclacl), ', ') FROM pg_default_acl) d (by_default)
$$;

-- "x IN (...)" on a varchar is printed in a form that parses to a different tree. One more cast keeps it the same.
CREATE OR REPLACE FUNCTION undodb._reparsable(definition text, kind text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN kind IN ('function', 'comment on', 'security label on') THEN definition
              ELSE replace(definition, '''::character varying])::text[]',
                           '''::character varying]::character varying[])::text[]') END
$$;

CREATE OR REPLACE FUNCTION undodb._rename_back_sql(before jsonb, after jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN before -> 'namespace' <> after -> 'namespace'
              THEN (after ->> 'move') || quote_ident(before ->> 'schema')
              ELSE (after ->> 'rename') || quote_ident(before ->> 'own_name') END
$$;

-- Makes a part again, or resets it if it is still there.
CREATE OR REPLACE FUNCTION undodb._remake_sql(kind text, before jsonb, after jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN kind = 'privileges on' THEN undodb._regrant_sql(before, after)
              WHEN after IS NOT NULL AND before ? 'reset' THEN undodb._reparsable(before ->> 'reset', kind)
              ELSE undodb._reparsable(before ->> 'make', kind) END
$$;

-- "state" is [last_value, is_called]. A sequence that is still there is never wound back.
CREATE OR REPLACE FUNCTION undodb._setval_sql(before jsonb, after jsonb, state jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT concat(
    format('SELECT pg_catalog.setval(%L, %s, %s)', undodb._root_name(before), state -> 0, state -> 1),
    CASE WHEN after IS NOT NULL
      THEN format(' FROM %s WHERE (last_value, is_called) < (%s, %s)', undodb._root_name(before),
                  state -> 0, state -> 1)
    END)
$$;

-- Replacing a view cannot take columns away. One that has gained some is dropped and made again, and so are
-- the parts that it has at present.
CREATE OR REPLACE FUNCTION undodb._with_views_remade(differences jsonb, present jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
  WITH d AS MATERIALIZED (SELECT *, undodb._root_name(part) AS root FROM undodb._each_difference(differences)),
  widened AS (SELECT root FROM d WHERE kind = 'column' AND before IS NULL AND fate IS NULL AND main ->> 'kind' = 'view')
  SELECT coalesce(jsonb_agg(difference ORDER BY n), '[]') FROM (
    SELECT n, CASE WHEN root IN (SELECT * FROM widened) THEN (differences -> (n::int - 1)) #- '{before,reset}'
                   ELSE differences -> (n::int - 1) END
    FROM d
    UNION ALL
    SELECT NULL, jsonb_build_object('before', p) FROM jsonb_array_elements(present) p
    WHERE undodb._root_name(p) IN (SELECT * FROM widened) AND p ->> 'kind' NOT IN ('view', 'column', 'owner of')
  ) all_of_them (n, difference)
$$;

-- Each command has its SQL, or a "task" for undodb._run_command. There are three phases: renames are taken back (0),
-- what the step made is unmade (1), and what it took is made (2). The ranks are listed in items.sql.
CREATE OR REPLACE FUNCTION undodb._inverse_commands(detail jsonb) RETURNS SETOF jsonb
LANGUAGE sql STABLE AS $$
  WITH d AS MATERIALIZED (
    SELECT *, part @> '{"is_inherited": true}' AS is_inherited, part @> '{"is_derived": true}' AS is_derived,
           (part ->> 'rank')::int AS rank,
           kind = 'column' AND fate IS NULL AND NOT part @> '{"is_generated": true}' AS has_values
    FROM undodb._each_difference(detail -> 'differences'))
  SELECT command FROM (
    -- Old names and schemas.
    SELECT 0, 0, n, after || jsonb_build_object('sql', undodb._rename_back_sql(before, after))
    FROM d WHERE is_renamed AND NOT is_inherited
      AND NOT (part @> '{"follows_table": true}' AND before -> 'namespace' <> after -> 'namespace')
    UNION ALL
    -- Parts that the step made or changed, unless they go with something else or can be reset.
    SELECT 1, -rank, -n, after || jsonb_build_object('sql', after ->> 'unmake', 'removes', true) FROM d
    WHERE NOT is_renamed AND after ? 'unmake' AND NOT is_inherited AND NOT is_derived
      AND NOT after @> '{"is_parents": true}'
      AND (fate IS NULL OR after ? 'is_main' OR after @> '{"is_link": true}')
      AND (before IS NULL OR NOT (before ? 'reset' OR kind = 'column'))
    UNION ALL
    -- Parts that it dropped or changed, unless they come with something else or hold values.
    SELECT 2, rank, n, before || jsonb_build_object('sql', undodb._remake_sql(kind, before, after))
    FROM d WHERE NOT is_renamed AND before IS NOT NULL AND NOT is_derived AND NOT has_values
      AND NOT (kind = 'column' AND (fate IS NOT NULL OR after IS NOT NULL))
      AND (kind <> 'owner of' OR fate IS NULL OR main ->> 'kind' = 'schema')
      AND (NOT is_inherited OR (fate = 'dropped' AND NOT main @> '{"is_child": true}'))
    UNION ALL
    -- Columns whose values were saved, all of a table's at once.
    SELECT 2, 32, min(n), jsonb_build_object(
      'task', 'columns', 'name', 'the columns of ' || undodb._root_name(before), 'table', undodb._root_name(before),
      'parts', jsonb_agg(before || CASE WHEN after IS NULL THEN '{"is_gone": true}' ELSE '{}' END::jsonb ORDER BY n))
    FROM d WHERE NOT is_renamed AND has_values AND NOT is_inherited AND NOT is_derived AND before IS NOT NULL
      AND (after IS NULL OR detail -> 'altered' ? (before ->> 'own_name')) GROUP BY undodb._root_name(before)
    UNION ALL
    -- Columns whose change of type kept every value.
    SELECT 2, 32, n, before || jsonb_build_object('task', 'retype', 'table', undodb._root_name(before)) FROM d
    WHERE NOT is_renamed AND kind = 'column' AND NOT is_inherited AND NOT is_derived AND before IS NOT NULL
      AND after IS NOT NULL AND NOT detail -> 'altered' ? (before ->> 'own_name')
    UNION ALL
    -- The rows of dropped tables.
    SELECT 2, 35, n, before || jsonb_build_object('task', 'rows', 'table', undodb._root_name(before)) FROM d
    WHERE after IS NULL AND before @> '{"holds_rows": true}'
    UNION ALL
    -- Where each sequence stood.
    SELECT 2, rank + 1, n, before || jsonb_build_object('sql', undodb._setval_sql(before, after, state))
    FROM d, jsonb_extract_path(detail, 'sequences_at', before ->> 'name') state
    WHERE kind = 'sequence' AND jsonb_typeof(state) = 'array' AND NOT is_renamed
      AND (after IS NULL OR before ->> 'reset' NOT LIKE '% INCREMENT -%')
  ) commands (phase, rank, n, command)
  WHERE command ? 'task' OR command ->> 'sql' IS NOT NULL ORDER BY phase, rank, n
$$;

-- Making an object can run its owner's code, so the owner does it. An owner who was given the object may not be
-- allowed to create in its schema, and is lent that right for the one command.
CREATE OR REPLACE FUNCTION undodb._run_as_its_owner(command jsonb, path text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  lent text := (SELECT string_agg(privilege, ', ') FROM unnest('{CREATE,USAGE}'::text[]) privilege
                WHERE NOT has_schema_privilege(command ->> 'owner', command ->> 'schema', privilege));
BEGIN
  IF lent IS NOT NULL THEN
    EXECUTE format('GRANT %s ON SCHEMA %I TO %I', lent, command ->> 'schema', command ->> 'owner');
  END IF;
  PERFORM undodb._as_role((command ->> 'owner')::name, command ->> 'sql', false, path);
  IF lent IS NOT NULL THEN
    EXECUTE format('REVOKE %s ON SCHEMA %I FROM %I', lent, command ->> 'schema', command ->> 'owner');
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._run_command(step undodb.schema_changes, command jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  CASE coalesce(command ->> 'task', '')
    WHEN 'rows' THEN PERFORM undodb._load_rows(step, command ->> 'table', command ->> 'path');
    WHEN 'columns' THEN PERFORM undodb._restore_columns(step, command ->> 'table', command -> 'parts');
    WHEN 'retype' THEN PERFORM undodb._retype_in_place(command ->> 'table', command);
    ELSE
      IF command ? 'by_installer' THEN
        EXECUTE command ->> 'sql';
      ELSE
        PERFORM undodb._run_as_its_owner(command, format('pg_catalog, %I, public, pg_temp', command ->> 'schema'));
      END IF;
  END CASE;
END $$;

-- The ranks give a good order but cannot give a perfect one: a function may use a view that uses a function.
-- What fails is tried again for as long as others succeed. A failure that remains is a conflict.
CREATE OR REPLACE FUNCTION undodb._run_commands(step undodb.schema_changes, commands jsonb[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  command jsonb;
  postponed jsonb[];
  failure text;
BEGIN
  LOOP
    postponed := '{}';
    failure := NULL;
    FOREACH command IN ARRAY commands LOOP
      BEGIN
        PERFORM undodb._run_command(step, command);
      EXCEPTION WHEN OTHERS THEN
        IF left(SQLSTATE, 2) IN ('08', '40', '53', '57', '58', 'XX') OR SQLSTATE IN ('55P03', 'UD005') THEN
          RAISE;
        END IF;
        postponed := postponed || command;
        -- Other messages can quote values that the caller may not see.
        failure := coalesce(failure, format(
          '%s cannot be %s: %s', command ->> 'name', CASE WHEN command ? 'removes' THEN 'removed' ELSE 'put back' END,
          CASE WHEN left(SQLSTATE, 2) IN ('0A', '23', '2B', '3F', '42', '55', 'UD') THEN SQLERRM
               ELSE undodb._old_values_rejected(SQLSTATE) END));
      END;
    END LOOP;
    EXIT WHEN cardinality(postponed) IN (0, cardinality(commands));
    commands := postponed;
  END LOOP;
  IF failure IS NOT NULL THEN
    PERFORM undodb._schema_conflict(coalesce(postponed[1] ->> 'table', undodb._root_name(postponed[1])), failure);
  END IF;
END $$;
