-- The trigger functions. Their first argument is the table's id.
--
-- Images come from record_out, because the table's owner can redefine a cast to text, and under pinned
-- settings, so that one value always has one image.

-- The longest image that is kept. Two of them must fit in one row of undodb.changes.
CREATE OR REPLACE FUNCTION undodb._max_image_bytes() RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT 256 * 1024 * 1024 $$;

-- _tally as a condition, so that the query which finds a watched action can also count the write.
CREATE OR REPLACE FUNCTION undodb._tallied(rel oid, operation text, row_count int) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._tally(rel, lower(operation COLLATE "C") COLLATE "default", row_count);
  RETURN true;
END $$;

-- Stores a batch of images under the open action.
CREATE OR REPLACE FUNCTION undodb._store(rel oid, layout_id bigint, operation text, old_images text[], new_images text[],
                                         extra jsonb DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  row_count int := greatest(cardinality(old_images), cardinality(new_images));
  address tid := coalesce(undodb._action_address(), undodb._start_plain_action());
  action undodb.actions;
BEGIN
  INSERT INTO undodb.changes (action, layout, op, rows, before, after, detail)
  SELECT a.id, layout_id, operation, row_count, old_images, new_images, extra FROM undodb.actions a
  WHERE a.ctid = address AND CASE WHEN undodb._takes_writes(a) THEN NOT a.is_watched OR undodb._tallied(rel, operation, row_count) END;
  IF NOT FOUND THEN
    action := undodb._open_action();
    INSERT INTO undodb.changes (action, layout, op, rows, before, after, detail)
    VALUES (action.id, layout_id, operation, row_count, old_images, new_images, extra);
    PERFORM undodb._tally(rel, operation, row_count);
  END IF;
  RETURN true;
END $$;

-- _start_plain_action and _store in one query, for the first row that an application's transaction writes.
-- False, with nothing done, in any other case.
CREATE OR REPLACE FUNCTION undodb._store_first(layout_id bigint, operation text, old_images text[], new_images text[],
                                               query text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF session_user <> ALL (undodb._planned_agents()) THEN
    WITH started AS (
      INSERT INTO undodb.actions AS a (id, transaction, step, actor, db_user, statement, undo_until, is_confined, is_watched)
      VALUES (undodb._action_id(1), undodb._transaction_handle(), 1, session_user, session_user,
              CASE WHEN undodb._has_no_literals(query) THEN query ELSE undodb._without_literals(query) END,
              clock_timestamp() + coalesce(undodb._planned_undo_window(), undodb._policy('undo_window')::interval), false, false)
      ON CONFLICT (transaction, step) DO NOTHING
      RETURNING a.id, undodb._point_at(a.ctid), EXISTS (SELECT FROM undodb.pauses) AND undodb._is_unpaused(NULL))
    INSERT INTO undodb.changes (action, layout, op, rows, before, after)
    SELECT id, layout_id, operation, 1, old_images, new_images FROM started;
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
  RETURN QUERY EXECUTE format('FETCH 2000 FROM %I', source);
EXCEPTION WHEN string_data_right_truncation OR program_limit_exceeded OR internal_error THEN
  RETURN NEXT '';
END $$;

-- Stores what two cursors of short images give, 2,000 to a change, and closes them. If it meets a longer row, it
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
    FROM (SELECT nullif(ARRAY(SELECT undodb._next_images(old_source)), '{}'),
                 nullif(ARRAY(SELECT undodb._next_images(new_source)), '{}') OFFSET 0) batch (old_images, new_images);
    EXIT WHEN fetched IS DISTINCT FROM 2000;
    stored := stored + fetched;
  END LOOP;
  PERFORM undodb._close(old_source), undodb._close(new_source);
  RETURN CASE WHEN fetched IS NULL THEN stored END;
END $$;

-- Stores all that two cursors give, side by side, in bounded memory: short images go 2,000 to a change,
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
      PERFORM undodb._mark_irreversible(format('a row of %s is too large to record', rel::regclass));
    END IF;
    EXIT WHEN fetched IS NULL OR fetched < 2000 OR NOT all_stored;
  END LOOP;
END $$;

-- A one-row write runs two queries and three conditions. Postgres prepares each of them again in every
-- transaction, at a cost that grows with its text, so measure before adding to them.
CREATE OR REPLACE FUNCTION undodb._record() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  layout bigint;
  address tid;
  old_images text[];
  new_images text[];
  old_source refcursor;
  new_source refcursor;
  stored bigint;
BEGIN
  -- NEW serves only to tell the planner the table.
  BEGIN
    IF TG_OP = 'UPDATE' THEN
      SELECT undodb._if_current(planned), undodb._unchecked_address(), undodb._one_image(o.*, planned[4]),
             (SELECT undodb._one_image(n.*, planned[4]) FROM new_rows n)
      INTO STRICT layout, address, old_images, new_images
      FROM old_rows o, undodb._planned_layout(CASE WHEN false THEN NEW END) planned;
    ELSIF TG_OP = 'INSERT' THEN
      SELECT undodb._if_current(planned), undodb._unchecked_address(), undodb._one_image(n.*, planned[4])
      INTO STRICT layout, address, new_images
      FROM new_rows n, undodb._planned_layout(CASE WHEN false THEN NEW END) planned;
    ELSE
      SELECT undodb._if_current(planned), undodb._unchecked_address(), undodb._one_image(o.*, planned[4])
      INTO STRICT layout, address, old_images
      FROM old_rows o, undodb._planned_layout(CASE WHEN false THEN NEW END) planned;
    END IF;
  EXCEPTION
    WHEN no_data_found THEN
      RETURN NULL;
    -- Several rows, a long row or a spoiled setting. The batches below deal with each.
    WHEN too_many_rows OR cardinality_violation OR data_exception OR program_limit_exceeded OR internal_error THEN
      NULL;
  END;

  IF layout IS NOT NULL THEN
    IF address IS NULL THEN
      IF undodb._store_first(layout, lower(TG_OP COLLATE "C"), old_images, new_images, coalesce(current_query(), '')) THEN
        RETURN NEW;  -- is ignored, and unlike NULL is no expression to prepare
      END IF;
      address := undodb._start_plain_action();
    END IF;
    INSERT INTO undodb.changes (action, layout, op, rows, before, after)
    SELECT a.id, layout, lower(TG_OP COLLATE "C"), 1, old_images, new_images FROM undodb.actions a
    WHERE a.ctid = address AND CASE WHEN undodb._takes_writes(a) THEN NOT a.is_watched OR undodb._tallied(TG_RELID, TG_OP, 1) END;
    IF FOUND THEN
      RETURN NEW;
    END IF;
  END IF;

  -- Only a plan that reads a transition table may keep a layout.
  IF TG_OP = 'DELETE' THEN
    layout := (SELECT undodb._if_current(undodb._planned_layout(CASE WHEN false THEN NEW END)) FROM old_rows LIMIT 1);
  ELSE
    layout := (SELECT undodb._if_current(undodb._planned_layout(CASE WHEN false THEN NEW END)) FROM new_rows LIMIT 1);
  END IF;
  IF layout IS NULL THEN
    layout := undodb._checked_layout(TG_RELID, TG_ARGV[0]::uuid, lower(TG_OP COLLATE "C"), true);
  END IF;
  IF coalesce(old_images, new_images) IS NOT NULL THEN
    PERFORM undodb._store(TG_RELID, layout, lower(TG_OP COLLATE "C"), old_images, new_images);
    RETURN NULL;
  END IF;

  IF TG_OP <> 'INSERT' THEN
    OPEN old_source NO SCROLL FOR SELECT undodb._short_image(o.*, 2000) FROM old_rows o;
  END IF;
  IF TG_OP <> 'DELETE' THEN
    OPEN new_source NO SCROLL FOR SELECT undodb._short_image(n.*, 2000) FROM new_rows n;
  END IF;
  stored := undodb._store_short(TG_RELID, layout, lower(TG_OP COLLATE "C"), old_source, new_source);
  IF stored IS NULL THEN
    RETURN NULL;
  END IF;

  IF TG_OP <> 'INSERT' THEN
    OPEN old_source NO SCROLL FOR SELECT textin(record_out(o.*)) FROM old_rows o OFFSET stored;
  END IF;
  IF TG_OP <> 'DELETE' THEN
    OPEN new_source NO SCROLL FOR SELECT textin(record_out(n.*)) FROM new_rows n OFFSET stored;
  END IF;
  PERFORM undodb._store_all(TG_RELID, layout, lower(TG_OP COLLATE "C"), old_source, new_source);
  PERFORM undodb._close(old_source), undodb._close(new_source);
  RETURN NULL;
END $$;

-- For inheritance trees and trees with a foreign partition, where transition tables do not work.
CREATE OR REPLACE FUNCTION undodb._record_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
/* pinned settings */ AS $$
DECLARE
  old_images text[];
  new_images text[];
BEGIN
  BEGIN
    old_images := CASE WHEN TG_OP <> 'INSERT' THEN ARRAY[textin(record_out(OLD))] END;
    new_images := CASE WHEN TG_OP <> 'DELETE' THEN ARRAY[textin(record_out(NEW))] END;
  EXCEPTION WHEN program_limit_exceeded OR internal_error THEN
    old_images := NULL;
  END;
  IF greatest(octet_length(old_images[1]), octet_length(new_images[1])) <= undodb._max_image_bytes() THEN
    PERFORM undodb._store(TG_RELID, undodb._checked_layout(TG_RELID, TG_ARGV[0]::uuid, lower(TG_OP), false),
                          lower(TG_OP), old_images, new_images);
  ELSE
    PERFORM undodb._mark_irreversible(format('a row of %s is too large to record', TG_RELID::regclass));
  END IF;
  RETURN NULL;
END $$;
