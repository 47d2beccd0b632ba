  -- On a cluster, each of the recorder's trigger functions starts with this. Citus copies a table's triggers to its
  -- shards, so a table stays recorded however it is distributed. No error is caught here: see _next_images.
  IF to_regclass('undodb.shard_changes') IS NULL THEN
    RETURN NULL;  -- a new node; the install that covers it notes the gap
  -- A shard and its triggers end in the shard's id. That also tells one that Citus has yet to list, or to drop.
  ELSIF (split_part(TG_NAME, '_', -1) = split_part(TG_TABLE_NAME, '_', -1) AND ascii(right(TG_NAME, 1)) <= ascii('9')
         OR relation_is_a_known_shard(TG_RELID)) AND NOT starts_with(TG_NAME, 'undodb_watch') THEN
    DECLARE
      is_in_use boolean := undodb._is_in_use_here(TG_RELID, split_part(TG_TABLE_NAME, '_', -1)::bigint);
      shape bigint;
      first_before text[];
      first_after text[];
      all_before refcursor;
      all_after refcursor := CASE TG_OP WHEN 'INSERT' THEN 'undodb_inserted' END;
    BEGIN
      IF NOT is_in_use THEN
        RETURN NULL;
      ELSIF TG_OP = 'UPDATE' THEN
        SELECT undodb._planned_shape(CASE WHEN false THEN NEW END), ARRAY(SELECT undodb._small_image(o.*) FROM old_rows o LIMIT 2),
               ARRAY(SELECT undodb._small_image(n.*) FROM new_rows n LIMIT 2)
        INTO shape, first_before, first_after;
      ELSIF TG_OP = 'INSERT' THEN
        SELECT undodb._planned_shape(CASE WHEN false THEN NEW END), ARRAY(SELECT undodb._small_image(n.*) FROM new_rows n LIMIT 2)
        INTO shape, first_after;
      ELSIF TG_OP = 'DELETE' THEN
        SELECT undodb._planned_shape(CASE WHEN false THEN NEW END), ARRAY(SELECT undodb._small_image(o.*) FROM old_rows o LIMIT 2)
        INTO shape, first_before;
      ELSIF is_in_use THEN
        PERFORM undodb._save_shard(TG_RELID);
      ELSE
        shape := 0;
      END IF;
      IF shape = 0 THEN  -- the plan may have outlasted the snapshot that made it
        shape := undodb._shard_shape(TG_RELID);
      END IF;

      IF shape IS NULL OR coalesce(first_before, first_after) = '{}' THEN
        RETURN NULL;
      ELSIF TG_OP = 'INSERT' AND undodb._is_new_shard(TG_RELID) THEN
        PERFORM undodb._mark_missed(TG_RELID, format('it filled new shards of %s', undodb._table_of_shard(TG_RELID)));
      ELSIF shape = 0 OR is_in_use IS NULL THEN
        PERFORM undodb._store_on_node(0, 'missed', NULL, NULL, format(
          'the shard %s was made, moved or altered by a transaction that it could not see', TG_RELID::regclass));
      ELSIF cardinality(coalesce(first_before, first_after)) = 1 AND array_position(first_before || first_after, NULL) IS NULL THEN
        PERFORM undodb._store_on_node(shape, lower(TG_OP COLLATE "C"), first_before, first_after);
      ELSE
        IF TG_OP <> 'INSERT' THEN
          OPEN all_before NO SCROLL FOR SELECT textin(record_out(o.*)) FROM old_rows o;
        END IF;
        IF TG_OP <> 'DELETE' THEN
          OPEN all_after NO SCROLL FOR SELECT textin(record_out(n.*)) FROM new_rows n;
        END IF;
        PERFORM undodb._store_all(TG_RELID, shape, lower(TG_OP COLLATE "C"), all_before, all_after);
        PERFORM undodb._close(all_before), undodb._close(all_after);
      END IF;
      RETURN NULL;
    END;
  END IF;
