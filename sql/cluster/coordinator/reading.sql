-- Reading the whole cluster's history, without changing where it is kept.

CREATE OR REPLACE FUNCTION undodb._shapes_of(layout_ids bigint[]) RETURNS bigint[]
LANGUAGE sql STABLE STRICT AS $$
  SELECT ARRAY(SELECT DISTINCT undodb._shape(table_id, columns) FROM undodb.layouts WHERE id = ANY (layout_ids))
$$;

CREATE OR REPLACE FUNCTION undodb._shapes_of_tables(tables oid[]) RETURNS bigint[]
LANGUAGE sql STABLE AS $$
  SELECT undodb._shapes_of(ARRAY(SELECT l.id FROM unnest(tables) rel, undodb._layouts_holding(rel) l))
$$;

-- Turns an object whose keys are layouts into one whose keys are their shapes.
CREATE OR REPLACE FUNCTION undodb._by_shape(by_layout jsonb) RETURNS jsonb
LANGUAGE sql STABLE STRICT AS $$
  SELECT coalesce(jsonb_object_agg(undodb._shape(table_id, columns), value ORDER BY id), '{}')
  FROM jsonb_each(by_layout) JOIN undodb.layouts ON id = key::bigint
$$;

-- The layout that each shape stood for, between two ids.
CREATE OR REPLACE FUNCTION undodb._shape_layouts() RETURNS TABLE (shape bigint, layout bigint, since bigint, until bigint)
LANGUAGE sql STABLE AS $$
  SELECT shape, id, CASE WHEN lag(id) OVER in_turn IS NULL THEN 0 ELSE id END, lead(id - 1, 1, 9223372036854775807) OVER in_turn
  FROM undodb.layouts, undodb._shape(table_id, columns) shape WINDOW in_turn AS (PARTITION BY shape ORDER BY id)
$$;

-- See _find_on_node.
CREATE OR REPLACE FUNCTION undodb._find_actions(since timestamptz, until timestamptz, role_name text DEFAULT NULL,
                                                shapes bigint[] DEFAULT NULL, fields text[] DEFAULT NULL, searched jsonb DEFAULT NULL,
                                                must_change boolean DEFAULT NULL, needle text DEFAULT NULL, most int DEFAULT NULL)
RETURNS bigint[] LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT DISTINCT action FROM undodb._on_nodes(format(
    'undodb._find_on_node(%s, %s, %L, %L, %L, %L, %L, %L, %L)', undodb._id_at(coalesce(since, '-infinity')),
    undodb._id_at(coalesce(until, 'infinity')), role_name, shapes, fields, searched, must_change, needle, most)) found (action bigint))
$$;

-- The actions that shards have recorded for these transactions. An action's own handle leads to its transaction too.
CREATE OR REPLACE FUNCTION undodb._find_transactions(handles uuid[]) RETURNS bigint[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT DISTINCT action FROM undodb._on_nodes(format('undodb._transactions_on_node(%L)', handles)) found (action bigint))
$$;

CREATE OR REPLACE FUNCTION undodb._unfinished_transactions() RETURNS SETOF bigint
LANGUAGE sql AS $$
  SELECT key FROM undodb._on_nodes('undodb._unfinished_on_node()') found (key bigint)
$$;

-- What the shards hold of these actions, or of all. "action" is the row that undodb.actions would have for it.
CREATE OR REPLACE FUNCTION undodb._shard_actions(action_ids bigint[]) RETURNS TABLE (action undodb.actions, rows bigint)
LANGUAGE plpgsql STABLE SET jit = off AS $$
DECLARE
  undo_window interval := undodb._policy('undo_window');
  part record;
BEGIN
  IF action_ids = '{}' THEN
    RETURN;
  END IF;
  action := jsonb_populate_record(action, '{"xid": "0", "overwritten": 0, "is_open": false, "counts_rows": false, "via_gate": false,
                                            "is_agent_role": false, "is_provisional": false, "is_undo": false, "is_erased": false}');
  FOR part IN
    WITH cascades AS MATERIALIZED (SELECT * FROM undodb._unrecorded_cascade_shapes())
    SELECT p.id, p.transaction, timestamptz 'epoch' + min(p.first_id) / 1000 * interval '1 us' AS created_at, sum(p.changed) AS changed,
           min(p.db_user) AS db_user, (array_agg(p.statement ORDER BY p.first_id))[1] AS statement,
           min(coalesce(p.missed, (SELECT min(reason) FROM cascades WHERE shape = ANY (p.overwritten) AND p.first_id < until))) AS reason
    FROM undodb._on_nodes(format('undodb._actions_on_node(%L)', action_ids))
         p (id bigint, transaction uuid, first_id bigint, changed bigint, db_user text, statement text, overwritten bigint[], missed text)
    GROUP BY p.id, p.transaction
  LOOP
    action.id := part.id;
    action.transaction := part.transaction;
    action.ordinal := part.id - undodb._transaction_key(part.transaction);
    action.handle := undodb._shard_handle(part.transaction, part.id);
    action.created_at := part.created_at;
    action.actor := part.db_user;
    action.db_user := part.db_user;
    action.statement := part.statement;
    action.reasons := nullif(ARRAY[part.reason], '{NULL}');
    action.tier := CASE WHEN part.reason IS NULL THEN 'reversible' ELSE 'irreversible' END;
    action.undo_until := CASE WHEN part.reason IS NULL THEN part.created_at + undo_window END;
    rows := part.changed;
    RETURN NEXT;
  END LOOP;
