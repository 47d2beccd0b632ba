-- TRUNCATE of a sharded table. The table's own trigger decides whether its rows are saved, and each shard's saves them.

CREATE OR REPLACE FUNCTION undodb._shards_here(rel regclass) RETURNS TABLE (id bigint, shard regclass)
LANGUAGE sql STABLE AS $$
  SELECT shardid, to_regclass(shard_name(rel, shardid, false)) FROM pg_dist_shard JOIN pg_dist_placement USING (shardid)
  WHERE logicalrelid = rel AND groupid = undodb._own_group()
$$;

CREATE OR REPLACE FUNCTION undodb._truncate_trigger(shard oid) RETURNS pg_trigger
LANGUAGE sql STABLE AS $$
  SELECT * FROM pg_trigger WHERE tgrelid = shard AND tgfoid = 'undodb._record_truncate'::regproc
$$;

-- Citus gives a TRUNCATE trigger to new shards, but passes no later command about one on. So each shard here gets it
-- or loses it along with its other triggers. Returns how many did.
CREATE OR REPLACE FUNCTION undodb._fit_truncate_triggers(rel regclass) RETURNS bigint
LANGUAGE plpgsql SET citus.enable_ddl_propagation = off SET citus.enable_manual_changes_to_shards = on AS $$
DECLARE
  misfit record;
  fitted bigint := 0;
BEGIN
  FOR misfit IN
    SELECT s.shard, coalesce(t.tgname, 'undodb_truncate_' || s.id) AS name, is_wanted
    FROM undodb._shards_here(rel) s, undodb._truncate_trigger(s.shard) t, undodb._shard_records(s.shard) is_wanted
    WHERE CASE WHEN is_wanted THEN t.tgenabled IS DISTINCT FROM 'A' ELSE t.tgname IS NOT NULL END
  LOOP
    PERFORM undodb._own_ddl(CASE WHEN NOT misfit.is_wanted THEN format('DROP TRIGGER %I ON %s', misfit.name, misfit.shard) ELSE format(
      'CREATE OR REPLACE TRIGGER %I BEFORE TRUNCATE ON %s EXECUTE FUNCTION undodb._record_truncate(%L, %L);
       ALTER TABLE ONLY %2$s ENABLE ALWAYS TRIGGER %1$I',
      misfit.name, misfit.shard, undodb._table_id(misfit.shard), undodb._search_path(misfit.shard)) END);
    fitted := fitted + 1;
  END LOOP;
  RETURN fitted;
END $$;

-- The bytes that this node's shards of the table would save, or NULL if one of them would not.
CREATE OR REPLACE FUNCTION undodb._bytes_to_save(rel regclass) RETURNS bigint
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
BEGIN
  RETURN (SELECT CASE WHEN bool_and((undodb._truncate_trigger(shard)).tgenabled IS NOT DISTINCT FROM 'A') IS NOT FALSE
                      THEN coalesce(sum(pg_table_size(shard)) FILTER (WHERE pg_relation_size(shard) > 0), 0) END
          FROM undodb._shards_here(rel) WHERE undodb._own_group() = 0 OR NOT undodb._is_reference_table(rel));
EXCEPTION WHEN lock_not_available THEN
  RETURN NULL;  -- another connection of the same transaction has altered or truncated it
END $$;

-- Once an action is irreversible for one table, it saves no shards at all.
CREATE OR REPLACE FUNCTION undodb._stop_saving_shards() RETURNS void
LANGUAGE plpgsql SET citus.propagate_set_commands = local AS $$
BEGIN
  EXECUTE format('SET LOCAL undodb.unsaved_ordinal = %s', undodb._announced_ordinal());
END $$;

CREATE OR REPLACE FUNCTION undodb._save_shard(shard oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  rel regclass := undodb._table_of_shard(shard);
  shape bigint := undodb._shard_shape(shard);
  source refcursor;
BEGIN
  IF shape IS NULL OR pg_relation_size(shard) = 0 OR NOT undodb._shard_records(shard) THEN
    RETURN;
  ELSIF shape = 0 OR current_setting('undodb.unsaved_ordinal', true) = undodb._announced_ordinal()::text THEN
    PERFORM undodb._mark_missed(shard, 'a TRUNCATE could not be recorded');
    RETURN;
  END IF;
  OPEN source NO SCROLL FOR SELECT value FROM undodb._as_owner(rel, format(
    'SELECT 0::pg_catalog.int8, %s FROM ONLY %s t', undodb._image_sql(rel, 't'), shard::regclass));
  PERFORM undodb._store_all(shard, shape, 'truncate', source, NULL);
  CLOSE source;
EXCEPTION WHEN insufficient_privilege OR SQLSTATE 'UDX01' THEN
  PERFORM undodb._mark_missed(shard, format('TRUNCATE of %s cannot be recorded: %s', rel, SQLERRM));
END $$;
