-- What the catalog must look like before a schema change is undone, and after. A conflict is {table_name, reason}, with
-- the names of the "items" that it keeps from being undone.

CREATE OR REPLACE FUNCTION undodb._raise_schema_conflicts(conflicts jsonb) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
  IF conflicts <> '[]' THEN
    PERFORM undodb._fail('UD001', format('Conflict in %s: %s. Nothing was changed. %s',
                                         conflicts -> 0 ->> 'table_name', conflicts -> 0 ->> 'reason',
                                         CASE WHEN conflicts -> 0 ->> 'next' IS NULL THEN 'Undo or remove the later change first.'
                                              ELSE undodb._advice(conflicts -> 0 ->> 'next') END), conflicts::text);
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._schema_conflict(item jsonb, reason text) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT jsonb_build_object('table_name', undodb._object_name(item), 'reason', reason, 'items', jsonb_build_array(item -> 'name'))
$$;

-- A reset drops a schema and makes it again, often in two transactions. The new one may stand in for the old while
-- it holds nothing but the bare undo.
CREATE OR REPLACE FUNCTION undodb._may_stand_in(present jsonb) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT CASE present ->> 'kind'
    WHEN 'schema' THEN NOT EXISTS (
      SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = (present ->> 'object_oid')::oid
        AND objid NOT IN (SELECT function_id FROM undodb._bare_undos() WHERE is_ours))
    WHEN 'function' THEN (present ->> 'object_oid')::oid IN (SELECT function_id FROM undodb._bare_undos() WHERE is_ours)
    ELSE false END
$$;

-- A dropped object that has a stand-in is not made again, and its other items count as changed into the stand-in's.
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

