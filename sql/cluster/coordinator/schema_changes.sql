-- Schema changes on a cluster. Those to the coordinator's plain tables are recorded as usual. Citus passes all others on
-- to the workers, where undodb does not follow them, so they are irreversible.

CREATE OR REPLACE FUNCTION undodb._why_beyond_the_coordinator(objects undodb.object[]) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('on a cluster, undodb cannot take back a schema change to %s', pg_describe_object(class, id, 0)) FROM unnest(objects)
  WHERE pg_describe_object(class, id, 0) IS NOT NULL
    AND CASE WHEN class = 'pg_class'::regclass
             THEN undodb._is_sharded(coalesce(pg_partition_root(id), id)) OR (class, id) IN (SELECT classid, objid FROM pg_dist_object)
             ELSE (pg_identify_object(class, id, 0)).schema IS DISTINCT FROM 'pg_temp' END
  ORDER BY undodb._is_sharded(id) DESC LIMIT 1
$$;

-- Citus's own commands on shards are no schema changes of the application's.
CREATE OR REPLACE FUNCTION undodb._open_command(tag text, call_stack text, path name[]) RETURNS text
LANGUAGE sql AS $$
  SELECT CASE WHEN undodb._serves_another_node() OR strpos(call_stack, 'worker_apply_') > 0 THEN '-'
              ELSE undodb._core_open_command(tag, call_stack, path) END
$$;

-- Nothing is described or saved, since undodb's queries on the shards would wait for the statement's own locks.
CREATE OR REPLACE FUNCTION undodb._open_change(statements jsonb, path name[], only_to_save boolean DEFAULT false)
RETURNS undodb.open_schema_changes LANGUAGE plpgsql AS $$
DECLARE
  surveyed record := undodb._survey(statements, path);
  change undodb.open_schema_changes := undodb._blank_change(path);
  obstacle text := undodb._why_beyond_the_coordinator(surveyed.objects);
BEGIN
  IF NOT undodb._has_shards(ARRAY(SELECT id FROM unnest(surveyed.objects) WHERE class = 'pg_class'::regclass)) THEN
    change := undodb._core_open_change(statements, path, only_to_save);
  ELSE
    PERFORM undodb._guard_drop(obstacle) FROM unnest(surveyed.at_stake) rel WHERE undodb._table_id(rel) IS NOT NULL;
    change.statements := statements;
    change.objects := surveyed.objects;
    change.items := NULL;
    change.retypes := surveyed.retypes;
  END IF;
  IF change.id IS NOT NULL THEN
    change.obstacles := array_remove(change.obstacles || obstacle, NULL);
    -- Such a command drops no key, and ends in another transaction.
    PERFORM undodb._note_cascades() WHERE NOT statements @> '[["concurrently"]]';
  END IF;
  RETURN change;
END $$;

CREATE OR REPLACE FUNCTION undodb._compare_harmlessly(open undodb.open_schema_changes, created undodb.object[])
RETURNS undodb.schema_changes LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._keep_dropped_cascades();
  IF open.obstacles = '{}' THEN
    open.obstacles := array_remove(ARRAY[undodb._why_beyond_the_coordinator(created)], NULL);
  END IF;
  -- The shards' values are not compared, so any USING that is more than one cast counts as recomputing them.
  PERFORM undodb._note_recomputed(rel, r."column")
  FROM jsonb_to_recordset(open.retypes) r ("column" text, conversion text, tables oid[]), unnest(r.tables) rel
  WHERE open.items IS NULL AND r.conversion IN ('casts', 'computed');
  -- Shards store no layouts, so one is stored here for each table that a changed type may be part of.
  PERFORM undodb._layout(logicalrelid, id) FROM pg_dist_partition, undodb._table_id(logicalrelid) id
  WHERE id IS NOT NULL AND 'pg_type'::regclass IN (SELECT class FROM unnest(open.objects));
  RETURN undodb._core_compare_harmlessly(open, created);
END $$;

-- A shard on the coordinator is rewritten after its table, and for the same reason.
CREATE OR REPLACE FUNCTION undodb._note_recomputed(rel oid, column_name text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._core_note_recomputed(rel, column_name) WHERE NOT undodb._is_shard(rel)
$$;

CREATE OR REPLACE FUNCTION undodb._reverse_in_turn(plan undodb.plan, changes undodb.schema_changes[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  sharded oid[] := ARRAY(
    SELECT DISTINCT rel FROM unnest(changes) c, jsonb_path_query(c.differences, '$[*].*') item,
         LATERAL (VALUES ((item ->> 'object_oid')::oid), (to_regclass(item ->> 'table'))) named (rel)
    WHERE undodb._is_sharded(rel));
BEGIN
  IF sharded <> '{}' THEN
    PERFORM undodb._raise_failure(sharded, 'Citus keeps the table in shards now, so a schema change to it cannot be taken back');
  ELSIF EXISTS (SELECT FROM unnest(changes) c WHERE c.obstacles <> '{}') THEN
    PERFORM undodb._fail('UD007', 'On a cluster, no part of an irreversible schema change is taken back. undodb.salvage copies out what it saved.');
  END IF;
  RETURN undodb._core_reverse_in_turn(plan, changes);
END $$;
