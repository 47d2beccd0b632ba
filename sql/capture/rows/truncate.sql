-- TRUNCATE has no transition table, so its rows are read just before they go.

-- Why the table's rows cannot all be read now, or NULL if they can.
CREATE OR REPLACE FUNCTION undodb._why_unreadable(rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE
    WHEN undodb._keeps_one_snapshot() THEN 'above READ COMMITTED it also removes rows that the transaction cannot see'
    WHEN NOT undodb._can_act_as_owner(rel) THEN 'undodb''s installer lacks the rights of the table''s owner'
    WHEN c.relkind = 'p' AND EXISTS (SELECT FROM undodb._with_partitions(rel) part WHERE NOT undodb._is_recorded(part))
      THEN 'one of its partitions is not recorded'
  END
  FROM pg_class c WHERE c.oid = rel
$$;

-- Whether planning a plain scan of the table could run code of its owner's, or a policy could hide rows.
CREATE OR REPLACE FUNCTION undodb._scan_needs_owner(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT relrowsecurity OR NOT has_table_privilege(oid, 'SELECT') OR NOT has_schema_privilege(relnamespace, 'USAGE')
          FROM pg_class WHERE oid = rel)
      OR EXISTS (SELECT FROM pg_index WHERE indrelid = rel AND (indexprs IS NOT NULL OR indpred IS NOT NULL))
      OR EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = rel AND stxexprs IS NOT NULL)
      OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = rel AND attgenerated = 'v');
END $$;

-- A cursor over the images of all the rows of a table that is locked. As the owner they are read at once, into a
-- temporary file, and at a cost that grows with the locks held. So that is done only where it matters.
CREATE OR REPLACE FUNCTION undodb._all_images(rel oid) RETURNS refcursor
LANGUAGE plpgsql SET constraint_exclusion = off AS $$
DECLARE
  images text := format('%s FROM ONLY %s t', undodb._image_sql(rel, 't'), undodb._table_name(rel));
  source refcursor;
BEGIN
  IF undodb._scan_needs_owner(rel) THEN
    OPEN source NO SCROLL FOR SELECT value FROM undodb._as_owner(rel, 'SELECT 0::pg_catalog.int8, ' || images);
  ELSE
    OPEN source NO SCROLL FOR EXECUTE 'SELECT ' || images;
  END IF;
  RETURN source;
END $$;

-- A count that one statement's triggers share. A client that sets it can only spoil its own handle.
CREATE OR REPLACE FUNCTION undodb._statement_count(setting text) RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT substring(current_setting(setting, true) FROM '^' || extract(epoch FROM statement_timestamp()) || ' ([0-9]{1,18})$')::bigint
$$;

CREATE OR REPLACE FUNCTION undodb._set_statement_count(setting text, value bigint) RETURNS void
LANGUAGE sql AS $$
  SELECT set_config(setting, extract(epoch FROM statement_timestamp()) || ' ' || value, true)
$$;

-- Why the table is too large to save beside those that the statement has saved already, or NULL. A parent's trigger
-- fires first, and rules for all its partitions.
CREATE OR REPLACE FUNCTION undodb._why_too_large(rel oid) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  limit_text text := undodb._policy('max_saved_size');
  bytes bigint := (SELECT coalesce(sum(pg_table_size(part)) FILTER (WHERE pg_relation_size(part) > 0), 0)
                   FROM undodb._with_partitions(rel) part);
  total bigint := bytes + coalesce(undodb._statement_count('undodb.truncated_bytes'), 0);
  is_too_large boolean := bytes > 0 AND total > pg_size_bytes(limit_text);
  is_parent boolean := pg_relation_filenode(rel) IS NULL;
BEGIN
  PERFORM undodb._set_statement_count('undodb.truncated_bytes', total) WHERE is_too_large = is_parent;
  RETURN CASE WHEN is_too_large THEN format('the statement''s tables take more than max_saved_size, which is %s', limit_text) END;
END $$;