-- Whether an item that was made again is the one that it should be. An undo that came between may have made it again too.
CREATE OR REPLACE FUNCTION undodb._is_equivalent(wanted jsonb, present jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT (undodb._normalized_definition(wanted) = undodb._normalized_definition(present)
          AND (wanted -> 'variant' <> present -> 'variant' OR wanted -> 'is_local' <> present -> 'is_local') IS NOT TRUE)
      -- An upgrade of Postgres can add to the privileges that an owner has by default.
      OR (wanted @> '{"is_default": true}' AND present @> '{"is_default": true}')
$$;

-- Raises if later work is in the way. Returns the differences to take back, given what stands in for dropped objects.
CREATE OR REPLACE FUNCTION undodb._require_untouched(differences jsonb, present jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  by_name jsonb := undodb._items_by_name(present);
  made jsonb := undodb._names_on_side(differences, 'after');
BEGIN
  PERFORM undodb._raise_schema_conflicts(jsonb_agg(undodb._schema_conflict(item, reason) ORDER BY (item ? 'is_main') DESC, n))
  FROM undodb._each_difference(differences), jsonb_extract_path(by_name, after ->> 'name') now, LATERAL (
    SELECT CASE
      WHEN fate = 'created' AND after ? 'is_incidental' THEN NULL
      WHEN after IS NOT NULL AND now IS NULL THEN format('%s has been dropped or renamed since', after ->> 'name')
      WHEN after -> 'table_id' <> now -> 'table_id' THEN 'another table has taken its name'
      WHEN NOT is_renamed AND after IS NOT NULL AND undodb._is_redefined(after, now)
           -- Printing and parsing move brackets and casts, so one that has been made again may differ in those.
           AND NOT (after -> 'key' <> now -> 'key' AND kind IN ('constraint', 'index', 'default of', 'policy') AND undodb._is_equivalent(after, now))
        THEN format('%s has been changed since', after ->> 'name')
      WHEN by_name ? (before ->> 'name') AND NOT made ? (before ->> 'name')
           AND NOT coalesce(undodb._may_stand_in(by_name -> (main ->> 'name')) AND fate = 'dropped', false)
        THEN format('the name of %s has been taken', before ->> 'name')
    END) judged (reason)
  WHERE reason IS NOT NULL;
  RETURN undodb._with_stand_ins(differences, by_name, made);
END $$;

-- Raises unless all that the change took is back, and the undo took nothing but what the change made. "undone" are the
-- undo's own differences.
CREATE OR REPLACE FUNCTION undodb._require_reversed(differences jsonb, undone jsonb, present jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  by_name jsonb := undodb._items_by_name(present);
  made jsonb := undodb._names_on_side(differences, 'after');
  taken jsonb := undodb._names_on_side(differences, 'before');
BEGIN
  PERFORM undodb._raise_schema_conflicts(jsonb_agg(undodb._schema_conflict(item, format(reason, item ->> 'name')))) FROM (
    SELECT before, '%s would not come back as it was' FROM undodb._each_difference(differences)
    WHERE before IS NOT NULL
      AND (NOT by_name ? (before ->> 'name')
           OR (NOT is_renamed AND kind NOT IN ('view', 'materialized view') AND NOT undodb._is_equivalent(before, by_name -> (before ->> 'name'))))
      -- After an upgrade of Postgres, a NOT NULL comes back as a named constraint.
      AND NOT (kind = 'NOT NULL of' AND current_setting('server_version_num')::int >= 180000)
    UNION ALL
    SELECT before, '%s names a table''s columns by position, and their order has changed' FROM undodb._each_difference(differences)
    WHERE NOT is_renamed AND before -> 'positions' <> by_name -> (before ->> 'name') -> 'positions'
    UNION ALL
    SELECT after, '%s would be left behind' FROM undodb._each_difference(differences)
    WHERE by_name ? (after ->> 'name') AND NOT taken ? (after ->> 'name')
    UNION ALL
    SELECT before, '%s was added later, and would be lost' FROM undodb._each_difference(undone)
    WHERE before IS NOT NULL AND NOT made ? (before ->> 'name') AND NOT before ? 'copy_of'
      AND (before ? 'is_incidental' AND after IS NULL AND (fate = 'dropped' OR NOT by_name ? undodb._host_name(before))) IS NOT TRUE
      AND (NOT by_name ? (before ->> 'name') OR kind <> 'view' AND NOT undodb._is_equivalent(before, by_name -> (before ->> 'name')))
  ) found (item, reason);
END $$;

-- The name of the item that a comment or a column's privileges are on.
CREATE OR REPLACE FUNCTION undodb._host_name(item jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT lower(split_part(host, ' ', 1)) || substr(host, strpos(host, ' '))
  FROM substr(item ->> 'name', strpos(item ->> 'name', ' on ') + 4) host
$$;

-- Nothing but its query can fill a materialized view.
CREATE OR REPLACE FUNCTION undodb._require_views_as_filled(differences jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._raise_schema_conflicts(jsonb_agg(undodb._schema_conflict(
    item, format('%s would be filled with other rows than it had. on_conflict merge accepts that', item ->> 'name'))))
  FROM jsonb_path_query(differences, '$[*].before ? (exists(@.digest))') item, to_regclass(undodb._object_name(item)) rel
  WHERE undodb._digest_rows(rel, undodb._stored_columns(rel)) <> item ->> 'digest';
END $$;

-- Whether any row holds something other than this constant, which may be NULL.
CREATE OR REPLACE FUNCTION undodb._has_other_values(rel oid, column_name text, constant text) RETURNS boolean
LANGUAGE sql AS $$
  SELECT undodb._ask_table(rel, format(
    'pg_catalog.bool_or(pg_catalog.num_nonnulls(t.%1$I) = 1 '
    'AND pg_catalog.concat(t.%1$I) COLLATE "C" IS DISTINCT FROM %2$L OR pg_catalog.num_nulls(t.%1$I, %2$L) = 1)',
    column_name, constant))::boolean
$$;

-- Why the table no longer holds what a schema change left in it, or NULL. "noted" is from undodb._contents_of.
CREATE OR REPLACE FUNCTION undodb._why_contents_differ(noted jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  rel oid;
BEGIN
  IF noted ? 'is_too_large' THEN
    RETURN 'its values were too many to note';
  END IF;
  rel := (noted ->> 'table')::regclass;
  IF undodb._keeps_one_snapshot() AND NOT undodb._wrote_object('pg_class'::regclass, rel) THEN
    PERFORM undodb._fail('UD005', 'This undo drops stored values, so it must see the newest rows. Run it at READ COMMITTED.');
  END IF;
  RETURN CASE WHEN CASE WHEN noted ->> 'digest' IS NOT NULL THEN undodb._digest_rows(rel, undodb._text_array(noted -> 'columns')) <> noted ->> 'digest'
                        ELSE undodb._has_other_values(rel, noted -> 'columns' ->> 0, noted ->> 'constant') END THEN noted ->> 'what' END;
EXCEPTION WHEN undefined_column OR undefined_table THEN
  RETURN 'it or its columns have been renamed or dropped since';
END $$;

-- The contents that later work has changed, each with its "reason", and the "items" whose undo would destroy that work.
CREATE OR REPLACE FUNCTION undodb._changed_contents(contents jsonb, differences jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  WITH concerned AS MATERIALIZED (
    SELECT noted, jsonb_agg(after -> 'name') AS items
    FROM jsonb_array_elements(contents) noted JOIN undodb._each_difference(differences) ON undodb._object_name(after) = noted ->> 'table'
    WHERE kind = 'table' AND before IS NULL OR kind = 'column' AND (noted -> 'columns' ? (after ->> 'own_name')) IS NOT FALSE GROUP BY noted)
  SELECT noted || jsonb_build_object('table_name', noted -> 'table', 'reason', reason, 'items', items)
  FROM concerned, undodb._why_contents_differ(noted) reason WHERE reason IS NOT NULL;
END $$;
