-- What a call did that no trigger recorded. How hard to look is the gate's choice:
--   named    only at the unrecorded tables that the statement is known to reach
--   locks    also at every table that the transaction has locked for writing
--   all      also at the catalog and at undodb's own tables, for code that builds its SQL as it runs
--   catalog  the same, with a digest of the catalog that tells lasting objects from temporary ones

-- Under one snapshot the gate may have read an old catalog, so its word that all is known is not taken.
CREATE OR REPLACE FUNCTION undodb._probe(options jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN options ? 'is_undo' THEN NULL
              WHEN undodb._keeps_one_snapshot() AND coalesce(options ->> 'probe', 'named') = 'named' THEN 'locks'
              ELSE options ->> 'probe' END
$$;

CREATE OR REPLACE FUNCTION undodb._catalog_digest() RETURNS text
LANGUAGE sql AS $$
  WITH schemas AS (SELECT oid, xmin FROM pg_namespace WHERE nspname !~ '^pg_(toast|temp_)'),
  lasting AS MATERIALIZED (SELECT * FROM pg_class WHERE oid >= 16384 AND relnamespace IN (SELECT oid FROM schemas))
  SELECT sum(hashtextextended(part, 0))::text FROM (
    -- TRUNCATE gives a table a new file, which matters only if its rows went unrecorded.
    SELECT (oid, relname, relnamespace, relowner, relacl, relpersistence, reloptions, relrowsecurity,
            relforcerowsecurity, relreplident, relispartition,
            CASE WHEN relkind <> 'i' AND undodb._table_id(oid) IS NULL AND NOT undodb._is_allowed_table(oid)
                   THEN relfilenode END)::text
    FROM lasting
    UNION ALL SELECT (oid, xmin)::text FROM schemas
    UNION ALL SELECT (attrelid, attnum, xmin)::text FROM pg_attribute WHERE attrelid IN (SELECT oid FROM lasting)
    UNION ALL SELECT (oid, xmin)::text FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM lasting)
    UNION ALL SELECT (indexrelid, xmin)::text FROM pg_index WHERE indrelid IN (SELECT oid FROM lasting)
    UNION ALL SELECT (seqrelid, xmin)::text FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM lasting)
    UNION ALL SELECT (oid, xmin)::text FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM lasting)
    UNION ALL SELECT (oid, xmin)::text FROM pg_constraint WHERE connamespace IN (SELECT oid FROM schemas)
    UNION ALL SELECT (oid, xmin)::text FROM pg_type WHERE typnamespace IN (SELECT oid FROM schemas)
    UNION ALL SELECT (oid, xmin)::text FROM pg_proc WHERE oid >= 16384) parts (part)
$$;

