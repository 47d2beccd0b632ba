-- Sends the undo's queries on a sharded table to the shards.
--
-- Each such query names one table, as "t" or after INSERT INTO, and reads the staged rows from a work table. For each
-- shard the first becomes the shard, and the second the staged rows that belong there. That gives the same answer,
-- because Citus keeps every unique key, and every foreign key between distributed tables, within one shard.

-- The shard of each staged row of a table, or NULL where it goes to all. A key to look for goes by the row that it came from.
CREATE OR REPLACE FUNCTION undodb._staged_shards(root oid) RETURNS TABLE (id bigint, side int, image text, shard bigint)
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  places jsonb := (SELECT jsonb_object_agg(relid, (undodb._key_positions(relid, ARRAY[name]))[1])
                   FROM pg_temp.undodb_targets, undodb._distribution_column(relid) name
                   WHERE name IS NOT NULL AND undodb._distribution_column(root) IS NOT NULL);
BEGIN
  RETURN QUERY
  WITH valued AS MATERIALIZED (
    SELECT w.id, w.side, w.image, undodb._unquote((undodb._fields(coalesce(source.image, w.image)))[
             (places -> coalesce(source.relid, w.relid)::text)::int]) AS value
    FROM pg_temp.undodb_rows w
    LEFT JOIN pg_temp.undodb_rows source ON source.id = w.id AND source.side <> 0 AND w.side = 0 AND starts_with(w.image, '{')
    WHERE w.relid = root
  ), routes AS MATERIALIZED (  -- as the owner, since reading a value runs the checks of its domain
    SELECT r.id, r.value FROM undodb._core_as_owner(root, format(
      'SELECT pg_catalog.get_shard_id_for_distribution_column(%s::pg_catalog.oid, v), v FROM pg_catalog.unnest($1) v', root), true, NULL,
      ARRAY(SELECT DISTINCT v.value FROM valued v WHERE v.value IS NOT NULL)) r WHERE places IS NOT NULL
  )
  SELECT v.id, v.side, v.image COLLATE "default", r.id FROM valued v LEFT JOIN routes r ON r.value = v.value COLLATE "default";
END $$;

-- The SQL for each shard that has staged rows, with the common table expression that holds them.
CREATE OR REPLACE FUNCTION undodb._for_each_shard(root oid, template text)
RETURNS TABLE (shard bigint, name text, staged text, sql text) LANGUAGE plpgsql AS $$
BEGIN
  IF strpos(template, 't.tableoid = ANY') > 0 THEN
    PERFORM undodb._fail('UD005', format('A foreign key names one partition of %s, which undodb cannot check on a cluster.', root::regclass));
  END IF;
  RETURN QUERY
  WITH rows AS MATERIALIZED (SELECT * FROM undodb._staged_shards(root)), placed AS (
    SELECT r.shard, r.id, r.side, r.image FROM rows r WHERE r.shard IS NOT NULL
    UNION ALL
    SELECT s.shardid, r.id, r.side, r.image FROM rows r, pg_dist_shard s WHERE r.shard IS NULL AND s.logicalrelid = root
  ), shards AS (
    SELECT p.shard, shard_name(root, p.shard, false) AS name, format(
      'undodb_staged_%s AS MATERIALIZED (SELECT w.id, %s::pg_catalog.oid AS relid, w.side, w.image COLLATE "C" AS image FROM ROWS FROM (
         pg_catalog.unnest(%L::pg_catalog.int8[]), pg_catalog.unnest(%L::pg_catalog.int4[]), pg_catalog.unnest(%L::pg_catalog.text[])
       ) w (id, side, image))', p.shard, root, array_agg(p.id), array_agg(p.side), array_agg(p.image)) AS staged
    FROM placed p GROUP BY p.shard
  )
  SELECT s.shard, s.name, s.staged, replace(replace(replace(replace(template,
           'pg_temp.undodb_rows', 'undodb_staged_' || s.shard),
           format('undodb_%s_', root), format('undodb_shard%s_', s.shard)),
           format(' %s t', undodb._table_source(root)), format(' %s t', s.name)),
           format('INSERT INTO %s ', undodb._table_name(root)), format('INSERT INTO %s ', s.name))
  FROM shards s;
