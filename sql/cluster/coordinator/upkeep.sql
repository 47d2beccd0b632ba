-- Erasing and purging on every node.

-- Adopts the actions that may hold the row. It goes by one column of the key, the one with the longest value.
CREATE OR REPLACE FUNCTION undodb._adopt_row(rel oid, printed_key jsonb) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._adopt_found(undodb._find_actions(NULL, NULL, NULL, undodb._shapes_of_tables(ARRAY[rel]), ARRAY[value], undodb._by_shape((
    SELECT jsonb_object_agg((k.layout).id, k.positions) FROM undodb._key_in_layouts(rel, jsonb_build_object(key, value)) k WHERE value IS NOT NULL))))
  FROM (SELECT * FROM jsonb_each_text(printed_key) ORDER BY length(value) DESC NULLS LAST LIMIT 1) longest
$$;

CREATE OR REPLACE FUNCTION undodb._erase_key(rel oid, printed_key jsonb, OUT erased bigint, OUT other_keys jsonb[])
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._require_newest_history(), undodb._keep_to_one_connection(), undodb._adopt_row(rel, printed_key);
  SELECT * INTO erased, other_keys FROM undodb._core_erase_key(rel, printed_key);
END $$;

CREATE OR REPLACE FUNCTION undodb.row_versions(tbl regclass, row_key jsonb)
RETURNS TABLE (handle text, actor text, db_user text, created_at timestamptz, table_name text, op text, key jsonb,
               before jsonb, after jsonb)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off /* pinned settings */ AS $$
BEGIN
  PERFORM undodb._adopt_row(tbl, undodb._printed_key(tbl, row_key));
  RETURN QUERY SELECT * FROM undodb._core_row_versions(tbl, row_key);
END $$;

-- The index takes old actions for settled, and here one can be adopted at any time.
CREATE OR REPLACE FUNCTION undodb._extend_row_index(most int) RETURNS bigint
LANGUAGE sql AS $$ SELECT least(most, 0)::bigint $$;

-- Each node's oldest transactions get their rows here, so that the usual rules decide which go.
CREATE OR REPLACE FUNCTION undodb.purge(batch_size int DEFAULT 1000) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  cutoff timestamptz := clock_timestamp() - undodb._policy('retention')::interval;
  oldest bigint[];
  purged bigint;
BEGIN
  PERFORM undodb._require_operator('purge history');
  PERFORM undodb._require_newest_history(), undodb._keep_to_one_connection();
  LOOP
    oldest := undodb._find_actions(NULL, cutoff, most => greatest(batch_size, 1));
    PERFORM undodb._enter_actions(ARRAY(SELECT action FROM undodb._shard_actions(undodb._find_transactions(ARRAY(
      SELECT DISTINCT (action).transaction::uuid FROM undodb._shard_actions(oldest))))));
    purged := undodb._core_purge(batch_size);
    EXIT WHEN purged > 0 OR oldest = '{}';
    PERFORM undodb._adopt_found(oldest);  -- they have to stay, and would hide those behind them
  END LOOP;
  RETURN purged;
END $$;

-- A transaction goes from all nodes or from none.
CREATE OR REPLACE FUNCTION undodb._delete_actions(handles text[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
  ids bigint[];
BEGIN
  handles := ARRAY(SELECT unnest(handles) EXCEPT SELECT unnest(undodb._unfinished_among(handles)));
  ids := undodb._find_transactions(ARRAY(SELECT DISTINCT transaction::uuid FROM undodb.actions WHERE handle = ANY (handles)));
  IF ids <> '{}' THEN
    PERFORM undodb._commit_in_two_phases();
    PERFORM FROM undodb._on_nodes(format('undodb._delete_on_node(%L)', ids)) deleted (changes bigint);
  END IF;
  RETURN undodb._core_delete_actions(handles);
END $$;
