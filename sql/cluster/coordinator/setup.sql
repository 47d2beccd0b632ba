-- The install's steps for a cluster, and what the status says of it.

CREATE OR REPLACE FUNCTION undodb._is_entry_point(function_name name) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT undodb._core_is_entry_point(function_name) OR function_name IN (
    '_whole_history',
    -- called around the gate's writes, as its role
    '_core_begin_write', '_core_begin_plain_write', '_core_preview_write', '_core_finish_write', '_core_finish_plain_write',
    '_keep_to_one_connection', '_gather_write', '_links', '_on_node_sql', '_offer_changes', '_accept_offers')
$$;

CREATE OR REPLACE FUNCTION undodb._set_privileges() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  links regclass := to_regclass('undodb.links');
BEGIN
  PERFORM undodb._core_set_privileges();
  PERFORM undodb._own_ddl(format('GRANT SELECT ON %s TO PUBLIC', rel))
  FROM (SELECT links UNION SELECT to_regclass(shard_name(links, shardid, false)) FROM pg_dist_shard WHERE logicalrelid = links) here (rel)
  WHERE rel IS NOT NULL;
END $$;

-- Makes undodb.links anew, unless these workers, and no others, have its shards. Two each leave some for a new node.
CREATE OR REPLACE FUNCTION undodb._link_workers(wanted int[]) RETURNS void
LANGUAGE plpgsql SET undodb.own_ddl = on SET citus.shard_replication_factor = 1 AS $$
DECLARE
  closed int[] := ARRAY(SELECT group_id FROM undodb._workers() WHERE group_id = ANY (wanted) AND NOT takes_shards);
BEGIN
  IF NOT EXISTS (SELECT FROM undodb._workers() WHERE (group_id = ANY (wanted)) <> (undodb._link_key(group_id) IS NOT NULL)) THEN
    RETURN;
  END IF;
  PERFORM undodb._keep_to_one_connection();
  DROP TABLE IF EXISTS undodb.links;
  IF wanted <> '{}' THEN
    CREATE TABLE undodb.links (key oid PRIMARY KEY);  -- a type with which Citus will colocate none of the application's tables
    GRANT SELECT ON undodb.links TO PUBLIC;
    PERFORM citus_set_node_property(host, port, 'shouldhaveshards', true) FROM undodb._workers() WHERE group_id = ANY (closed);
    PERFORM create_distributed_table('undodb.links', 'key', shard_count => 2 * count(*)::int, colocate_with => 'none')
    FROM pg_dist_node WHERE noderole = 'primary' AND shouldhaveshards;
    PERFORM citus_set_node_property(host, port, 'shouldhaveshards', false) FROM undodb._workers() WHERE group_id = ANY (closed);
  END IF;
END $$;

-- The workers that have tracked shards or may get some. With "or_had", also those that were drained and still keep history.
CREATE OR REPLACE FUNCTION undodb._workers_to_link(or_had boolean) RETURNS int[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT group_id FROM undodb._workers() w WHERE takes_shards OR (or_had AND group_id IN (SELECT group_id FROM undodb.nodes))
               OR EXISTS (SELECT FROM pg_dist_placement JOIN pg_dist_shard USING (shardid)
                          WHERE groupid = w.group_id AND logicalrelid IS DISTINCT FROM to_regclass('undodb.links') AND NOT undodb._is_reference_table(logicalrelid)))
$$;