END $$;

-- Whether the coordinator has no row for the action, and the caller reaches it. Shards see no end user, and no switch of role.
CREATE OR REPLACE FUNCTION undodb._reaches_on_shards(reach text, action undodb.actions) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (reach = 'all' OR (reach = 'login' AND action.db_user = session_user::text COLLATE "default"))
     AND NOT EXISTS (SELECT FROM undodb.actions a WHERE (a.transaction, a.ordinal) = (action.transaction, action.ordinal));
END $$;

CREATE OR REPLACE FUNCTION undodb._reachable_on_shards(action_ids bigint[]) RETURNS SETOF undodb.actions
LANGUAGE sql STABLE AS $$
  SELECT (s.action).* FROM undodb._shard_actions(action_ids) s WHERE undodb._reaches_on_shards((SELECT undodb._reach()), s.action)
$$;

CREATE OR REPLACE FUNCTION undodb._is_uuid(handle text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT handle COLLATE "C" ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$' $$;

CREATE OR REPLACE FUNCTION undodb._actions_under(wanted text) RETURNS SETOF undodb.actions
LANGUAGE plpgsql STABLE AS $$
DECLARE
  cleaned text COLLATE "C" := lower(btrim(wanted));
  on_shards undodb.actions[];
BEGIN
  IF undodb._is_uuid(cleaned) AND NOT EXISTS (SELECT FROM undodb.actions WHERE handle = cleaned) THEN
    on_shards := ARRAY(SELECT a FROM undodb._reachable_on_shards(undodb._find_transactions(ARRAY[cleaned::uuid])) a
                       WHERE cleaned IN (a.handle, a.transaction));
  END IF;
  IF on_shards <> '{}' THEN
    RETURN QUERY SELECT * FROM (SELECT * FROM unnest(on_shards) UNION ALL SELECT * FROM undodb.reachable_actions WHERE transaction = cleaned) a
                 ORDER BY a.ordinal;
  ELSE
    RETURN QUERY SELECT * FROM undodb._core_actions_under(wanted);
  END IF;
END $$;

-- Whether the change came from a shard. While a node has changes of that action, the coordinator's are only copies.
CREATE OR REPLACE FUNCTION undodb._is_from_shard(action_id bigint, change_id bigint) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM undodb.changes WHERE action = action_id AND id = change_id AND detail ? 'is_from_shard')
$$;

CREATE OR REPLACE FUNCTION undodb._changed_rows(action_ids bigint[], max_rows bigint, skip_rows bigint,
                                                newest_first boolean)
RETURNS TABLE (display jsonb, op text, before text, after text)
LANGUAGE sql STABLE AS $$
  WITH on_nodes AS MATERIALIZED (
    SELECT c.action, c.id, l.layout, c.op, c.before, c.after
    FROM undodb._node_changes(format('undodb._changes_on_node(%L, %L, %L)', action_ids, skip_rows + max_rows, newest_first)) c
    JOIN undodb._shape_layouts() l ON l.shape = c.shape AND c.id BETWEEN l.since AND l.until
  ), changes AS MATERIALIZED (
    SELECT row_number() OVER (ORDER BY CASE WHEN newest_first THEN -id ELSE id END) AS place, * FROM (
      TABLE on_nodes
      UNION ALL
      SELECT c.action, c.id, c.layout, c.op, c.before, c.after FROM undodb.all_changes c
      WHERE c.action = ANY (action_ids) AND NOT (c.action IN (SELECT action FROM on_nodes) AND undodb._is_from_shard(c.action, c.id))) everywhere
  ), displays (by_layout) AS MATERIALIZED (SELECT undodb._displays(ARRAY(SELECT DISTINCT layout FROM changes)))
  SELECT by_layout -> layout::text, op, old, new FROM displays, (
    SELECT c.layout, c.op, r.old, r.new FROM changes c, unnest(c.before, c.after) WITH ORDINALITY r (old, new, n)
    ORDER BY c.place, r.n OFFSET greatest(skip_rows, 0) LIMIT CASE WHEN max_rows < 0 THEN 0 ELSE max_rows END) page
$$;

-- _on_nodes, for a call that gives changes.
CREATE OR REPLACE FUNCTION undodb._node_changes(call text) RETURNS SETOF undodb.shard_changes
LANGUAGE sql AS $$
  SELECT * FROM undodb._on_nodes(call) c (action bigint, id bigint, transaction uuid, shape bigint, rows int, op text, before text[] COLLATE "C",
                                          after text[] COLLATE "C", db_user text, statement text, missed text)
$$;
