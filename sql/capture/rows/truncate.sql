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

-- A cursor over the images of all the table's rows. They are read at once, as the owner, when it is first used.
CREATE OR REPLACE FUNCTION undodb._all_images(rel oid) RETURNS refcursor
LANGUAGE plpgsql AS $$
DECLARE
  source refcursor;
BEGIN
  OPEN source NO SCROLL FOR
  SELECT value FROM undodb._as_owner(rel, format('SELECT 0::pg_catalog.int8, %s FROM ONLY %s t',
                                                 undodb._image_sql(rel, 't'), undodb._table_name(rel)));
  RETURN source;
END $$;

-- The application's own BEFORE TRUNCATE triggers can still write to a table whose rows have been read.
CREATE OR REPLACE FUNCTION undodb._watch_until_truncated(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  before_truncate CONSTANT int := 2 | 32;
BEGIN
  IF EXISTS (SELECT FROM pg_trigger WHERE tgtype & before_truncate = before_truncate
               AND tgfoid <> 'undodb._record_truncate'::regproc AND tgenabled <> 'D') THEN
    PERFORM undodb._open_action();
    PERFORM undodb._start_watching();
    PERFORM set_config('undodb.truncating', concat(current_setting('undodb.truncating', true), undodb._truncation_mark(rel)), true);
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._record_truncate() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
/* pinned settings */ AS $$
DECLARE
  obstacle text := undodb._why_unreadable(TG_RELID);
  layout bigint := undodb._checked_layout(TG_RELID, TG_ARGV[0]::uuid, 'truncate', false);
  source refcursor;
  positions jsonb;
BEGIN
  IF obstacle IS NULL THEN
    BEGIN
      source := undodb._all_images(TG_RELID);
      PERFORM undodb._store_all(TG_RELID, layout, 'truncate', source, NULL);
      CLOSE source;
      SELECT jsonb_object_agg(column_number, undodb._sequence_position(sequence_id)) INTO positions
      FROM undodb._owned_sequences(TG_RELID);
    EXCEPTION WHEN insufficient_privilege OR SQLSTATE 'UDX01' THEN
      obstacle := SQLERRM;
    END;
  END IF;
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._mark_irreversible(format('TRUNCATE of %s cannot be recorded: %s', TG_RELID::regclass, obstacle));
  ELSIF positions IS NOT NULL THEN
    PERFORM undodb._store(TG_RELID, layout, 'truncate', '{}', NULL, jsonb_build_object('sequences', positions));
  END IF;
  IF pg_relation_filenode(TG_RELID) IS NOT NULL THEN  -- a partitioned table has no rows of its own
    PERFORM undodb._watch_until_truncated(TG_RELID);
  END IF;
  RETURN NULL;
END $$;
