-- What the catalog must look like before a step is undone, and after.

CREATE OR REPLACE FUNCTION undodb._schema_conflict(object text, reason text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD001', format('Conflict in %s: %s. Nothing was changed. Undo or remove the later change first.',
                                      object, reason),
                      jsonb_build_array(jsonb_build_object('table_name', object, 'reason', reason))::text)
$$;

CREATE OR REPLACE FUNCTION undodb._parts_by_name(parts jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(p ->> 'name', p), '{}') FROM jsonb_array_elements(parts) p);
END $$;

-- The names of the parts "before" or "after" a step, as the keys of an object.
CREATE OR REPLACE FUNCTION undodb._names_on_side(differences jsonb, side text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(d -> side ->> 'name', true), '{}')
          FROM jsonb_array_elements(differences) d WHERE d ? side);
END $$;

-- A reset drops a schema and makes it again, often in two transactions. The new one may stand in for the old while
-- it holds nothing but the bare undo.
CREATE OR REPLACE FUNCTION undodb._may_stand_in(present jsonb) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT CASE present ->> 'kind'
    WHEN 'schema' THEN NOT EXISTS (
      SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = (present ->> 'root_oid')::oid
        AND objid NOT IN (SELECT function_id FROM undodb._bare_undos() WHERE is_ours))
    WHEN 'function' THEN (present ->> 'root_oid')::oid IN (SELECT function_id FROM undodb._bare_undos() WHERE is_ours)
    ELSE false END
$$;

-- A dropped root that has a stand-in is not made again, and its other parts count as changed into the stand-in's.
CREATE OR REPLACE FUNCTION undodb._with_stand_ins(differences jsonb, by_name jsonb, made jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(CASE WHEN stand_in IS NULL THEN d ELSE d || jsonb_build_object('after', stand_in) END
                              ORDER BY n), '[]')
    FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n),
         LATERAL (SELECT CASE WHEN NOT d ? 'after' AND NOT made ? (d -> 'before' ->> 'name')
                              THEN by_name -> (d -> 'before' ->> 'name') END) s (stand_in)
    WHERE stand_in IS NULL OR NOT stand_in ? 'is_main');
END $$;

-- Raises if later work is in the way. Returns the differences to take back, given what stands in for dropped objects.
CREATE OR REPLACE FUNCTION undodb._require_step_untouched(differences jsonb, present jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  obstacle record;
  by_name jsonb := undodb._parts_by_name(present);
  made jsonb := undodb._names_on_side(differences, 'after');
BEGIN
  SELECT undodb._root_name(part) AS object, reason INTO obstacle FROM undodb._each_difference(differences), LATERAL (
    SELECT CASE
      WHEN fate = 'created' AND after ? 'is_incidental' THEN NULL
      WHEN after IS NOT NULL AND NOT by_name ? (after ->> 'name')
        THEN format('%s has been dropped or renamed since', after ->> 'name')
      WHEN after -> 'table_id' <> by_name -> (after ->> 'name') -> 'table_id' THEN 'another table has taken its name'
      WHEN NOT is_renamed AND after -> 'gist' <> by_name -> (after ->> 'name') -> 'gist'
        THEN format('%s has been changed since', after ->> 'name')
      WHEN by_name ? (before ->> 'name') AND NOT made ? (before ->> 'name')
           AND NOT coalesce(undodb._may_stand_in(by_name -> (main ->> 'name')) AND fate = 'dropped', false)
        THEN format('the name of %s has been taken', before ->> 'name')
    END) judged (reason)
  WHERE reason IS NOT NULL ORDER BY (part ? 'is_main') DESC, n LIMIT 1;
  IF FOUND THEN
    PERFORM undodb._schema_conflict(obstacle.object, obstacle.reason);
  END IF;
  RETURN undodb._with_stand_ins(differences, by_name, made);
END $$;

-- Raises unless all that the step took is back, and the undo took nothing but what the step made.
CREATE OR REPLACE FUNCTION undodb._require_step_reversed(differences jsonb, undone jsonb, present jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
  obstacle record;
  by_name jsonb := undodb._parts_by_name(present);
  made jsonb := undodb._names_on_side(differences, 'after');
  taken jsonb := undodb._names_on_side(differences, 'before');
BEGIN
  SELECT undodb._root_name(part) AS object, reason INTO obstacle FROM (
    SELECT before, format('%s would not come back as it was', before ->> 'name')
    FROM undodb._each_difference(differences)
    WHERE before IS NOT NULL AND (NOT by_name ? (before ->> 'name')
                                  OR (NOT is_renamed AND kind <> 'view'
                                      AND undodb._gist(before) <> undodb._gist(by_name -> (before ->> 'name'))))
      -- After an upgrade of Postgres, a NOT NULL comes back as a named constraint, and the default privileges are more.
      AND NOT (kind = 'NOT NULL of' AND current_setting('server_version_num')::int >= 180000)
      AND (before @> '{"is_default": true}' AND by_name -> (before ->> 'name') @> '{"is_default": true}') IS NOT TRUE
    UNION ALL
    SELECT after, format('%s would be left behind', after ->> 'name') FROM undodb._each_difference(differences)
    WHERE by_name ? (after ->> 'name') AND NOT taken ? (after ->> 'name')
    UNION ALL
    SELECT before, format('%s was added later, and would be lost', before ->> 'name')
    FROM undodb._each_difference(undone)
    WHERE before IS NOT NULL AND NOT made ? (before ->> 'name') AND NOT (before ? 'is_incidental' AND after IS NULL)
      AND (NOT by_name ? (before ->> 'name') OR undodb._gist(before) <> undodb._gist(by_name -> (before ->> 'name')))
  ) found (part, reason) LIMIT 1;
  IF FOUND THEN
    PERFORM undodb._schema_conflict(obstacle.object, obstacle.reason);
  END IF;
END $$;

-- Whether any row holds something other than this constant, which may be NULL.
CREATE OR REPLACE FUNCTION undodb._has_other_values(rel oid, column_name text, constant text) RETURNS boolean
LANGUAGE sql AS $$
  SELECT undodb._ask_table(rel, format(
    'pg_catalog.bool_or(pg_catalog.num_nonnulls(t.%1$I) = 1 '
    'AND pg_catalog.concat(t.%1$I) COLLATE "C" IS DISTINCT FROM %2$L OR pg_catalog.num_nulls(t.%1$I, %2$L) = 1)',
    column_name, constant))::boolean
$$;

CREATE OR REPLACE FUNCTION undodb._require_contents(contents jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  noted record;
  rel oid;
BEGIN
  FOR noted IN
    SELECT * FROM jsonb_to_recordset(contents) c ("table" text, what text, columns text[], digest text, constant text)
  LOOP
    rel := noted."table"::regclass;
    IF undodb._keeps_one_snapshot() AND NOT undodb._wrote_root('pg_class'::regclass, rel) THEN
      PERFORM undodb._fail('UD005',
                           'This undo drops stored values, so it must see the newest rows. Run it at READ COMMITTED.');
    END IF;
    IF (CASE WHEN noted.digest IS NOT NULL THEN undodb._digest_rows(rel, noted.columns) <> noted.digest
             ELSE undodb._has_other_values(rel, noted.columns[1], noted.constant) END) THEN
      PERFORM undodb._schema_conflict(noted."table", noted.what);
    END IF;
  END LOOP;
EXCEPTION WHEN undefined_column OR undefined_table THEN
  PERFORM undodb._schema_conflict(noted."table", 'it or its columns have been renamed or dropped since');
END $$;