-- "were_bare" are the workers that had no undodb until this install.
CREATE OR REPLACE FUNCTION undodb._register_workers(were_bare int[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  last_checked timestamptz := (SELECT max(checked_at) FROM undodb.nodes);
BEGIN
  PERFORM undodb._require_cluster_settings();
  DELETE FROM undodb.nodes WHERE group_id NOT IN (SELECT group_id FROM undodb._workers()) OR group_id = ANY (were_bare);
  IF FOUND THEN
    INSERT INTO undodb.node_gaps (since, reason) VALUES ('-infinity', 'a worker left the cluster, or was replaced, with history that may be part of it');
  END IF;
  INSERT INTO undodb.node_gaps (since, reason)
  SELECT coalesce(last_checked, '-infinity'), format('the worker %s had shards before undodb covered it', min(name))
  FROM undodb._workers() WHERE group_id NOT IN (SELECT group_id FROM undodb.nodes) AND undodb._has_tracked_shards(group_id)
  HAVING count(*) > 0;
  INSERT INTO undodb.nodes SELECT unnest(undodb._workers_to_link(true))
  ON CONFLICT (group_id) DO UPDATE SET checked_at = EXCLUDED.checked_at;
  DELETE FROM undodb.row_index_progress WHERE true;
  PERFORM undodb._allow_triggers_on_shards();
  IF NOT EXISTS (SELECT FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase
                 WHERE datname = current_database() AND setrole = 0 AND 'citus.enable_unsafe_triggers=on' = ANY (setconfig)) THEN
    PERFORM undodb._own_ddl(format('ALTER DATABASE %I SET citus.enable_unsafe_triggers = on', current_database()));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._distrust_actions_before(moment timestamptz) RETURNS void
LANGUAGE sql STRICT AS $$
  SELECT undodb._core_distrust_actions_before(moment);
  INSERT INTO undodb.node_gaps VALUES ('-infinity', moment, 'it ran before undodb install had reached every table') ON CONFLICT DO NOTHING;
$$;

-- Citus makes a shard's triggers as the table's owner, who must then be allowed to name the recorder. Whoever may do that
-- can forge any table's history, so this grants it only to an operator, or a role that has the rights of every owner.
-- NULL if there is nobody.
CREATE OR REPLACE FUNCTION undodb._recorder_grant_sql() RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  WITH owners AS MATERIALIZED (SELECT DISTINCT relowner FROM undodb._user_tables() WHERE undodb._table_id(oid) IS NOT NULL)
  SELECT format('DO %L', format('BEGIN SET LOCAL citus.enable_ddl_propagation = off; SET LOCAL undodb.own_ddl = on; GRANT EXECUTE ON FUNCTION %s TO %s; END',
                                array_to_string(array_remove(undodb._recorders(), 0::oid)::regprocedure[], ', '), string_agg(relowner::regrole::text, ', ')))
  FROM owners o WHERE undodb._is_operator(pg_get_userbyid(relowner))
                   OR NOT EXISTS (SELECT FROM owners other WHERE NOT pg_has_role(o.relowner, other.relowner, 'USAGE'))
  HAVING count(*) > 0
$$;

CREATE OR REPLACE FUNCTION undodb._warnings() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb._core_warnings()
  UNION ALL
  SELECT format('Citus cannot make or move shards of the tables of %s, who may not create the recorder''s triggers. Run undodb install; '
                'if this stays, first run: undodb operator add %1$s', owner::regrole)
  FROM (SELECT DISTINCT relowner FROM undodb._user_tables() WHERE undodb._table_id(oid) IS NOT NULL) owners (owner)
  WHERE NOT has_function_privilege(owner, 'undodb._record_insert()', 'EXECUTE')
$$;

-- Adopts some of the history of the drained workers, so that they can leave the cluster. Returns whether it did.
CREATE OR REPLACE FUNCTION undodb._empty_drained_workers() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  link record;
  ids bigint[];
BEGIN
  PERFORM undodb._keep_to_one_connection();
  FOR link IN SELECT * FROM undodb._links() WHERE key IS NOT NULL AND group_id <> ALL (undodb._workers_to_link(false)) LOOP
    EXECUTE format('SELECT array_agg(action) FROM (%s) oldest', undodb._on_node_sql(
      link.key, 'undodb._find_on_node(0, 9223372036854775807, NULL, NULL, NULL, NULL, NULL, NULL, 1000)')) INTO ids;
    IF ids IS NOT NULL THEN
      PERFORM undodb._adopt_found(ids);
      RETURN true;
    END IF;
    DELETE FROM undodb.nodes WHERE group_id = link.group_id;
  END LOOP;
  RETURN false;
END $$;

-- [{node, version, history_bytes, problem}]. Each node is asked on a connection of its own, so one that is down fails nothing.
CREATE OR REPLACE FUNCTION undodb._cluster_status() RETURNS jsonb
LANGUAGE sql AS $$
  WITH asked AS (
    SELECT format('SELECT undodb._node_status(%L)', ARRAY(
      SELECT undodb._table_name(logicalrelid) FROM pg_dist_partition WHERE undodb._is_recorded(logicalrelid))) AS query
  )
  SELECT jsonb_agg(jsonb_build_object('node', n.nodename || ':' || n.nodeport, 'history_bytes', report -> 'history_bytes', 'problem', CASE
           WHEN NOT answer.success AND n.groupid <> 0 AND n.groupid NOT IN (SELECT group_id FROM undodb.nodes)
             THEN 'undodb does not cover it yet. Run: undodb install'
           WHEN NOT answer.success THEN format('It did not answer (%s). Until it does, nothing can be undone', answer.result)
           WHEN report ->> 'version' <> undodb._version() THEN format('It has undodb %s. Run: undodb install', report ->> 'version')
           WHEN report -> 'unrecorded' <> '[]'
             THEN format('A shard of %s lacks the recorder''s triggers. Run undodb untrack on that table, then undodb track', report -> 'unrecorded' ->> 0)
           WHEN (report ->> 'clock')::timestamptz NOT BETWEEN statement_timestamp() - interval '1 s' AND clock_timestamp() + interval '1 s'
             THEN 'Its clock is more than a second off, and the history is ordered by time. Synchronize the clocks' END) ORDER BY n.groupid)
  FROM asked, pg_dist_node n, master_run_on_worker(ARRAY[n.nodename], ARRAY[n.nodeport], ARRAY[query], false) answer,
       LATERAL (SELECT CASE WHEN answer.success THEN answer.result::jsonb END) parsed (report)
  WHERE n.noderole = 'primary'
$$;

CREATE OR REPLACE FUNCTION undodb._with_attention(status jsonb) RETURNS jsonb
LANGUAGE sql AS $$
  SELECT core || jsonb_build_object('nodes', nodes, 'needs_person', (core -> 'needs_person') || to_jsonb(ARRAY(
    SELECT format('The node %s: %s', node, problem) FROM jsonb_to_recordset(nodes) n (node text, problem text) WHERE problem IS NOT NULL
    UNION ALL
    SELECT fault || '. Run: undodb install' FROM undodb._node_faults() fault)))
  FROM undodb._core_with_attention(status) core, undodb._cluster_status() nodes
$$;
