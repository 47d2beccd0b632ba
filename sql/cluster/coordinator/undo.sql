-- An undo on a cluster. It adopts its actions, and then works as on one server, with its queries sent to the shards.

CREATE OR REPLACE FUNCTION undodb._undoable_under(handle text, task undodb.task_runs) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  handles text[];
BEGIN
  PERFORM undodb._require_newest_history(), undodb._keep_to_one_connection();
  PERFORM undodb._enter_actions(ARRAY(SELECT a FROM undodb._actions_under(handle) a));
  handles := undodb._core_undoable_under(handle, task);
  PERFORM undodb._adopt(handles);
  -- A node that was still committing may have had another action of the transaction.
  IF EXISTS (SELECT FROM undodb._actions_under(handle) a WHERE a.handle <> ALL (handles)) THEN
    RETURN undodb._undoable_under(handle, task);
  END IF;
  RETURN handles;
END $$;

CREATE OR REPLACE FUNCTION undodb._undo_period(actor_name text, since timestamptz, until timestamptz, on_conflict text,
                                               dry_run boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF actor_name IS NOT NULL AND since IS NOT NULL THEN
    PERFORM undodb._require_newest_history(), undodb._keep_to_one_connection();
    PERFORM undodb._enter_actions(ARRAY(SELECT a FROM undodb._reachable_on_shards(undodb._find_actions(since, until, actor_name)) a));
  END IF;
  RETURN undodb._core_undo_period(actor_name, since, until, on_conflict, dry_run);
END $$;

-- Every action that an undo takes back comes through here first.
CREATE OR REPLACE FUNCTION undodb._lock_actions(handles text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._core_lock_actions(handles), undodb._allow_triggers_on_shards();
  PERFORM undodb._adopt(undodb._with_reversed(handles));
END $$;

CREATE OR REPLACE FUNCTION undodb._has_shards(roots oid[]) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = ANY (roots::regclass[]))
$$;

-- Only the net effect is written in statements that can be sent to the shards.
CREATE OR REPLACE FUNCTION undodb._may_replay(plan undodb.plan) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT undodb._core_may_replay(plan) AND NOT undodb._has_shards(undodb._partition_roots(plan.span))
$$;

-- The nodes switch triggers off themselves, on just the shards that they write.
CREATE OR REPLACE FUNCTION undodb._user_code(root oid, events int DEFAULT undodb._trigger_event('any'))
RETURNS TABLE (relid oid, off text, back_on text, lock_mode text)
LANGUAGE sql STABLE ROWS 3 AS $$
  SELECT * FROM undodb._core_user_code(root, CASE WHEN undodb._is_sharded(root) THEN 0 ELSE events END)
$$;

-- The setting would reach the coordinator's shards, and not the workers'.
CREATE OR REPLACE FUNCTION undodb._suits_replica_mode(span undodb.span, roots oid[], silencing jsonb) RETURNS boolean
LANGUAGE sql AS $$
  SELECT NOT undodb._has_shards(roots) AND undodb._core_suits_replica_mode(span, roots, silencing)
$$;

-- A merge must know of each later action that gave one of the keys to another row. The answer holds only once the rows
-- are locked, as those of chains are by now.
CREATE OR REPLACE FUNCTION undodb._departures(plan undodb.plan, root oid, key_positions int[]) RETURNS TABLE (key text, change bigint)
LANGUAGE plpgsql STRICT AS $$
DECLARE
  span undodb.span := plan.span;
BEGIN
  PERFORM undodb._as_owner(root, undodb._changed_since_sql(root, true));
  span.layouts := ARRAY(SELECT id FROM undodb._layouts_of(root) INTERSECT SELECT unnest(undodb._layouts_in(span)));
  PERFORM undodb._adopt_later_writers(span);
  RETURN QUERY SELECT * FROM undodb._core_departures(plan, root, key_positions);
END $$;

CREATE OR REPLACE FUNCTION undodb._conflict_list(plan undodb.plan) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._adopt_later_writers(plan.span) WHERE undodb._has_conflicts();
  RETURN undodb._core_conflict_list(plan);
END $$;

CREATE OR REPLACE FUNCTION undodb._dependants(plan undodb.plan, conflicts jsonb) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._adopt_later_writers(plan.span);
  RETURN undodb._core_dependants(plan, conflicts);
END $$;

-- The coordinator's log shows that nobody wrote a value only once the later actions are in it.
CREATE OR REPLACE FUNCTION undodb._writes_since(span undodb.span, root oid, columns text[], OUT actions bigint[], OUT maps jsonb)
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._is_sharded(root) AND EXISTS (SELECT FROM undodb.node_gaps WHERE until > undodb._moment_of(undodb._first_change(span))) THEN
    RETURN;
  END IF;
  PERFORM undodb._adopt_later_writers(span);
  SELECT * INTO actions, maps FROM undodb._core_writes_since(span, root, columns);
END $$;

-- Foreign keys are not dropped from shards. The nodes silence them all instead, so the tables at the other end of each
-- are locked too, and the rows checked beforehand, as for a key that is NOT VALID.
CREATE OR REPLACE FUNCTION undodb._keys_in_the_way() RETURNS SETOF pg_constraint
LANGUAGE plpgsql ROWS 3 AS $$
DECLARE
  keys oid[] := ARRAY(SELECT oid FROM undodb._core_keys_in_the_way());
  roots oid[] := ARRAY(SELECT relid FROM pg_temp.undodb_targets WHERE undodb._is_sharded(relid));
BEGIN
  IF EXISTS (SELECT FROM pg_constraint WHERE oid = ANY (keys) AND undodb._is_sharded(conrelid)) THEN
    keys := keys || ARRAY(SELECT oid FROM pg_constraint WHERE contype = 'f' AND (conrelid = ANY (roots) OR confrelid = ANY (roots)));
  END IF;
  RETURN QUERY SELECT * FROM pg_constraint WHERE oid = ANY (keys) ORDER BY oid;
END $$;

CREATE OR REPLACE FUNCTION undodb._write_without_constraints(span undodb.span) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  in_the_way pg_constraint[] := ARRAY(SELECT k FROM undodb._keys_in_the_way() k) || ARRAY(SELECT c FROM undodb._checks_in_the_way(span) c);
  obstacle pg_constraint;
BEGIN
  IF NOT undodb._has_shards(ARRAY(SELECT conrelid FROM unnest(in_the_way))) THEN
    PERFORM undodb._core_write_without_constraints(span);
    RETURN;
  END IF;
  SELECT * INTO obstacle FROM unnest(in_the_way) c
  WHERE c.contype <> 'f' OR NOT undodb._is_sharded(c.conrelid) OR EXISTS (SELECT FROM pg_temp.undodb_targets WHERE has_unfinished_check);
  IF FOUND THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('the constraint %I of %s would have to be dropped and added again, '
                                                  'which undodb does not do on a cluster', obstacle.conname, obstacle.conrelid::regclass);
  END IF;
  PERFORM undodb._write_inverse(false, true);
END $$;

CREATE OR REPLACE FUNCTION undodb.salvage(handle text, schema text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._require_operator('salvage rows');
  PERFORM undodb._undoable_under(handle, NULL);
  RETURN undodb._core_salvage(handle, schema);
END $$;
