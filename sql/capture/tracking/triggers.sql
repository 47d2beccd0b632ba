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
    EXECUTE format('DROP TRIGGER %I ON %s', trigger_name, rel::regclass);
  END LOOP;
END $$;

-- NULL while no role is exempt, since any WHEN clause costs every statement something.
CREATE OR REPLACE FUNCTION undodb._exemption_sql() RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT 'WHEN (undodb._is_recorded_session())' WHERE EXISTS (SELECT FROM undodb.roles WHERE kind = 'exempt')
$$;

CREATE OR REPLACE FUNCTION undodb._attach(rel oid, mode text, table_id uuid, known_path text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  path text := coalesce(known_path, undodb._search_path(rel));
  exemption text := undodb._exemption_sql();
  suffix text;
  creations text;
  enablings text;
BEGIN
  -- Dropping a trigger locks out readers, so triggers of the right kind are replaced in place.
  IF undodb._recording_mode(rel, '{A,O,R,D}') = mode THEN
    SELECT substr(tgname, length('undodb_truncate') + 1) INTO suffix
    FROM pg_trigger WHERE tgrelid = rel AND tgfoid = 'undodb._record_truncate'::regproc;
  ELSE
    PERFORM undodb._detach(rel);
    -- A dump that is being loaded may go on to create triggers under the usual names.
    suffix := CASE WHEN undodb._is_restoring() THEN '_' || left(table_id::text, 8) ELSE '' END;
  END IF;
  SELECT string_agg(format('CREATE OR REPLACE TRIGGER %I %s ON %s %s %s EXECUTE FUNCTION undodb.%I(%L, %L);',
                           name || suffix, event, rel::regclass, scope, exemption, recorder, table_id, path), ' '),
         string_agg(format('ENABLE ALWAYS TRIGGER %I', name || suffix), ', ')
  INTO creations, enablings
  FROM (VALUES
    ('statement', 'undodb_insert', 'AFTER INSERT', 'REFERENCING NEW TABLE AS new_rows', '_record_insert'),
    ('statement', 'undodb_update', 'AFTER UPDATE', 'REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows',
     '_record_update'),
    ('statement', 'undodb_delete', 'AFTER DELETE', 'REFERENCING OLD TABLE AS old_rows', '_record_delete'),
    ('row', 'undodb_row', 'AFTER INSERT OR UPDATE OR DELETE', 'FOR EACH ROW', '_record_row'),
    (mode, 'undodb_truncate', 'BEFORE TRUNCATE', '', '_record_truncate')
  ) triggers (in_mode, name, event, scope, recorder) WHERE in_mode = mode;
  PERFORM undodb._own_ddl(format('%s ALTER TABLE ONLY %s %s', creations, rel::regclass, enablings));
END $$;