END $$;

-- Keeps Citus from moving the shards, or copying them to a new node, until the transaction ends.
CREATE OR REPLACE FUNCTION undodb._hold_shards(shards bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  share constant int := 5;
BEGIN
  PERFORM lock_shard_metadata(share, shards) WHERE shards <> '{}';
END $$;

CREATE OR REPLACE FUNCTION undodb._run_on(node int, owner name, statement text, path text, has_rows boolean, shards text[],
                                          reference_shards bigint[], kept_triggers text[], silences_keys boolean)
RETURNS TABLE (id bigint, value text)
LANGUAGE plpgsql SET citus.log_remote_commands = off SET citus.enable_router_execution = on AS $$
DECLARE
  link record;
  answer record;
BEGIN
  SELECT * INTO link FROM undodb._links() WHERE group_id = node;
  IF NOT FOUND THEN
    PERFORM undodb._fail('UD008', format('The worker %s has a copy of a reference table, and undodb does not cover it. Nothing was changed. %s', name,
      CASE WHEN takes_shards THEN 'Run: undodb install' ELSE 'Remove it from the cluster, or let it have shards and run: undodb install' END))
    FROM undodb._workers() WHERE group_id = node;
  END IF;
  FOR answer IN EXECUTE undodb._on_node_sql(link.key, format('undodb._run_on_node(%L, %L, %L, %L, %L, %L, %L, %L, %L)', owner, statement, path, has_rows,
                                                             shards, reference_shards, kept_triggers, silences_keys, current_setting('lock_timeout')))
  LOOP
    IF answer.error IS NULL THEN
      RETURN QUERY SELECT answer.id, answer.value;
    ELSIF answer.error ? 'state' THEN
      PERFORM undodb._fail(CASE WHEN answer.error ->> 'state' LIKE '23%' THEN 'UDX01' ELSE answer.error ->> 'state' END, answer.error ->> 'message');
    ELSIF NOT coalesce(undodb._is_allowed_table(to_regclass(answer.value)), false) THEN
      PERFORM undodb._fail('UDX01', format('restoring the rows would change %s, which is not recorded', answer.value));
    END IF;
  END LOOP;
END $$;

-- A reference table is read on the coordinator.
CREATE OR REPLACE FUNCTION undodb._as_owner(rel oid, statement text, has_rows boolean DEFAULT true, path text DEFAULT NULL,
                                            first text[] DEFAULT NULL, second text[] DEFAULT NULL)
RETURNS TABLE (id bigint, value text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  node record;
BEGIN
  IF NOT (undodb._is_sharded(rel) AND strpos(statement, 'pg_temp.undodb_rows') > 0
          AND strpos(statement, format(' %s t', undodb._table_source(rel))) > 0) THEN
    RETURN QUERY SELECT * FROM undodb._core_as_owner(rel, statement, has_rows, path, first, second);
    RETURN;
  END IF;
  PERFORM undodb._core_as_owner(rel, 'SELECT 0::pg_catalog.int8, NULL::pg_catalog.text');  -- raises if the owner cannot read it all
  FOR node IN
    WITH parts AS MATERIALIZED (SELECT * FROM undodb._for_each_shard(rel, statement))
    SELECT p.groupid, array_agg(shard) AS shards, string_agg(format('(WITH %s SELECT * FROM (%s) found)', staged, sql), ' UNION ALL ') AS query
    FROM parts JOIN pg_dist_placement p ON p.shardid = shard WHERE p.groupid = 0 OR NOT undodb._is_reference_table(rel)
    GROUP BY p.groupid ORDER BY p.groupid
  LOOP
    RETURN QUERY SELECT * FROM undodb._run_on(node.groupid, (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = rel), node.query,
                                              coalesce(path, undodb._search_path(rel)), true, '{}', '{}', '{}', false);
  END LOOP;
END $$;

-- The writes to one owner's sharded tables, as one statement for each node, so that foreign keys are checked at its end.
CREATE OR REPLACE FUNCTION undodb._write_shards(owner name, roots oid[], path text, pairing boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  kept_triggers text[] := ARRAY(SELECT format('%s.%I', part::regclass, tgname) FROM unnest(roots) root, undodb._with_partitions(root) part
                                JOIN pg_trigger t ON tgrelid = part WHERE undodb._is_user_trigger(t.oid) AND undodb._keeps_firing(t.oid));
  silences_keys boolean := NOT pairing AND undodb._has_shards(ARRAY(SELECT conrelid FROM undodb._keys_in_the_way()));
  node record;
BEGIN
  PERFORM undodb._hold_shards(ARRAY(SELECT DISTINCT coalesce(r.shard, s.shardid) FROM unnest(roots) root CROSS JOIN undodb._staged_shards(root) r
                                    LEFT JOIN pg_dist_shard s ON r.shard IS NULL AND s.logicalrelid = root));
  FOR node IN
    WITH parts AS MATERIALIZED (SELECT root, part.* FROM unnest(roots) root, undodb._for_each_shard(root, undodb._inverse_ctes(root, pairing)) part)
    SELECT p.groupid, format('WITH %s SELECT', string_agg(staged || ', ' || sql, ', ' ORDER BY root, shard)) AS statement, array_agg(name) AS names,
           coalesce(array_agg(shard) FILTER (WHERE undodb._is_reference_table(root)), '{}') AS reference_shards
    FROM parts JOIN pg_dist_placement p ON p.shardid = shard GROUP BY p.groupid ORDER BY p.groupid
  LOOP
    PERFORM undodb._run_on(node.groupid, owner, node.statement, path, false, node.names, node.reference_shards, kept_triggers, silences_keys);
  END LOOP;
END $$;

-- No foreign key joins a plain table to a sharded one, so the two kinds are written apart.
CREATE OR REPLACE FUNCTION undodb._write_owners_tables(roots oid[], path text, pairing boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  plain oid[] := ARRAY(SELECT root FROM unnest(roots) root WHERE NOT undodb._is_sharded(root));
  sharded oid[] := ARRAY(SELECT unnest(roots) EXCEPT SELECT unnest(plain));
BEGIN
  PERFORM undodb._core_write_owners_tables(plain, path, pairing) WHERE plain <> '{}';
  IF sharded <> '{}' THEN
    PERFORM undodb._commit_in_two_phases();
    PERFORM undodb._write_shards((SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = roots[1]), sharded, path, pairing);
    PERFORM undodb._take_own_writes(sharded);
  END IF;
END $$;

-- Brings what the shards recorded of the undo's writes here, where it is checked. The ids are given anew, since the check
-- goes by the coordinator's clock.
CREATE OR REPLACE FUNCTION undodb._take_own_writes(roots oid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  undo_id bigint := (undodb._latest_action()).id;
  change record;
BEGIN
  FOR change IN
    SELECT c.*, l.rel FROM undodb._node_changes(format('undodb._take_from_node(%L)', ARRAY[undo_id])) c
    LEFT JOIN (SELECT undodb._shape(table_id, columns), rel FROM unnest(roots) root, undodb._with_partitions(root) rel,
                      undodb._present_layout(rel) OFFSET 0) l (shape, rel) ON l.shape = c.shape
    ORDER BY c.id
  LOOP
    IF change.missed IS NOT NULL THEN
      RAISE SQLSTATE 'UDX01' USING MESSAGE = 'restoring the rows could not be recorded';
    ELSIF change.rel IS NULL THEN
      RAISE SQLSTATE 'UDX01' USING MESSAGE = 'restoring the rows would change another table too';
    END IF;
    PERFORM undodb._store(change.rel, undodb._layout(change.rel, undodb._table_id(change.rel)), change.op, change.before, change.after);
  END LOOP;
END $$;
