-- The trigger functions. Their first argument is the table's id.
--
-- Images come from record_out, because the table's owner can redefine a cast to text, and under pinned
-- settings, so that one value always has one image.
--
-- The three statement recorders take the same steps, which the first one explains. They cannot share them: only a
-- trigger's own function sees its transition tables, and Postgres prepares every query and condition again in each
-- transaction, so that even a test of TG_OP shows in a small one. Change them together, and measure what you add.

CREATE OR REPLACE FUNCTION undodb._record_insert() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  layout bigint;
  address tid;
  new_image text;
  new_source refcursor;
  stored bigint;
BEGIN
  -- NEW serves only to tell the planner the table. Nothing is written in this block, or it would take an xid.
  BEGIN
    SELECT undodb._if_current(planned), undodb._unchecked_address(), undodb._one_image(n.*, planned[4])
    INTO STRICT layout, address, new_image
    FROM new_rows n, undodb._planned_layout(CASE WHEN false THEN NEW END) planned;
  EXCEPTION
    WHEN no_data_found THEN
      RETURN NULL;
    -- Several rows, a long row or a spoiled setting. The batches below deal with each.
    WHEN too_many_rows OR data_exception OR program_limit_exceeded OR internal_error THEN
      NULL;
  END;

  -- The usual write: one row, for an action that is not watched or not started.
  IF address IS NOT NULL AND layout IS NOT NULL THEN
    INSERT INTO undodb.changes (action, layout, op, rows, after)
    SELECT a.id, layout, 'insert', 1, ARRAY[new_image] FROM undodb.actions a
    WHERE a.ctid = address AND undodb._takes_writes(a) AND NOT a.counts_rows;
    IF FOUND THEN
      RETURN NEW;  -- is ignored, and unlike NULL is no expression to prepare
    END IF;
  ELSIF layout IS NOT NULL AND undodb._store_first(layout, 'insert', NULL, ARRAY[new_image], current_query()) THEN
    RETURN NEW;
  END IF;

  -- Only a plan that reads a transition table may keep a layout.
  IF layout IS NULL THEN
    layout := coalesce(
      (SELECT undodb._if_current(undodb._planned_layout(CASE WHEN false THEN NEW END)) FROM new_rows LIMIT 1),
      undodb._unplanned_layout(TG_RELID, TG_ARGV[0]::uuid, 'insert'));
  END IF;
  -- An undo's settings are pinned already, so its huge row can be printed here, with no cursor to copy it.
  IF new_image IS NOT NULL OR undodb._is_replaying_huge_row() THEN
    IF new_image IS NULL THEN
      DECLARE
        printed record;
      BEGIN
        SELECT record_out(n.*) AS image INTO STRICT printed FROM new_rows n;  -- textin here would be one copy more
        new_image := textin(printed.image);
        printed := NULL;
      END;
    END IF;
    PERFORM undodb._store(TG_RELID, layout, 'insert', NULL, ARRAY[new_image]);
    RETURN NULL;
  END IF;

  -- ROW() is dearer to prepare than the whole row, and cheaper for each row.
  OPEN new_source NO SCROLL FOR SELECT undodb._short_image(ROW(n.*), 2000) FROM new_rows n;
  stored := undodb._store_short(TG_RELID, layout, 'insert', NULL, new_source);
  IF stored IS NOT NULL THEN
    OPEN new_source NO SCROLL FOR SELECT textin(record_out(n.*)) FROM new_rows n OFFSET stored;
    PERFORM undodb._store_all(TG_RELID, layout, 'insert', NULL, new_source);
    CLOSE new_source;
  END IF;
  RETURN NEW;
END $$;

CREATE OR REPLACE FUNCTION undodb._record_update() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  layout bigint;
  address tid;
  old_image text;
  new_image text;
  old_source refcursor;
  new_source refcursor;
  stored bigint;
