-- The coordinator adopts an action when it has work to do on it: it moves the action's changes from every node into
-- its own log, in one transaction. From then on the action is like any other. All other history stays on its node.

CREATE OR REPLACE FUNCTION undodb._enter_actions(entered undodb.actions[]) RETURNS void
LANGUAGE sql AS $$
  INSERT INTO undodb.actions SELECT * FROM unnest(entered) ORDER BY id ON CONFLICT DO NOTHING
$$;

-- Runs a query for changes from shards, and stores them under their layouts. Those of two nodes can have the same id.
-- This transaction's "own" changes take their table's present layout, which is stored now if it is new.
CREATE OR REPLACE FUNCTION undodb._store_from_shards(query text, are_own boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  layouts jsonb := (SELECT jsonb_object_agg(shape, periods)
                    FROM (SELECT shape, jsonb_agg(l) AS periods FROM undodb._shape_layouts() l GROUP BY shape) by_shape);
  change undodb.shard_changes;
  layout_id bigint;
BEGIN
  FOR change IN EXECUTE query LOOP
    CONTINUE WHEN change.missed IS NOT NULL;
    layout_id := (SELECT layout FROM jsonb_to_recordset(layouts -> change.shape::text) l (layout bigint, since bigint, until bigint)
                  WHERE change.id BETWEEN since AND until);
    IF layout_id IS NULL THEN
      PERFORM undodb._fail('UD008', 'A shard has recorded columns that the coordinator has not seen. Run: undodb install');
    ELSIF are_own THEN
      layout_id := (SELECT undodb._layout(undodb._layout_table(l), l.table_id) FROM undodb.layouts l WHERE l.id = layout_id);
    END IF;
    LOOP
      INSERT INTO undodb.changes (action, id, layout, rows, op, before, after, detail)
      VALUES (change.action, change.id, layout_id, change.rows, change.op, change.before, change.after, '{"is_from_shard": true}')
      ON CONFLICT DO NOTHING;
      EXIT WHEN FOUND;
      change.id := change.id + 1;
    END LOOP;
  END LOOP;
END $$;

-- For actions that are finished on every node, and have their rows here.
CREATE OR REPLACE FUNCTION undodb._move_here(handles text[]) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
  ids bigint[] := ARRAY(SELECT id FROM undodb.actions WHERE handle = ANY (handles) ORDER BY id FOR UPDATE);
  on_shards undodb.actions[] := ARRAY(SELECT action FROM undodb._shard_actions(ids));
BEGIN
  UPDATE undodb.actions a SET (tier, undo_until, reasons, statement) = (j.tier, j.undo_until, j.reasons, j.statement)
  FROM undodb.actions here LEFT JOIN unnest(on_shards) s USING (id), undodb._joined_action(here, s) j
  WHERE a.handle = here.handle AND here.handle = ANY (handles) AND (a.tier, a.statement) IS DISTINCT FROM (j.tier, j.statement);
  PERFORM undodb._latest_action() WHERE FOUND;
  IF on_shards <> '{}' THEN
    ids := ARRAY(SELECT id FROM unnest(on_shards));
    PERFORM undodb._commit_in_two_phases();
    DELETE FROM undodb.changes WHERE action = ANY (ids) AND detail ? 'is_from_shard';
    PERFORM undodb._store_from_shards(format('SELECT * FROM undodb._node_changes(%L)', format('undodb._take_from_node(%L)', ids)), false);
  END IF;
END $$;

-- Citus commits on one node after another, and after a crash some part of a transaction can stay prepared for a minute.
-- A transaction that has committed anywhere writes no more, so once no node is waiting for it, all of it can be seen.
CREATE OR REPLACE FUNCTION undodb._unfinished_among(handles text[]) RETURNS text[]
LANGUAGE sql AS $$
  SELECT ARRAY(SELECT handle FROM undodb.actions
               WHERE handle = ANY (handles) AND id - ordinal IN (SELECT undodb._unfinished_transactions()))
$$;

CREATE OR REPLACE FUNCTION undodb._require_newest_history() RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UD005', 'On a cluster this must see every node''s newest history. Run it at READ COMMITTED.')
  WHERE undodb._keeps_one_snapshot()
$$;

CREATE OR REPLACE FUNCTION undodb._adopt(handles text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  deadline timestamptz := clock_timestamp() + undodb._policy('lock_wait')::interval;
  unfinished text[];
BEGIN
  PERFORM undodb._require_newest_history(), undodb._keep_to_one_connection();
  LOOP
    unfinished := undodb._unfinished_among(handles);
    EXIT WHEN unfinished = '{}';
    IF EXISTS (SELECT FROM undodb.actions WHERE handle = ANY (unfinished) AND transaction = undodb._transaction_handle()) THEN
      PERFORM undodb._fail('UD005', 'That action''s writes to shards have not been committed. Commit them first, or roll back.');
    ELSIF clock_timestamp() > deadline THEN
      PERFORM undodb._fail('55P03', format('A node has yet to commit its part of %s. Nothing was changed. '
                                           'Try again after: SELECT recover_prepared_transactions()', unfinished[1]));
    END IF;
    PERFORM pg_sleep(0.02);
  END LOOP;
  PERFORM undodb._move_here(handles);
END $$;

-- Adopts actions that were found on the shards, whoever made them.
CREATE OR REPLACE FUNCTION undodb._adopt_found(action_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  on_shards undodb.actions[] := ARRAY(SELECT action FROM undodb._shard_actions(action_ids));
BEGIN
  IF on_shards <> '{}' THEN
    PERFORM undodb._enter_actions(on_shards);
    PERFORM undodb._adopt(ARRAY(SELECT a.handle FROM unnest(on_shards) s JOIN undodb.actions a USING (transaction, ordinal)));
  END IF;
END $$;

-- The later actions that can be in the span's way: those on its tables, or on their parents and children. Rows of
-- distributed tables can clash or refer to each other only if they have the same distribution value. A table that
-- is plain now may have had shards since.
CREATE OR REPLACE FUNCTION undodb._adopt_later_writers(span undodb.span) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  since timestamptz := undodb._moment_of(undodb._first_change(span)) - interval '1 ms';
  roots oid[] := undodb._partition_roots(span);
  related oid[] := roots || undodb._children(roots) || ARRAY(SELECT confrelid FROM pg_constraint WHERE conrelid = ANY (roots) AND contype = 'f');
  by_value oid[] := ARRAY(SELECT rel FROM unnest(related) rel WHERE undodb._distribution_column(rel) IS NOT NULL
                          EXCEPT SELECT unnest(undodb._children(ARRAY[root])) FROM unnest(roots) root WHERE undodb._distribution_column(root) IS NULL);
  places jsonb := (SELECT coalesce(jsonb_object_agg(l.id, ARRAY[old_position]), '{}')
                   FROM unnest(by_value) rel, undodb._layouts_of(rel) l, undodb._column_pairs(l, rel)
                   WHERE new ->> 'name' = undodb._distribution_column(rel));
  fields text[] := ARRAY(SELECT DISTINCT undodb._unquote((undodb._fields(image))[(places -> c.layout::text -> 0)::int])
                         FROM undodb._changes_in(span) c, unnest(c.before || c.after) image WHERE places ? c.layout::text);
BEGIN
  IF roots <> '{}' THEN
    PERFORM undodb._adopt_found(undodb._find_actions(since, NULL, fields => fields, searched => undodb._by_shape(places)) || undodb._find_actions(
      since, NULL, shapes => undodb._shapes_of_tables(ARRAY(SELECT unnest(related) EXCEPT SELECT unnest(by_value)))));
  END IF;
END $$;
