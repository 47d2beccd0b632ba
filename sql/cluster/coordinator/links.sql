-- How the coordinator reaches a worker inside its own transaction.
--
-- Citus sends a query that names one shard to that shard's node, function calls and all. undodb.links is an empty
-- distributed table with shards on every worker, so each worker has a key that leads to it.

CREATE OR REPLACE FUNCTION undodb._workers() RETURNS TABLE (group_id int, name text, host text, port int, takes_shards boolean)
LANGUAGE sql STABLE AS $$
  SELECT groupid, nodename || ':' || nodeport, nodename, nodeport, shouldhaveshards FROM pg_dist_node
  WHERE groupid <> 0 AND noderole = 'primary' ORDER BY groupid
$$;

-- NULL if the worker has none of the table's shards.
CREATE OR REPLACE FUNCTION undodb._link_key(group_id int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
  links regclass := to_regclass('undodb.links');
  shards bigint[] := ARRAY(SELECT shardid FROM pg_dist_shard JOIN pg_dist_placement USING (shardid)
                           WHERE logicalrelid = links AND groupid = group_id);
  key int := 0;
BEGIN
  IF shards = '{}' THEN
    RETURN NULL;
  END IF;
  WHILE get_shard_id_for_distribution_column(links, key) <> ALL (shards) LOOP
    key := key + 1;
  END LOOP;
  RETURN key;
END $$;

-- Whether the node has a shard of a tracked table, other than a reference table's copy.
CREATE OR REPLACE FUNCTION undodb._has_tracked_shards(group_id int) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (
    SELECT FROM (SELECT DISTINCT logicalrelid FROM pg_dist_shard JOIN pg_dist_placement USING (shardid) WHERE groupid = group_id) held (rel)
    WHERE undodb._table_id(rel) IS NOT NULL AND NOT undodb._is_reference_table(rel))
$$;

-- What keeps the coordinator from seeing the whole history. An install mends each.
CREATE OR REPLACE FUNCTION undodb._node_faults() RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT fault FROM undodb.nodes n FULL JOIN undodb._workers() w USING (group_id), LATERAL (
    SELECT CASE WHEN w.name IS NULL THEN 'A worker that kept history has left the cluster'
                WHEN n.group_id IS NULL THEN CASE WHEN undodb._has_tracked_shards(group_id)
                                                  THEN format('The worker %s has shards, and undodb does not cover it yet', w.name) END
                WHEN undodb._link_key(group_id) IS NULL THEN format('The shards of undodb.links have left the worker %s', w.name) END
  ) found (fault) WHERE fault IS NOT NULL;
END $$;

-- The nodes that keep history. The coordinator comes first, and needs no key.
CREATE OR REPLACE FUNCTION undodb._links() RETURNS TABLE (group_id int, key int)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF undodb._own_group() <> 0 THEN
    PERFORM undodb._fail('UD005', 'This is a worker of a Citus cluster. Connect to the coordinator.');
  END IF;
  PERFORM undodb._fail('UD008', fault || ', so the history cannot be seen whole. Run: undodb install') FROM undodb._node_faults() fault;
  RETURN QUERY SELECT 0, NULL::int UNION ALL (SELECT n.group_id, undodb._link_key(n.group_id) FROM undodb.nodes n ORDER BY 1);
END $$;

-- SQL for the rows of a function call, made on the node with this key.
CREATE OR REPLACE FUNCTION undodb._on_node_sql(key int, call text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT format('SELECT answer.* FROM %s %s answer',
                '(SELECT pg_catalog.count(*) FROM undodb.links WHERE key OPERATOR(pg_catalog.=) ''' || key::text || ''') link,', call)
$$;

-- The same on every node. The caller says which columns it gives.
CREATE OR REPLACE FUNCTION undodb._on_nodes(call text) RETURNS SETOF record
LANGUAGE plpgsql SET citus.log_remote_commands = off SET citus.enable_router_execution = on SET standard_conforming_strings = on AS $$
DECLARE
  link record;
BEGIN
  FOR link IN SELECT * FROM undodb._links() LOOP
    RETURN QUERY EXECUTE undodb._on_node_sql(link.key, call);
  END LOOP;
END $$;

-- One connection to each node, for the rest of the transaction, so that each statement sees what the others wrote.
CREATE OR REPLACE FUNCTION undodb._keep_to_one_connection() RETURNS text
LANGUAGE sql AS $$
  SELECT pg_catalog.set_config('citus.multi_shard_modify_mode', 'sequential', true)
$$;

-- To be called before a function writes on the workers. Citus takes such a call for a read, and commits in two phases
-- only where it has sent a write of its own.
CREATE OR REPLACE FUNCTION undodb._commit_in_two_phases() RETURNS void
LANGUAGE plpgsql SET citus.all_modifications_commutative = on AS $$
BEGIN
  PERFORM undodb._keep_to_one_connection();
  IF EXISTS (SELECT FROM undodb._links() WHERE key IS NOT NULL) THEN
    DELETE FROM undodb.links WHERE true;
  END IF;
END $$;