BEGIN
  BEGIN
    SELECT undodb._if_current(planned), undodb._unchecked_address(), undodb._one_image(o.*, planned[4]),
           (SELECT undodb._one_image(n.*, planned[4]) FROM new_rows n)
    INTO STRICT layout, address, old_image, new_image
    FROM old_rows o, undodb._planned_layout(CASE WHEN false THEN NEW END) planned;
  EXCEPTION
    WHEN no_data_found THEN
      RETURN NULL;
    WHEN too_many_rows OR cardinality_violation OR data_exception OR program_limit_exceeded OR internal_error THEN
      NULL;
  END;

  -- A long row goes to _store, which keeps its unchanged large values apart.
  IF address IS NOT NULL AND layout IS NOT NULL AND octet_length(old_image) <= undodb._large_value_bytes() THEN
    INSERT INTO undodb.changes (action, layout, op, rows, before, after)
    SELECT a.id, layout, 'update', 1, ARRAY[old_image], ARRAY[new_image] FROM undodb.actions a
    WHERE a.ctid = address AND undodb._takes_writes(a) AND NOT a.counts_rows;
    IF FOUND THEN
      RETURN NEW;
    END IF;
  ELSIF layout IS NOT NULL AND octet_length(old_image) <= undodb._large_value_bytes()
        AND undodb._store_first(layout, 'update', ARRAY[old_image], ARRAY[new_image], current_query()) THEN
    RETURN NEW;
  END IF;

  IF layout IS NULL THEN
    layout := coalesce(
      (SELECT undodb._if_current(undodb._planned_layout(CASE WHEN false THEN NEW END)) FROM old_rows LIMIT 1),
      undodb._unplanned_layout(TG_RELID, TG_ARGV[0]::uuid, 'update'));
  END IF;
  IF old_image IS NOT NULL THEN
    PERFORM undodb._store(TG_RELID, layout, 'update', ARRAY[old_image], ARRAY[new_image]);
    RETURN NULL;
  ELSIF undodb._is_replaying_huge_row() THEN
    DECLARE
      action_id bigint := (undodb._open_action()).id;
      old_id uuid;
      printed record;
    BEGIN
      SELECT textin(record_out(o.*)) INTO STRICT old_image FROM old_rows o;
      old_id := undodb._keep_value(action_id, old_image);
      old_image := NULL;
      SELECT record_out(n.*) AS image INTO STRICT printed FROM new_rows n;  -- textin here would be one copy more
      new_image := textin(printed.image);
      PERFORM undodb._store_kept_images(TG_RELID, layout, old_id, undodb._keep_value(action_id, new_image));
    END;
    RETURN NULL;
  END IF;

  OPEN old_source NO SCROLL FOR SELECT undodb._short_image(ROW(o.*), 2000) FROM old_rows o;
  OPEN new_source NO SCROLL FOR SELECT undodb._short_image(ROW(n.*), 2000) FROM new_rows n;
  stored := undodb._store_short(TG_RELID, layout, 'update', old_source, new_source);
  IF stored IS NOT NULL THEN
    OPEN old_source NO SCROLL FOR SELECT textin(record_out(o.*)) FROM old_rows o OFFSET stored;
    OPEN new_source NO SCROLL FOR SELECT textin(record_out(n.*)) FROM new_rows n OFFSET stored;
    PERFORM undodb._store_all(TG_RELID, layout, 'update', old_source, new_source);
    CLOSE old_source;
    CLOSE new_source;
  END IF;
  RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION undodb._record_delete() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  layout bigint;
  address tid;
  old_image text;
  old_source refcursor;
  stored bigint;
BEGIN
  BEGIN
    SELECT undodb._if_current(planned), undodb._unchecked_address(), undodb._one_image(o.*, planned[4])
    INTO STRICT layout, address, old_image
    FROM old_rows o, undodb._planned_layout(CASE WHEN false THEN NEW END) planned;
  EXCEPTION
    WHEN no_data_found THEN
      RETURN NULL;
    WHEN too_many_rows OR data_exception OR program_limit_exceeded OR internal_error THEN
      NULL;
  END;

  IF address IS NOT NULL AND layout IS NOT NULL THEN
    INSERT INTO undodb.changes (action, layout, op, rows, before)
    SELECT a.id, layout, 'delete', 1, ARRAY[old_image] FROM undodb.actions a
    WHERE a.ctid = address AND undodb._takes_writes(a) AND NOT a.counts_rows;
    IF FOUND THEN
      RETURN NEW;
    END IF;
  ELSIF layout IS NOT NULL AND undodb._store_first(layout, 'delete', ARRAY[old_image], NULL, current_query()) THEN
    RETURN NEW;
  END IF;

  IF layout IS NULL THEN
    layout := coalesce(
      (SELECT undodb._if_current(undodb._planned_layout(CASE WHEN false THEN NEW END)) FROM old_rows LIMIT 1),
      undodb._unplanned_layout(TG_RELID, TG_ARGV[0]::uuid, 'delete'));
  END IF;
  IF old_image IS NULL AND undodb._is_replaying_huge_row() THEN
    SELECT textin(record_out(o.*)) INTO STRICT old_image FROM old_rows o;
  END IF;
  IF old_image IS NOT NULL THEN
    PERFORM undodb._store(TG_RELID, layout, 'delete', ARRAY[old_image], NULL);
    RETURN NULL;
  END IF;

  OPEN old_source NO SCROLL FOR SELECT undodb._short_image(ROW(o.*), 2000) FROM old_rows o;
  stored := undodb._store_short(TG_RELID, layout, 'delete', old_source, NULL);
  IF stored IS NOT NULL THEN
    OPEN old_source NO SCROLL FOR SELECT textin(record_out(o.*)) FROM old_rows o OFFSET stored;
    PERFORM undodb._store_all(TG_RELID, layout, 'delete', old_source, NULL);
    CLOSE old_source;
  END IF;
  RETURN NULL;
END $$;

-- For inheritance trees and trees with a foreign partition, where transition tables do not work.
CREATE OR REPLACE FUNCTION undodb._record_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
/* pinned settings */ AS $$
DECLARE
  operation text := lower(TG_OP COLLATE "C");  -- a Turkish I has no dot in lower case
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
    PERFORM undodb._store(TG_RELID, undodb._checked_layout(TG_RELID, TG_ARGV[0]::uuid, operation, false),
                          operation, old_images, new_images);
  ELSE
    PERFORM undodb._mark_missed(TG_RELID, format('a row of %s is too large to record', TG_RELID::regclass));
  END IF;
  RETURN NULL;
END $$;
