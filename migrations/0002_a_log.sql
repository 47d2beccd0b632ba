-- Schema changes and the rows saved for them leave undodb.changes, which keeps only row changes.
-- They are copied first, while the application goes on writing.

CREATE TYPE undodb.loss AS ENUM ('drop', 'alter');
COMMENT ON TYPE undodb.loss IS 'What a schema change took from a table: its rows, or the values of some columns.';

-- One DDL statement's work. Its id is comparable with those of the row changes around it.
CREATE TABLE undodb.schema_changes (
  action bigint NOT NULL,
  id bigint NOT NULL,
  is_noted boolean NOT NULL DEFAULT false,
  detail jsonb,
  PRIMARY KEY (action, id)
);
ALTER TABLE undodb.schema_changes ALTER id SET DEFAULT
  (date_part('epoch', clock_timestamp()) * 1e9)::bigint + pg_stat_get_xact_tuples_inserted('undodb.schema_changes'::regclass) % 1000;

-- Images of the rows that a schema change took, in batches.
CREATE TABLE undodb.saved_rows (
  action bigint NOT NULL,
  id bigint NOT NULL,
  layout bigint NOT NULL,
  schema_change bigint,  -- NULL, as is loss, until the statement has run
  loss undodb.loss,
  rows int NOT NULL,
  key_columns text[],    -- the table's key at that time, which may be newer than the layout's
  images text[] COLLATE "C",
  PRIMARY KEY (action, id)
);
ALTER TABLE undodb.saved_rows ALTER images SET STATISTICS 0, ALTER id SET DEFAULT
  (date_part('epoch', clock_timestamp()) * 1e9)::bigint + pg_stat_get_xact_tuples_inserted('undodb.saved_rows'::regclass) % 1000;

DO $$
BEGIN
  ALTER TABLE undodb.saved_rows ALTER images SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
  NULL;  -- a server built without lz4 keeps its default
END $$;

CREATE FUNCTION undodb._move_schema_changes() RETURNS void
LANGUAGE sql AS $$
  WITH moved AS (
    DELETE FROM undodb.changes WHERE op NOT IN ('insert', 'update', 'delete', 'truncate') RETURNING *
  ), changes AS (
    INSERT INTO undodb.schema_changes (action, id, is_noted, detail)
    SELECT action, id, op = 'noted', detail FROM moved WHERE op IN ('schema', 'noted')
  )
  INSERT INTO undodb.saved_rows (action, id, layout, schema_change, loss, rows, key_columns, images)
  SELECT action, id, layout, (detail -> 'step')::bigint, op::undodb.loss, rows,
         CASE WHEN detail ? 'key' THEN ARRAY(SELECT jsonb_array_elements_text(detail -> 'key')) END, before
  FROM moved WHERE op IN ('drop', 'alter')
$$;

-- A writer that is inside the old recorder would fail on the new names. So the application is stopped at its own tables,
-- before their triggers, and what it has recorded in the meantime is moved too.
DO $$
DECLARE
  patience text := current_setting('lock_timeout');
  deadline timestamptz := clock_timestamp() + patience::interval;
BEGIN
  IF current_setting('undodb.found_format') <> '1' THEN
    RETURN;
  END IF;
  PERFORM undodb._move_schema_changes();
  LOOP
    BEGIN
      PERFORM undodb._lock_for_triggers(
        ARRAY(SELECT DISTINCT tgrelid FROM pg_trigger WHERE tgfoid = ANY (undodb._recorders())), 'SHARE');
      SET LOCAL lock_timeout = 50;  -- whoever holds these may be waiting for one of those
      LOCK TABLE undodb.actions, undodb.changes, undodb.layouts, undodb.milestones, undodb.reversals, undodb.settings,
                 undodb.approvals, undodb.task_runs, undodb.task_calls, undodb.tool_calls;
      EXIT;
    EXCEPTION WHEN lock_not_available THEN
      IF clock_timestamp() >= deadline THEN
        RAISE lock_not_available USING MESSAGE = 'Other transactions kept using the tables or their history. Nothing was changed. '
                                                 'Try again when any backup or long transaction has ended, or raise lock_timeout.';
      END IF;
    END;
    PERFORM pg_sleep(0.1 + random() * 0.4);
  END LOOP;
  PERFORM set_config('lock_timeout', patience, true), undodb._move_schema_changes();
END $$;
