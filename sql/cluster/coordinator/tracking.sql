-- Tracking sharded tables. Citus passes their triggers on to the shards, one command at a time.

CREATE OR REPLACE FUNCTION undodb._keeper_of_rows(rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN NOT undodb._is_sharded(rel) THEN nullif(undodb._core_keeper_of_rows(rel), 'Citus') END
$$;

CREATE OR REPLACE FUNCTION undodb._why_untrackable(rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT coalesce(undodb._core_why_untrackable(rel), undodb._why_shards_unsupported(rel))
$$;

CREATE OR REPLACE FUNCTION undodb._is_recorded(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN undodb._core_is_recorded(rel) AND undodb._why_shards_unsupported(rel) IS NULL;
END $$;

-- The shards on the coordinator have the table's id too, and one of them may once have been the table.
CREATE OR REPLACE FUNCTION undodb._find_table(table_id uuid, last_known oid DEFAULT NULL) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF undodb._table_id(last_known) = table_id AND NOT undodb._is_shard(last_known) THEN
    RETURN last_known;
  END IF;
  RETURN (SELECT min(tgrelid) FROM pg_trigger
          WHERE tgfoid = 'undodb._record_truncate'::regproc AND substr(tgargs, 1, 36) = table_id::text::bytea
            AND NOT undodb._is_shard(tgrelid)
          HAVING count(*) = 1);
END $$;

-- Citus refuses to distribute a table that has triggers, unless this is on. The install sets it for new sessions.
CREATE OR REPLACE FUNCTION undodb._allow_triggers_on_shards() RETURNS text
LANGUAGE sql AS $$ SELECT set_config('citus.enable_unsafe_triggers', 'on', false) $$;

-- Citus sometimes makes a table anew, and then gives it the old one's triggers.
CREATE OR REPLACE FUNCTION undodb._leaves_names_free() RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT true $$;

CREATE OR REPLACE FUNCTION undodb._create_triggers(rel oid, creations text[], enablings text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._allow_triggers_on_shards();
  IF NOT undodb._is_sharded(rel) THEN
    PERFORM undodb._core_create_triggers(rel, creations, enablings);
    RETURN;
  END IF;
  PERFORM undodb._keep_to_one_connection();
  PERFORM undodb._own_ddl(creation) FROM unnest(creations) creation;
  PERFORM undodb._own_ddl(format('ALTER TABLE ONLY %s %s', rel::regclass, enabling)) FROM unnest(enablings) enabling;
  PERFORM undodb._fit_shards(rel);
END $$;

-- The install script, which may exclude a table, has switched propagation off.
CREATE OR REPLACE FUNCTION undodb._detach(rel oid, spared_id uuid DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET citus.enable_ddl_propagation = on AS $$
DECLARE
  has_shard_triggers boolean := undodb._is_sharded(rel) AND undodb._table_id(rel) IS NOT NULL AND spared_id IS NULL;
BEGIN
  PERFORM undodb._keep_to_one_connection() WHERE has_shard_triggers;
  PERFORM undodb._core_detach(rel, spared_id);
  PERFORM undodb._fit_shards(rel) WHERE has_shard_triggers;
END $$;

-- When Citus gives a new table the old one's triggers, they take over, as a dump's do.
CREATE OR REPLACE FUNCTION undodb._after_trigger() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._detach(t.tgrelid, undodb._trigger_id(t.tgargs))
  FROM pg_event_trigger_ddl_commands() d JOIN pg_trigger t ON t.oid = d.objid
  WHERE d.classid = 'pg_trigger'::regclass AND t.tgfoid = ANY (undodb._recorders())
    AND current_setting('undodb.own_ddl', true) IS DISTINCT FROM 'on' AND NOT undodb._is_shard(t.tgrelid);
END $$;

-- Citus sends DISABLE TRIGGER to the shards only after the event triggers have run, so it cannot be taken back here.
CREATE OR REPLACE FUNCTION undodb._keep_recording(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT undodb._is_sharded(rel) THEN
    PERFORM undodb._core_keep_recording(rel);
  ELSIF undodb._table_id(rel) IS NOT NULL AND undodb._recording_mode(rel, '{A}') IS NULL THEN
    PERFORM undodb._note_gap(rel);
  END IF;
END $$;

-- To change how a table is distributed, Citus builds a copy named after it, and then gives the copy its name and triggers.
-- Meanwhile it has this setting off.
CREATE OR REPLACE FUNCTION undodb._is_citus_copy(rel oid) RETURNS boolean
LANGUAGE sql AS $$
  SELECT NOT current_setting('citus.enable_local_reference_table_foreign_keys')::boolean
     AND (undodb._is_sharded(rel) AND undodb._table_id(rel) IS NULL OR EXISTS (
    SELECT FROM pg_class copy JOIN pg_class original ON original.relnamespace = copy.relnamespace
    WHERE copy.oid = rel AND original.oid IN (SELECT undodb._write_locked_tables()) AND original.oid <> rel AND original.relkind = copy.relkind
      AND starts_with(original.relname, substring(copy.relname FROM '^(.*)_[0-9]{5,10}$'))))
$$;

-- Whether Citus is in the middle of giving the table its triggers.
CREATE OR REPLACE FUNCTION undodb._is_getting_triggers(rel oid) RETURNS boolean
LANGUAGE sql AS $$
  SELECT undodb._recording_mode(rel, '{A,O,R,D}') IS NULL AND EXISTS (
    SELECT FROM pg_trigger WHERE tgrelid = rel AND CASE WHEN tgfoid = ANY (undodb._recorders()) THEN undodb._is_own_row(xmin) END)
$$;

CREATE OR REPLACE FUNCTION undodb._follow_table_harmlessly(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT (undodb._serves_another_node() OR undodb._is_shard(rel) OR undodb._is_citus_copy(rel) OR undodb._is_getting_triggers(rel)) THEN
    PERFORM undodb._core_follow_table_harmlessly(rel);
  END IF;
END $$;
