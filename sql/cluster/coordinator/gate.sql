-- The gate on a cluster. Before a write is judged, its changes are copied from the shards to the coordinator, where
-- previews, limits and tasks read them. The nodes keep theirs, since Citus may not commit this in two phases.

CREATE OR REPLACE FUNCTION undodb._begin_write(actor_name text, statement_text text, options jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._keep_to_one_connection(), undodb._core_begin_write(actor_name, statement_text, options);
END $$;

CREATE OR REPLACE FUNCTION undodb._begin_plain_write(actor_name text, statement_text text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._keep_to_one_connection(), undodb._core_begin_plain_write(actor_name, statement_text);
END $$;

-- It runs as the caller, because Citus has a connection for each role.
CREATE OR REPLACE FUNCTION undodb._gather_write() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET citus.enable_router_execution = on AS $$
DECLARE
  link record;
  offer jsonb;
  offers jsonb := '{}';
BEGIN
  IF current_setting('transaction_read_only')::boolean THEN
    RETURN;
  END IF;
  FOR link IN SELECT * FROM undodb._links() LOOP
    EXECUTE undodb._on_node_sql(link.key, 'undodb._offer_changes()') INTO offer;
    offers := offers || jsonb_build_object(link.group_id, offer);
  END LOOP;
  PERFORM undodb._accept_offers(offers);
END $$;

-- Rows by table and kind, of the action's changes that came from shards.
CREATE OR REPLACE FUNCTION undodb._copied_counts(action_id bigint) RETURNS TABLE (relid oid, op text, rows bigint)
LANGUAGE sql STABLE AS $$
  SELECT l.relid, c.op, sum(c.rows) FROM undodb.changes c JOIN undodb.layouts l ON l.id = c.layout
  WHERE c.action = action_id AND c.detail ? 'is_from_shard' GROUP BY 1, 2
$$;

-- "offers" is node -> what _offer_changes said there. A dry run that is kept comes here twice.
CREATE OR REPLACE FUNCTION undodb._accept_offers(offers jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
DECLARE
  action undodb.actions := undodb._latest_action();
  files text[] := ARRAY(SELECT DISTINCT value ->> 'file' FROM jsonb_each(offers) WHERE value ->> 'file' IS NOT NULL);
  offered text := format(
    'SELECT * FROM (SELECT (c::undodb.shard_changes).* FROM read_intermediate_results(%L, ''binary'') offer (c text) OFFSET 0) changes
     WHERE action = %s', files, action.id);
  counted jsonb := (SELECT jsonb_object_agg(relid || op, rows) FROM undodb._copied_counts(action.id));
  reason text;
BEGIN
  IF (action.via_gate AND action.is_open AND NOT action.is_undo) IS NOT TRUE THEN
    RETURN;
  END IF;
  PERFORM undodb._mark_irreversible('its transaction wrote to shards as several roles, or through several connections to a node, '
                                    'so its rows cannot be counted') WHERE offers @? '$.* ? (@.is_split == true)';
  PERFORM undodb._mark_irreversible(format('it changes rows of %s, which is not recorded', coalesce(rel::text, name)))
  FROM jsonb_path_query(offers, '$.*.unrecorded[*]') listed, LATERAL (SELECT listed #>> '{}') named (name), to_regclass(name) rel
  WHERE rel IS NULL OR NOT undodb._is_allowed_table(rel);
  IF files = '{}' THEN
    RETURN;
  END IF;

  PERFORM fetch_intermediate_results(ARRAY[file], host, port)
  FROM undodb._workers(), jsonb_extract_path_text(offers, group_id::text, 'file') file WHERE file IS NOT NULL;
  DELETE FROM undodb.changes c WHERE c.action = action.id AND detail ? 'is_from_shard';
  PERFORM undodb._store_from_shards(offered, true);
  FOR reason IN EXECUTE format('SELECT DISTINCT missed FROM (%s) c WHERE missed IS NOT NULL', offered) LOOP
    PERFORM undodb._mark_irreversible(reason);
  END LOOP;
  PERFORM undodb._mark_irreversible(s.reason) FROM undodb._unrecorded_cascade_shapes() s
  WHERE s.until > undodb._id_at(action.created_at) AND s.shape = ANY (undodb._shapes_of(ARRAY(
    SELECT layout FROM undodb.changes c WHERE c.action = action.id AND op <> 'insert')));
  PERFORM undodb._tally_table(relid::regclass::text, op, rows - coalesce((counted -> (relid || op))::bigint, 0))
  FROM undodb._copied_counts(action.id) WHERE action.counts_rows;
END $$;

CREATE OR REPLACE FUNCTION undodb._preview_write(options jsonb, in_full boolean) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._gather_write() WHERE (options ? 'is_undo') IS NOT TRUE;
  RETURN undodb._core_preview_write(options, in_full);
END $$;

CREATE OR REPLACE FUNCTION undodb._finish_write(options jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._gather_write() WHERE (options ? 'is_undo') IS NOT TRUE;
  RETURN undodb._core_finish_write(options);
END $$;

CREATE OR REPLACE FUNCTION undodb._finish_plain_write(goes_on boolean) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._gather_write();
  RETURN undodb._core_finish_plain_write(goes_on);
END $$;

-- The recorder adds to undodb.shard_changes, and a kept dry run replaces its copies.
CREATE OR REPLACE FUNCTION undodb._written_in(schema_name regnamespace, reading jsonb)
RETURNS TABLE (table_name name, is_shared boolean, counts bigint[])
LANGUAGE sql AS $$
  SELECT * FROM undodb._core_written_in(schema_name, reading)
  WHERE schema_name <> 'undodb'::regnamespace OR NOT (table_name = 'shard_changes' AND counts[2] + counts[3] = 0 OR table_name = 'changes' AND counts[2] = 0)
$$;

-- Counting would take a query on every shard, on a connection that does not see the write.
CREATE OR REPLACE FUNCTION undodb._rows_before(rel oid, counts jsonb) RETURNS bigint
LANGUAGE sql AS $$
  SELECT CASE WHEN NOT undodb._is_sharded(rel) THEN undodb._core_rows_before(rel, counts) END
$$;

CREATE OR REPLACE FUNCTION undodb._is_elsewhere(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN undodb._is_sharded(rel) THEN NOT undodb._is_recorded(rel) ELSE undodb._core_is_elsewhere(rel) END
$$;