-- The application's own BEFORE TRUNCATE triggers can still write to a table whose rows have been read. Looking for
-- them reads all of pg_trigger, so it is done once for a statement that finds none.
CREATE OR REPLACE FUNCTION undodb._has_truncate_triggers() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  before_truncate CONSTANT int := 2 | 32;
  -- Moves when this session changes a trigger, as a script may between two TRUNCATEs.
  trigger_writes bigint := (SELECT sum(n) FROM unnest(undodb._write_counts('pg_trigger'::regclass)) n);
BEGIN
  IF undodb._statement_count('undodb.no_truncate_triggers') = trigger_writes AND current_setting('track_counts')::boolean THEN
    RETURN false;
  ELSIF EXISTS (SELECT FROM pg_trigger WHERE tgtype & before_truncate = before_truncate AND tgenabled <> 'D'
                  AND tgfoid NOT IN ('undodb._record_truncate'::regproc, 'undodb._forget_plans'::regproc)) THEN
    RETURN true;
  END IF;
  PERFORM undodb._set_statement_count('undodb.no_truncate_triggers', trigger_writes);
  RETURN false;
END $$;

CREATE OR REPLACE FUNCTION undodb._watch_until_truncated(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._has_truncate_triggers() THEN
    PERFORM undodb._open_action();
    PERFORM undodb._start_watching();
    PERFORM set_config('undodb.truncating', concat(current_setting('undodb.truncating', true), undodb._truncation_mark(rel)), true);
  END IF;
END $$;

-- The gate asks a person instead of refusing. One reason is enough for a whole tree.
CREATE OR REPLACE FUNCTION undodb._truncate_unsaved(rel oid, obstacle text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  reason text := format('TRUNCATE of %s cannot be recorded: %s', coalesce(pg_partition_root(rel), rel::regclass), obstacle);
BEGIN
  IF undodb._policy('guard_drops') = 'on' AND undodb._follows_ddl() AND NOT (undodb._open_action()).via_gate THEN
    PERFORM undodb._fail('UD005', format('guard_drops is on, and %s. Nothing was removed. An operator can run: '
                                         'undodb policy guard_drops off', reason));
  END IF;
  PERFORM undodb._mark_missed(rel, reason);
END $$;

-- Returns NULL, for the trigger to return.
CREATE OR REPLACE FUNCTION undodb._save_truncated(rel oid, table_id uuid) RETURNS record
LANGUAGE plpgsql AS $$
DECLARE
  obstacle text := coalesce(undodb._why_unreadable(rel), undodb._why_too_large(rel));
  layout bigint := undodb._checked_layout(rel, table_id, 'truncate', false);
  source refcursor;
  positions jsonb;
BEGIN
  IF obstacle IS NULL THEN
    BEGIN
      IF pg_relation_size(rel) > 0 THEN
        source := undodb._all_images(rel);
        PERFORM undodb._store_all(rel, layout, 'truncate', source, NULL);
        CLOSE source;
      END IF;
      SELECT jsonb_object_agg(column_number, undodb._sequence_position(sequence_id)) INTO positions
      FROM undodb._owned_sequences(rel);
    EXCEPTION WHEN insufficient_privilege OR SQLSTATE 'UDX01' THEN
      obstacle := SQLERRM;
    END;
  END IF;
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._truncate_unsaved(rel, obstacle);
  ELSIF positions IS NOT NULL THEN
    PERFORM undodb._store(rel, layout, 'truncate', '{}', NULL, jsonb_build_object('sequences', positions));
  END IF;
  IF pg_relation_filenode(rel) IS NOT NULL THEN  -- a partitioned table has no rows of its own
    PERFORM undodb._watch_until_truncated(rel);
  END IF;
  RETURN NULL;
END $$;

-- PL/pgSQL keeps a trigger's plans for each table apart, and emptying any table walks all the plans that are kept. So
-- this has just one.
CREATE OR REPLACE FUNCTION undodb._record_truncate() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan /* pinned settings */ AS $$
BEGIN
  RETURN undodb._save_truncated(TG_RELID, TG_ARGV[0]::uuid);
END $$;
