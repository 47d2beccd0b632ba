-- Listing and searching the whole cluster's actions.

-- Why the history of a transaction that began then may lack a node's part, or NULL.
CREATE OR REPLACE FUNCTION undodb._gap_at(moment timestamptz) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT min(reason) FROM undodb.node_gaps WHERE moment BETWEEN since AND until);
END $$;

-- The coordinator's row of an action, with what the shards know besides. Either may be NULL.
CREATE OR REPLACE FUNCTION undodb._joined_action(here undodb.actions, on_shards undodb.actions) RETURNS undodb.actions
LANGUAGE plpgsql STABLE AS $$
DECLARE
  joined undodb.actions := CASE WHEN here.id IS NULL THEN on_shards ELSE here END;
  reason text := coalesce(on_shards.reasons[1], undodb._gap_at(joined.created_at));
BEGIN
  joined.statement := coalesce(joined.statement, on_shards.statement);
  IF reason IS NOT NULL AND joined.tier = 'reversible' THEN
    joined.tier := 'irreversible';
    joined.undo_until := NULL;
    joined.reasons := ARRAY[reason];
  END IF;
  RETURN joined;
END $$;

-- The actions of undodb.history: these, or all.
CREATE OR REPLACE FUNCTION undodb._cluster_actions(action_ids bigint[]) RETURNS TABLE (action undodb.actions, rows bigint)
LANGUAGE plpgsql STABLE SET jit = off SET plan_cache_mode = force_custom_plan
SET enable_sort = on SET enable_seqscan = on AS $$
BEGIN
  RETURN QUERY
  SELECT undodb._joined_action(a.action, s.action), (coalesce(s.rows, 0) + coalesce(here.rows, 0))::bigint
  FROM (SELECT r.id, ROW(r.*)::undodb.actions FROM undodb.reachable_actions r WHERE action_ids IS NULL OR r.id = ANY (action_ids)) a (id, action)
  FULL JOIN (SELECT (found.action).id, found.* FROM undodb._shard_actions(action_ids) found) s ON s.id = a.id,
  LATERAL (SELECT sum(c.rows) FROM undodb.all_changes c
           WHERE c.action = a.id AND (s.id IS NULL OR NOT undodb._is_from_shard(c.action, c.id))) here (rows)
  WHERE CASE WHEN a.id IS NOT NULL THEN (a.action).is_undo OR (a.action).tier <> 'reversible' OR num_nonnulls(s.id, here.rows) > 0
             ELSE undodb._reaches_on_shards((SELECT undodb._reach()), s.action) END;
END $$;

CREATE OR REPLACE FUNCTION undodb._ids_under(handles text[]) RETURNS bigint[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT id FROM undodb.reachable_actions WHERE handle = ANY (handles) OR transaction = ANY (handles))
         || undodb._find_transactions(ARRAY(SELECT handle::uuid FROM unnest(handles) handle WHERE undodb._is_uuid(handle)))
$$;

CREATE OR REPLACE FUNCTION undodb._matching_actions(f undodb.search_filter, layout_ids bigint[], searched jsonb)
RETURNS SETOF undodb.actions LANGUAGE plpgsql STABLE AS $$
DECLARE
  min_rows bigint := f.min_rows;
  ids bigint[];
BEGIN
  f.min_rows := NULL;
  ids := CASE
    -- An action's writes come after its start, so they are looked for up to now.
    WHEN layout_ids IS NOT NULL OR searched IS NOT NULL THEN
      ARRAY(SELECT id FROM undodb._core_matching_actions(f, layout_ids, searched))
      || undodb._find_actions(f.since, NULL, NULL, undodb._shapes_of(layout_ids), NULL, undodb._by_shape(searched), f.column_name IS NOT NULL, f.text)
    WHEN f.handles IS NOT NULL THEN undodb._ids_under(f.handles)
    ELSE ARRAY(SELECT id FROM undodb.actions WHERE created_at BETWEEN coalesce(f.since, '-infinity') AND coalesce(f.until, 'infinity'))
         || undodb._find_actions(f.since, f.until + interval '1 ms') END;
  RETURN QUERY
  SELECT a.* FROM undodb._cluster_actions(ids) found, LATERAL (SELECT (found.action).*) a
  WHERE a.created_at BETWEEN coalesce(f.since, '-infinity') AND coalesce(f.until, 'infinity')
    AND (a.actor = f.actor AND a.actor <> ALL (f.not_actors) AND a.handle = ANY (f.handles) AND found.rows >= min_rows) IS NOT FALSE;
END $$;

-- Nodes are asked for their newest changes, and then for more, until the page is full.
CREATE OR REPLACE FUNCTION undodb._newest_handles(f undodb.search_filter, until_handle text, max_actions bigint)
RETURNS text[] LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  narrower undodb.search_filter := f;
  depth bigint := least(greatest(max_actions, 1), 1000000000) * 2;
  handles text[];
