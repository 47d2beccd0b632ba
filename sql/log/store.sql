-- Putting images in undodb.changes: one row, one batch, or all that a cursor gives.

-- The longest image that is kept. Two of them must fit in one row of undodb.changes.
CREATE OR REPLACE FUNCTION undodb._max_image_bytes() RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT 256 * 1024 * 1024 $$;

-- The most images in one change. A batch is copied several times, and a larger one no longer fits the processor's cache.
CREATE OR REPLACE FUNCTION undodb._batch_rows() RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT 1000 $$;

-- _tally_table as a condition, so that the query which finds a watched action can also count the write. The counts are
-- kept by the table's name, which must not depend on the session.
CREATE OR REPLACE FUNCTION undodb._tallied(rel oid, operation text, row_count int) RETURNS boolean
LANGUAGE plpgsql SET quote_all_identifiers = off AS $$
BEGIN
  PERFORM undodb._tally_table(rel::regclass::text, operation, row_count);
  IF current_setting('undodb.truncating', true) <> '' AND pg_trigger_depth() > 1 THEN
    PERFORM undodb._mark_if_truncating(rel);
  END IF;
  RETURN true;
END $$;

-- Stores a batch of images under the open action. Rows that are "saved" before a schema change count only once it is
-- known what became of them.
CREATE OR REPLACE FUNCTION undodb._store(rel oid, layout_id bigint, operation text, old_images text[], new_images text[],
                                         extra jsonb DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  row_count int := greatest(cardinality(old_images), cardinality(new_images));
  address tid := coalesce(undodb._action_address(), undodb._start_plain_action());
  action undodb.actions;
BEGIN
  IF operation = 'saved' THEN
    action := undodb._open_action();
    INSERT INTO undodb.saved_rows (action, layout, rows, images) VALUES (action.id, layout_id, row_count, old_images);
    RETURN true;
  ELSIF row_count = 1 AND octet_length(old_images[1]) > undodb._large_value_bytes()
        AND octet_length(new_images[1]) > undodb._large_value_bytes() THEN
    IF undodb._store_without_large_values(layout_id, old_images[1], new_images[1]) THEN
      PERFORM undodb._tallied(rel, operation, 1) WHERE (undodb._open_action()).counts_rows;
      RETURN true;
    END IF;
  END IF;
  INSERT INTO undodb.changes (action, layout, op, rows, before, after, detail)
  SELECT a.id, layout_id, operation, row_count, old_images, new_images, extra FROM undodb.actions a
  WHERE a.ctid = address AND CASE WHEN undodb._takes_writes(a) THEN NOT a.counts_rows OR undodb._tallied(rel, operation, row_count) END;
  IF NOT FOUND THEN
    action := undodb._open_action();
    INSERT INTO undodb.changes (action, layout, op, rows, before, after, detail)
    VALUES (action.id, layout_id, operation, row_count, old_images, new_images, extra);
    PERFORM undodb._tallied(rel, operation, row_count);
  END IF;
  RETURN true;
END $$;

-- _start_plain_action and _store in one query, for the first row that an application's transaction writes.
-- False, with nothing done, in any other case.
CREATE OR REPLACE FUNCTION undodb._store_first(layout_id bigint, operation text, old_images text[], new_images text[],
                                               query text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  -- The planner drops the comparison while there is no agent role.
  IF undodb._planned_agents() = '{}' OR session_user <> ALL (undodb._planned_agents()) THEN
    WITH started AS (
      INSERT INTO undodb.actions AS a (id, transaction, ordinal, actor, db_user, statement, undo_until, is_agent_role, counts_rows,
                                       role, end_user, application)
      VALUES (undodb._action_id(1), undodb._transaction_handle(), 1, session_user, session_user,
              CASE WHEN undodb._has_no_literals(query) THEN query ELSE undodb._without_literals(query) END,
              clock_timestamp() + coalesce(undodb._planned_undo_window(), undodb._policy('undo_window')::interval), false, false,
              undodb._switched_role(), undodb._end_user(coalesce(undodb._planned_end_user_setting(), undodb._policy('end_user_setting'))),
              current_setting('application_name'))
      ON CONFLICT (transaction, ordinal) DO NOTHING
      RETURNING a.id, undodb._point_at(a.ctid))
    INSERT INTO undodb.changes (action, layout, op, rows, before, after)
    SELECT id, layout_id, operation, 1, old_images, new_images FROM started
    -- Postgres walks all of a query that has a subquery each time it runs, so this one stays out of the larger.
    WHERE NOT EXISTS (SELECT FROM undodb.pauses) OR undodb._is_unpaused(NULL);
  END IF;
  RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION undodb._close(source refcursor) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
  CLOSE source;
END $$;

-- The next images from a cursor. An empty string stands for a row too large for it, and ends them.
CREATE OR REPLACE FUNCTION undodb._next_images(source refcursor) RETURNS SETOF text
LANGUAGE plpgsql STRICT AS $$
BEGIN
  RETURN QUERY EXECUTE format('FETCH %s FROM %I', undodb._batch_rows(), source);
EXCEPTION WHEN string_data_right_truncation OR program_limit_exceeded OR internal_error THEN
  RETURN NEXT '';
END $$;

-- Stores what two cursors of short images give, a batch to a change, and closes them. If it meets a longer row, it
-- returns how many rows it has stored; otherwise NULL.
CREATE OR REPLACE FUNCTION undodb._store_short(rel oid, layout_id bigint, operation text, old_source refcursor,
                                               new_source refcursor) RETURNS bigint
LANGUAGE plpgsql /* pinned settings */ AS $$
DECLARE
  stored bigint := 0;
  fetched int;
BEGIN
  LOOP
    SELECT CASE WHEN old_images[cardinality(old_images)] = '' OR new_images[cardinality(new_images)] = '' THEN NULL
                WHEN coalesce(old_images, new_images) IS NULL THEN 0
                WHEN undodb._store(rel, layout_id, operation, old_images, new_images)
                  THEN cardinality(coalesce(old_images, new_images)) END
    INTO fetched
    FROM (SELECT nullif(ARRAY(SELECT * FROM undodb._next_images(old_source)), '{}'),
                 nullif(ARRAY(SELECT * FROM undodb._next_images(new_source)), '{}') OFFSET 0) batch (old_images, new_images);
    EXIT WHEN fetched IS DISTINCT FROM undodb._batch_rows();
    stored := stored + fetched;
  END LOOP;
  PERFORM undodb._close(old_source), undodb._close(new_source);
  RETURN CASE WHEN fetched IS NULL THEN stored END;
END $$;

-- Stores all that two cursors give, side by side, in bounded memory: short images go in batches,
-- and each long one gets a change of its own.
CREATE OR REPLACE FUNCTION undodb._store_all(rel oid, layout_id bigint, operation text, old_source refcursor,
                                             new_source refcursor) RETURNS void
LANGUAGE plpgsql /* pinned settings */ AS $$
DECLARE
  fetched bigint;
  all_stored boolean;
BEGIN
  LOOP
    SELECT sum(size), bool_and(CASE WHEN too_large THEN false
                                    ELSE undodb._store(rel, layout_id, operation, old_images, new_images) END)
    INTO fetched, all_stored
    FROM (
      SELECT count(*) AS size, bool_or(too_large) AS too_large,
             array_agg(old_image) FILTER (WHERE old_source IS NOT NULL AND too_large IS NOT TRUE) AS old_images,
             array_agg(new_image) FILTER (WHERE new_source IS NOT NULL AND too_large IS NOT TRUE) AS new_images
      FROM (SELECT old_image, new_image, n, greatest(octet_length(old_image), octet_length(new_image)) AS bytes
            FROM ROWS FROM (undodb._next_images(old_source), undodb._next_images(new_source))
                 WITH ORDINALITY images (old_image, new_image, n)) sized,
           LATERAL (SELECT bytes > undodb._max_image_bytes() OR '' IN (old_image, new_image)) checked (too_large)
      GROUP BY CASE WHEN bytes > 2000 THEN n ELSE 0 END) batches;
    IF NOT all_stored THEN
      PERFORM undodb._mark_missed(rel, format('a row of %s is too large to record', rel::regclass));
    END IF;
    EXIT WHEN fetched IS NULL OR fetched < undodb._batch_rows() OR NOT all_stored;
  END LOOP;
END $$;

-- Names the table's rows until this statement truncates them, which gives the table a new file.
CREATE OR REPLACE FUNCTION undodb._truncation_mark(rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('(%s %s)', pg_relation_filenode(rel), extract(epoch FROM statement_timestamp()))
$$;

CREATE OR REPLACE FUNCTION undodb._mark_if_truncating(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM undodb._with_partitions(rel) part
             WHERE strpos(current_setting('undodb.truncating'), undodb._truncation_mark(part)) > 0) THEN
    PERFORM undodb._mark_missed(rel, format('a trigger wrote to %s while it was being truncated', rel::regclass));
  END IF;
END $$;
