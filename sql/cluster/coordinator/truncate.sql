-- The trigger on a sharded table itself, which fires before Citus truncates the shards.

CREATE OR REPLACE FUNCTION undodb._why_shards_unsaved(rel oid) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  total bigint;
BEGIN
  -- A table that becomes one of Citus's local tables loses this trigger. Here, adding it waits for no other connection.
  PERFORM undodb._fit_truncate_triggers(rel);
  SELECT CASE WHEN count(*) = count(bytes) THEN sum(bytes) + coalesce(undodb._statement_count('undodb.truncated_bytes'), 0) END INTO total
  FROM undodb._on_nodes(format('undodb._bytes_to_save(%L)', undodb._table_name(rel))) node (bytes bigint);
  IF total IS NULL THEN
    RETURN 'a shard is new, or this transaction has altered it, or it lacks its trigger until the next undodb install';
  END IF;
  PERFORM undodb._set_statement_count('undodb.truncated_bytes', total);
  RETURN undodb._why_past_saved_size(total);
EXCEPTION WHEN SQLSTATE 'UD008' OR object_in_use THEN
  RETURN SQLERRM;
END $$;

CREATE OR REPLACE FUNCTION undodb._save_truncated(rel oid, table_id uuid) RETURNS record
LANGUAGE plpgsql AS $$
DECLARE
  obstacle text;
BEGIN
  IF NOT undodb._is_sharded(rel) THEN
    RETURN undodb._core_save_truncated(rel, table_id);
  ELSIF undodb._own_group() <> 0 THEN
    PERFORM undodb._store_on_node(0, 'missed', NULL, NULL, 'TRUNCATE is recorded only when it is sent to the coordinator');
    PERFORM undodb._stop_saving_shards();
    RETURN NULL;
  END IF;
  obstacle := coalesce(undodb._why_unreadable(rel), undodb._why_shards_unsaved(rel));
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._truncate_unsaved(rel, obstacle), undodb._stop_saving_shards();
  ELSE
    PERFORM undodb._store(rel, undodb._layout(rel, table_id), 'truncate', '{}', NULL, jsonb_build_object('sequences', positions))
    FROM (SELECT jsonb_object_agg(column_number, undodb._sequence_position(sequence_id)) FROM undodb._owned_sequences(rel)) owned (positions)
    WHERE positions IS NOT NULL;
  END IF;
  RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION undodb._fit_shards(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._commit_in_two_phases();
  PERFORM FROM undodb._on_nodes(format('undodb._fit_truncate_triggers(%L)', undodb._table_name(rel))) node (fitted bigint);
END $$;