BEGIN
  WHILE max_actions IS NOT NULL AND f.handles IS NULL LOOP
    narrower.since := greatest(
      (SELECT created_at FROM undodb.actions WHERE created_at <= coalesce(f.until, 'infinity') ORDER BY created_at DESC OFFSET depth LIMIT 1),
      (SELECT undodb._moment_of(max(id)) FROM undodb._on_nodes(format(
        'undodb._earlier_on_node(%s, %s)', undodb._id_at(coalesce(f.until, 'infinity')), depth)) earlier (id bigint)));
    EXIT WHEN narrower.since IS NULL OR narrower.since <= f.since;
    depth := depth * 8;
    handles := undodb._core_newest_handles(narrower, until_handle, max_actions);
    IF cardinality(handles) = max_actions THEN
      RETURN handles;
    END IF;
  END LOOP;
  RETURN undodb._core_newest_handles(f, until_handle, max_actions);
END $$;

CREATE OR REPLACE FUNCTION undodb._search_start(since timestamptz, until timestamptz, max_searched bigint,
                                                OUT start timestamptz, OUT is_bounded boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT CASE WHEN here.is_bounded THEN here.start ELSE least(here.start, (
           SELECT min((action).created_at) FROM undodb._shard_actions(undodb._find_actions(since, until, most => 1)))) END, here.is_bounded
  FROM undodb._core_search_start(since, until, max_searched) here
$$;

CREATE OR REPLACE FUNCTION undodb.search(text text DEFAULT NULL, tbl regclass DEFAULT NULL, column_name text DEFAULT NULL,
                                         actor text DEFAULT NULL, not_actor text DEFAULT NULL, since timestamptz DEFAULT NULL,
                                         until timestamptz DEFAULT NULL, min_rows bigint DEFAULT NULL, max_actions bigint DEFAULT 50)
RETURNS TABLE (handle text, created_at timestamptz, made_by text, rows bigint, statement text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT h.handle, h.created_at, h.actor, h.rows, h.statement FROM undodb._history_of(undodb._newest_handles(
    ROW(search.actor, tbl, NULL, since, until, CASE WHEN not_actor IS NOT NULL THEN ARRAY[not_actor] END, column_name, min_rows,
        search.text)::undodb.search_filter, NULL, max_actions)) h
  ORDER BY h.created_at DESC, h.handle DESC
$$;

-- The rows that the shards hold of these actions, by table, with those that only the coordinator has.
CREATE OR REPLACE FUNCTION undodb._cluster_outlines(action_ids bigint[]) RETURNS TABLE (action bigint, tables jsonb)
LANGUAGE sql STABLE AS $$
  WITH on_nodes AS MATERIALIZED (
    SELECT n.action, l.layout, n.op, n.rows, n.first_id
    FROM undodb._on_nodes(format('undodb._counts_on_node(%L)', action_ids)) n (action bigint, shape bigint, op text, rows bigint, first_id bigint)
    JOIN undodb._shape_layouts() l ON l.shape = n.shape AND n.first_id BETWEEN l.since AND l.until
  ), by_table AS (
    SELECT c.action, min(c.first_id) AS first_id, jsonb_build_object(
             'table', name, 'inserted', coalesce(sum(c.rows) FILTER (WHERE shown = 'insert'), 0),
             'updated', coalesce(sum(c.rows) FILTER (WHERE shown = 'update'), 0),
             'deleted', coalesce(sum(c.rows) FILTER (WHERE shown = 'delete'), 0)) AS counts
    FROM (TABLE on_nodes
          UNION ALL
          SELECT action, layout, op, rows, id FROM undodb.all_changes
          WHERE action = ANY (ARRAY(SELECT action FROM on_nodes)) AND NOT undodb._is_from_shard(action, id)) c
    JOIN undodb.layouts l ON l.id = c.layout, coalesce(undodb._table_name(undodb._layout_table(l)), l.table_name) name, undodb._shown_op(c.op) shown
    GROUP BY c.action, name
  )
  SELECT action, jsonb_agg(counts ORDER BY first_id) FROM by_table GROUP BY action
$$;

CREATE OR REPLACE FUNCTION undodb._outlines(handles text[])
RETURNS TABLE (handle text, tables jsonb, schema_changes jsonb, is_undo boolean, took_back bigint, put_back bigint, in_part boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  WITH wanted AS MATERIALIZED (
    SELECT (action).id, (action).handle FROM undodb._cluster_actions(undodb._ids_under(handles)) WHERE (action).handle = ANY (handles)
  )
  SELECT handle, coalesce(s.tables, here.tables, '[]'), coalesce(here.schema_changes, '[]'), here.is_undo IS TRUE,
         coalesce(here.took_back, 0), coalesce(here.put_back, 0), here.in_part IS TRUE
  FROM wanted w FULL JOIN undodb._core_outlines(handles) here USING (handle)
  LEFT JOIN undodb._cluster_outlines(ARRAY(SELECT id FROM wanted)) s ON s.action = w.id
$$;

CREATE OR REPLACE FUNCTION undodb._single_changes(handles text[])
RETURNS TABLE (handle text, table_name text, op text, key jsonb, before jsonb, after jsonb, columns jsonb)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT (a.action).handle, shown.*, jsonb_path_query_array(r.display, '$.columns[*] ? (@.shown != "hidden").name')
  FROM undodb._cluster_actions(undodb._ids_under(handles)) a, undodb._changed_rows(ARRAY[(a.action).id], 1, 0, false) r,
       undodb._shown_change(r.display, r.op, r.before, r.after) shown
  WHERE a.rows = 1 AND (a.action).handle = ANY (handles)
$$;
