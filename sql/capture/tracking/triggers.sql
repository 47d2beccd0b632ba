-- The recorder's triggers on one table. Their arguments hold the table's id and search path, so both
-- survive a rename and a restore, and vanish with the table.

CREATE OR REPLACE FUNCTION undodb._detach(rel oid, spared_id uuid DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  trigger_name name;
BEGIN
  FOR trigger_name IN
    SELECT tgname FROM pg_trigger
    WHERE tgrelid = rel AND CASE WHEN tgfoid = ANY (undodb._recorders()) THEN undodb._trigger_id(tgargs) IS DISTINCT FROM spared_id END
  LOOP
    PERFORM undodb._own_ddl(format('DROP TRIGGER %I ON %s', trigger_name, rel::regclass));
  END LOOP;
END $$;

-- Whether the action was announced: by the gate, by begin_action, or as an undo.
CREATE OR REPLACE FUNCTION undodb._is_announced(action undodb.actions) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT action.counts_rows OR action.via_gate
$$;

-- The WHEN clause of a table that records only agents. Volatile, to see an action that this statement has begun.
CREATE OR REPLACE FUNCTION undodb._is_agents_write() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
  IF (session_user = ANY (undodb._planned_agents())) IS NOT FALSE THEN
    IF undodb._has_kind(session_user, 'agent') THEN
      RETURN true;
    END IF;
  END IF;
  IF undodb._action_address() IS NULL THEN
    RETURN false;
  END IF;
  RETURN EXISTS (SELECT FROM undodb.actions a
                 WHERE a.ctid = undodb._action_address() AND a.xid = pg_current_xact_id() AND undodb._is_announced(a));
END $$;

-- NULL where every write is recorded, since any WHEN clause costs every statement something.
CREATE OR REPLACE FUNCTION undodb._condition_sql(rel oid, id uuid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN CASE
    WHEN EXISTS (SELECT FROM undodb.agents_only WHERE table_id = id) OR undodb._is_agents_only(rel)
      THEN 'WHEN (undodb._is_agents_write())'
    WHEN EXISTS (SELECT FROM undodb.roles WHERE kind = 'exempt') THEN 'WHEN (undodb._is_recorded_session())' END;
END $$;

-- See undodb._trigger_form. A partition tree needs transition tables, which show a row that moves as one update.
-- A dump creates its partitions as plain tables, and attaches them later.
CREATE OR REPLACE FUNCTION undodb._fitting_form(rel oid, mode text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN mode <> 'statement' OR NOT undodb._wants_native() THEN 'sql'
              WHEN pg_partition_root(rel) IS NULL AND NOT undodb._is_restoring() THEN 'native rows' ELSE 'native statements' END
$$;

-- Dropping a trigger locks out readers, so triggers are replaced in place wherever the new ones have the same names.
CREATE OR REPLACE FUNCTION undodb._keeps_trigger_names(rel oid, mode text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN undodb._recording_mode(rel, '{A,O,R,D}') IS NOT DISTINCT FROM mode
     AND (undodb._trigger_form(rel) = 'native rows') = (undodb._fitting_form(rel, mode) = 'native rows');
END $$;

-- A dump that is being loaded may go on to create triggers under the usual names.
CREATE OR REPLACE FUNCTION undodb._leaves_names_free() RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT undodb._is_restoring() $$;

CREATE OR REPLACE FUNCTION undodb._create_triggers(rel oid, creations text[], enablings text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._own_ddl(format('%s; ALTER TABLE ONLY %s %s', array_to_string(creations, '; '), rel::regclass, array_to_string(enablings, ', ')));
END $$;

CREATE OR REPLACE FUNCTION undodb._attach(rel oid, mode text, table_id uuid, known_path text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  path text := coalesce(known_path, undodb._search_path(rel));
  condition text := undodb._condition_sql(rel, table_id);
  watching text := CASE WHEN pg_relation_filenode(rel) IS NULL THEN 'statement' END;  -- only a partitioned table
  form text := undodb._fitting_form(rel, mode);
  kind text := CASE form WHEN 'native rows' THEN form ELSE mode END;
  suffix text;
  creations text[];
  enablings text[];
BEGIN
  IF undodb._keeps_trigger_names(rel, mode) THEN
    SELECT substr(tgname, length('undodb_truncate') + 1) INTO suffix
    FROM pg_trigger WHERE tgrelid = rel AND tgfoid = 'undodb._record_truncate'::regproc;
  ELSE
    PERFORM undodb._detach(rel);
    suffix := CASE WHEN undodb._leaves_names_free() THEN '_' || left(table_id::text, 8) ELSE '' END;
  END IF;
  SELECT array_agg(format('CREATE OR REPLACE TRIGGER %I %s ON %s %s %s EXECUTE FUNCTION undodb.%I(%L, %L)',
                          name || suffix, event, rel::regclass, scope, CASE WHEN NOT is_native THEN condition END,
                          CASE WHEN is_native THEN '_record_natively' ELSE recorder END, table_id, path)),
         array_agg(format('ENABLE ALWAYS TRIGGER %I', name || suffix))
  INTO creations, enablings
  FROM (VALUES
    ('statement', 'undodb_insert', 'AFTER INSERT', 'REFERENCING NEW TABLE AS new_rows', '_record_insert'),
    ('statement', 'undodb_update', 'AFTER UPDATE', 'REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows',
     '_record_update'),
    ('statement', 'undodb_delete', 'AFTER DELETE', 'REFERENCING OLD TABLE AS old_rows', '_record_delete'),
    ('row', 'undodb_row', 'AFTER INSERT OR UPDATE OR DELETE', 'FOR EACH ROW', '_record_row'),
    ('native rows', 'undodb_row', 'AFTER INSERT OR UPDATE OR DELETE', 'FOR EACH ROW', '_record_row'),
    ('native rows', 'undodb_end', 'AFTER INSERT OR UPDATE OR DELETE', '', '_record_row'),
    (watching, 'undodb_watch_before', 'BEFORE UPDATE', '', '_watch_moves'),
    (watching, 'undodb_watch_after', 'AFTER UPDATE', '', '_watch_moves'),
    (kind, 'undodb_truncate', 'BEFORE TRUNCATE', '', '_record_truncate')
  ) triggers (of_kind, name, event, scope, recorder),
  LATERAL (SELECT form <> 'sql' AND recorder NOT IN ('_watch_moves', '_record_truncate')) chosen (is_native)
  WHERE of_kind = kind;
  PERFORM undodb._create_triggers(rel, creations, enablings);
  -- A partition keeps its clause when it is detached, and so needs its own entry.
  IF undodb._is_agents_only(rel) THEN
    INSERT INTO undodb.agents_only VALUES (_attach.table_id) ON CONFLICT DO NOTHING;
  END IF;
END $$;

-- Writes the tables' triggers anew, for a change of their WHEN clause. The locks also make each session hear of the
-- change before its next write.
CREATE OR REPLACE FUNCTION undodb._reattach(tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  tables := ARRAY(SELECT rel FROM unnest(tables) rel
                  WHERE undodb._recording_mode(rel, '{A,O,R,D}') IS NOT NULL AND undodb._why_untrackable(rel) IS NULL ORDER BY rel);
  PERFORM undodb._lock_for_triggers(tables, 'SHARE ROW EXCLUSIVE');
  PERFORM undodb._refit(rel, undodb._recording_mode(rel, '{A,O,R,D}')) FROM unnest(tables) rel;
END $$;
