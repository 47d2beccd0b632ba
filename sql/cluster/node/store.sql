-- Putting a shard's images in its own node's undodb.shard_changes.

-- Whether a row that this session sees may have been replaced or deleted, by a transaction that it does not see.
CREATE OR REPLACE FUNCTION undodb._may_be_outdated(row_xmax xid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT age(row_xmax) <= age(pg_snapshot_xmin(pg_current_snapshot())::xid)
$$;

-- A shard that has moved or been split stays behind for a while, and foreign keys go on cascading into it. NULL if this
-- session cannot tell: its snapshot is older than the move, or the move is only prepared here.
CREATE OR REPLACE FUNCTION undodb._is_in_use_here(shard oid, shard_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF EXISTS (SELECT FROM pg_dist_placement WHERE shardid = shard_id AND groupid = undodb._planned_group() AND xmax = 0) THEN
    RETURN true;
  END IF;
  RETURN (SELECT CASE WHEN bool_or(undodb._may_be_outdated(xmax)) THEN NULL
                      WHEN count(*) > 0 THEN bool_or(groupid = undodb._planned_group())
                      -- Not listed: it may be one of those into which another was split.
                      WHEN NOT (relation_is_a_known_shard(shard) OR EXISTS (SELECT FROM pg_dist_placement WHERE undodb._may_be_outdated(xmax)))
                        THEN false END
          FROM pg_dist_placement WHERE shardid = shard_id);
END $$;

-- A node gets its group before it gets a shard.
CREATE OR REPLACE FUNCTION undodb._planned_group() RETURNS int
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN undodb._own_group();
END $$;

-- NULL for a worker's copy of a reference table. The coordinator's copy records, so that a change counts once.
-- 0 if its columns or triggers may have changed since the transaction's snapshot.
CREATE OR REPLACE FUNCTION undodb._shard_shape(shard oid) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF undodb._own_group() <> 0 AND undodb._is_reference_table(undodb._table_of_shard(shard)) THEN
    RETURN NULL;
  ELSIF undodb._keeps_one_snapshot() THEN
    IF undodb._table_id(shard) IS NULL OR undodb._columns_changed_unseen(shard)
       OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = shard AND undodb._may_be_outdated(xmax))
       OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = shard AND undodb._may_be_outdated(xmax)) THEN
      RETURN 0;
    END IF;
  END IF;
  RETURN undodb._shape(undodb._table_id(shard), undodb._columns(shard));
END $$;

-- Kept in the trigger's plan, as _planned_layout is.
CREATE OR REPLACE FUNCTION undodb._planned_shape(typed_null anyelement) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN undodb._shard_shape((SELECT typrelid FROM pg_type WHERE oid = pg_typeof(typed_null)));
END $$;

-- NULL for a row that may be long.
CREATE OR REPLACE FUNCTION undodb._small_image(whole record) RETURNS text
LANGUAGE plpgsql STABLE /* pinned settings */ AS $$
BEGIN
  RETURN CASE WHEN pg_column_size(whole) < 2000 THEN textin(record_out(whole)) END;
END $$;

-- Catching an error takes a savepoint, which Citus sends to every connection of the transaction. One that is in the
-- middle of a COPY cannot take it, and a COPY to the other nodes can be under way while a shard here gets its rows.
CREATE OR REPLACE FUNCTION undodb._next_images(source refcursor) RETURNS SETOF text
LANGUAGE plpgsql STRICT AS $$
BEGIN
  IF source::text = 'undodb_inserted' AND NOT undodb._serves_another_node() THEN
    RETURN QUERY EXECUTE format('FETCH %s FROM %I', undodb._batch_rows(), source);
  ELSE
    RETURN QUERY SELECT * FROM undodb._core_next_images(source);
  END IF;
END $$;

-- Whether this transaction made the shard. Citus then copies the table's rows into it, which changes nothing. A frozen
-- row can look new, hence the lock.
CREATE OR REPLACE FUNCTION undodb._is_new_shard(shard oid) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM FROM pg_attribute WHERE attrelid = shard AND attnum = -1 AND age(xmin) BETWEEN -10000000 AND 0;
  IF FOUND THEN
    PERFORM FROM pg_locks WHERE pid = pg_backend_pid() AND relation = shard AND mode = 'AccessExclusiveLock';
  END IF;
  RETURN FOUND;
END $$;

-- The advisory lock shows that the transaction has more to commit on this node. A prepared transaction keeps it.
CREATE OR REPLACE FUNCTION undodb._store_on_node(shape bigint, operation text, old_images text[], new_images text[],
                                                 why_missed text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  handle uuid := undodb._transaction_handle();
  key bigint := undodb._transaction_key(handle);
BEGIN
  INSERT INTO undodb.shard_changes (action, transaction, shape, rows, op, before, after, db_user, statement, missed)
  SELECT key + undodb._announced_ordinal(), handle, _store_on_node.shape, coalesce(cardinality(old_images), cardinality(new_images), 0),
         operation, old_images, new_images, session_user, undodb._without_literals(current_query()), why_missed
  FROM pg_advisory_xact_lock_shared(key) WHERE NOT EXISTS (SELECT FROM undodb.pauses) OR undodb._is_unpaused(NULL);
END $$;

CREATE OR REPLACE FUNCTION undodb._store(rel oid, layout_id bigint, operation text, old_images text[], new_images text[],
                                         extra jsonb DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF layout_id < 0 THEN
    PERFORM undodb._store_on_node(layout_id, operation, old_images, new_images);
    RETURN true;
  END IF;
  RETURN undodb._core_store(rel, layout_id, operation, old_images, new_images, extra);
END $$;

CREATE OR REPLACE FUNCTION undodb._mark_missed(rel oid, reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF relation_is_a_known_shard(rel) THEN
    PERFORM undodb._store_on_node(shape, 'missed', NULL, NULL, reason) FROM undodb._shard_shape(rel) shape WHERE shape IS NOT NULL;
  ELSE
    PERFORM undodb._core_mark_missed(rel, reason);
  END IF;
END $$;