CREATE OR REPLACE FUNCTION undodb._take_reading(probe text, named oid[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  tables oid[] := named;
BEGIN
  IF probe <> 'named' THEN
    tables := tables || ARRAY(SELECT undodb._write_locked_tables());
  END IF;
  IF probe IN ('all', 'catalog') THEN
    tables := tables || ARRAY(SELECT oid FROM pg_class WHERE relkind = 'r' AND undodb._write_counts(oid) <> '{0,0,0}');
  END IF;
  RETURN jsonb_build_object('counts', undodb._read_counters(tables),
                            'files', (SELECT jsonb_object_agg(rel, pg_relation_filenode(rel)) FROM unnest(named) rel),
                            'replication_role', current_setting('session_replication_role'),
                            'digest', CASE WHEN probe = 'catalog' THEN undodb._catalog_digest() END);
END $$;

-- The unrecorded tables that were written since the reading, with NULL where the rows cannot be counted.
CREATE OR REPLACE FUNCTION undodb._unrecorded_writes(reading jsonb, probe text, named oid[])
RETURNS TABLE (relid oid, counts bigint[])
LANGUAGE plpgsql AS $$
DECLARE
  is_counting boolean := current_setting('track_counts');
  tables oid[] := CASE WHEN probe = 'named' AND is_counting THEN named
                       ELSE named || ARRAY(SELECT undodb._write_locked_tables()) END;
BEGIN
  RETURN QUERY
  WITH written AS MATERIALIZED (
    SELECT c.oid, CASE WHEN is_uncounted IS NOT TRUE THEN moved.counts END AS counts
    FROM (SELECT DISTINCT unnest(tables)) candidates (rel) JOIN pg_class c ON c.oid = rel
    LEFT JOIN undodb._written_since(reading -> 'counts', ARRAY(SELECT DISTINCT unnest(tables))) moved
      ON moved.relid = rel,
    LATERAL (SELECT CASE WHEN c.relkind = 'f' THEN NOT reading -> 'counts' ? rel::text
                         WHEN NOT is_counting THEN rel IN (SELECT undodb._write_locked_tables())
                         ELSE reading -> 'files' ->> rel::text <> pg_relation_filenode(rel)::text
                    END) known (is_uncounted)
    WHERE c.relkind IN ('r', 'f') AND c.relpersistence <> 't' AND c.oid >= 16384
      AND c.relnamespace <> 'undodb'::regnamespace AND (moved.relid IS NOT NULL OR is_uncounted))
  SELECT w.oid, w.counts FROM written w WHERE NOT undodb._is_recorded(w.oid) AND NOT undodb._is_allowed_table(w.oid);
END $$;

CREATE OR REPLACE FUNCTION undodb._written_in(schema_name regnamespace, reading jsonb)
RETURNS TABLE (table_name name, is_shared boolean, counts bigint[])
LANGUAGE sql AS $$
  SELECT relname, relisshared, counts FROM undodb._written_since(reading -> 'counts', ARRAY(
    SELECT oid FROM pg_class WHERE relnamespace = schema_name AND relkind = 'r')) w JOIN pg_class ON oid = w.relid
  WHERE relname NOT IN ('pg_depend', 'pg_shdepend', 'pg_statistic', 'pg_statistic_ext_data')
$$;

-- Raises UDX04 if only a digest can tell, so that the gate tries again with one. Where the call has DDL of its own and
-- event triggers record it, only what they never hear of counts.
CREATE OR REPLACE FUNCTION undodb._changed_the_catalog(reading jsonb, is_recorded boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  digested constant name[]
    := '{pg_class,pg_namespace,pg_attribute,pg_attrdef,pg_index,pg_sequence,pg_rewrite,pg_constraint,pg_type,pg_proc}';
  moved name[] := ARRAY(SELECT table_name FROM undodb._written_in('pg_catalog', reading)
                        WHERE NOT is_recorded OR is_shared OR table_name ~ '^pg_(largeobject|event_trigger)');
BEGIN
  IF NOT moved <@ digested THEN
    RETURN true;
  ELSIF moved = '{}' THEN
    RETURN false;
  ELSIF reading ->> 'digest' IS NULL THEN
    RAISE SQLSTATE 'UDX04'
      USING MESSAGE = 'The statement wrote to the catalog, so undodb judges it again more closely.';
  END IF;
  RETURN undodb._catalog_digest() <> reading ->> 'digest';
END $$;

-- The recorder only adds to the history, and updates its own action. Recording a schema change and rehearsing its undo
-- write to more, though never to what an operator has set.
CREATE OR REPLACE FUNCTION undodb._require_history_intact(reading jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (
    SELECT FROM undodb._written_in('undodb', reading)
    WHERE CASE WHEN table_name = 'changes' THEN counts[2] + counts[3] > 0
               WHEN table_name IN ('settings', 'roles', 'pauses', 'allowances', 'approvals', 'scopes') THEN true
               WHEN table_name = 'actions' AND counts[1] + counts[3] = 0 THEN false
               WHEN table_name IN ('layouts', 'table_events', 'large_values', 'large_value_reuses') AND counts[2] + counts[3] = 0 THEN false
               ELSE NOT EXISTS (SELECT FROM undodb._written_in('pg_catalog', reading)) END) THEN
    PERFORM undodb._fail(
      'UD005', 'The call wrote to undodb''s own tables, which this connection may not do. Ask an operator to do it.');
  END IF;
END $$;

-- Whether the counters saw a write that a statement reported. One to a view, or through a rule, may land in any table.
CREATE OR REPLACE FUNCTION undodb._was_seen(rel oid, reading jsonb, action undodb.actions) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF (SELECT NOT relhasrules FROM pg_class WHERE oid = rel) THEN
    RETURN NOT current_setting('track_counts')::boolean  -- it is then held for its lock
        OR EXISTS (SELECT FROM undodb._written_since(reading -> 'counts', ARRAY(SELECT undodb._family(rel))));
  END IF;
  RETURN action.row_counts IS NOT NULL OR EXISTS (
    SELECT FROM undodb._written_since(reading -> 'counts', ARRAY(SELECT undodb._write_locked_tables())) JOIN pg_class c ON c.oid = relid
    WHERE c.oid >= 16384 AND relkind = 'r' AND relnamespace <> 'undodb'::regnamespace AND NOT undodb._is_recorded(c.oid));
END $$;

-- {reasons, unrecorded: table name -> counts, is_counted}, or NULL if nothing went unrecorded.
CREATE OR REPLACE FUNCTION undodb._unseen(reading jsonb, options jsonb, action undodb.actions) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  probe text := undodb._probe(options);
  claim oid;
  reasons text[];
  unrecorded jsonb;
  is_counted boolean;
BEGIN
  IF current_setting('session_replication_role') = 'replica' AND reading ->> 'replication_role' <> 'replica' THEN
    PERFORM undodb._fail('UD005', 'The call sets session_replication_role, which switches off triggers and foreign keys. '
                                  'Nothing was changed. Leave it as it is.');
  END IF;
  SELECT array_agg(format('it changes rows of %s, which is not recorded', relid::regclass) ORDER BY relid),
         jsonb_object_agg(relid::regclass::text, counts) FILTER (WHERE counts IS NOT NULL), bool_and(counts IS NOT NULL)
  INTO reasons, unrecorded, is_counted FROM undodb._unrecorded_writes(reading, probe, (options ->> 'named')::oid[]);
  FOREACH claim IN ARRAY coalesce((options ->> 'claimed')::oid[], '{}') LOOP
    IF NOT undodb._was_seen(claim, reading, action) THEN
      reasons := reasons || format('it reports changing rows of %s, and undodb cannot see where they are kept', claim::regclass);
      is_counted := false;
    END IF;
  END LOOP;
  IF probe IN ('all', 'catalog') THEN
    PERFORM undodb._require_history_intact(reading);
    IF NOT current_setting('track_counts')::boolean THEN
      reasons := reasons
        || 'it runs code that builds its SQL, and with track_counts off its effects cannot be seen'::text;
    ELSIF undodb._changed_the_catalog(reading, options ? 'ddl_on' AND undodb._saves_drops()) THEN
      reasons := reasons || 'the code that it runs changes the schema, or something else that is not recorded'::text;
    END IF;
  END IF;
  RETURN CASE WHEN reasons IS NOT NULL THEN jsonb_build_object(
    'reasons', reasons, 'unrecorded', coalesce(unrecorded, '{}'), 'is_counted', is_counted IS NOT FALSE) END;
END $$;
