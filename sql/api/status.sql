-- What is protected, and what is not.

CREATE OR REPLACE FUNCTION undodb._why_unprotected(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN CASE
    WHEN undodb._is_recorded(rel) THEN coalesce(undodb._why_untrackable(rel), 'its partition ' || undodb._outsiders_partition(rel)::regclass
      || ' has another owner, so no undo may write to it; give the whole tree one owner', (
      SELECT format('an undo writes as its owner, who may not use its schema; GRANT USAGE ON SCHEMA %s TO %s',
                    relnamespace::regnamespace, relowner::regrole)
      FROM pg_class WHERE oid = rel AND NOT has_schema_privilege(relowner, relnamespace, 'USAGE')))
    WHEN undodb._table_id(rel) IS NULL THEN coalesce(
      undodb._why_untrackable(rel), undodb._why_unwanted(rel), 'it is not tracked yet; run undodb install')
    WHEN undodb._recording_mode(rel) IS NULL THEN 'its triggers have been switched off or dropped; run undodb install'
    ELSE 'its partition or inheritance tree has changed, or is tracked only in part; run undodb install'
  END;
END $$;

CREATE OR REPLACE FUNCTION undodb._warnings() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT 'Event triggers need a superuser, so a new table is not recorded until undodb install runs, or the wrapper writes to it.'
  WHERE NOT undodb._follows_ddl()
  UNION ALL
  SELECT 'Without event triggers, a table or column that another client drops is not saved, and guard_drops has no effect.'
  WHERE NOT undodb._saves_drops()
  UNION ALL
  SELECT 'track_counts is off, so a person is asked about every statement that may write to an unrecorded table.'
  WHERE NOT current_setting('track_counts')::boolean
  UNION ALL
  SELECT format('The bare undo() is missing: %s. Call undodb.undo(handle) instead.', why)
  FROM undodb._why_no_bare_undo() why WHERE why IS NOT NULL
  UNION ALL
  SELECT format('Writes by the exempt role %I are not recorded.', name) FROM undodb.roles WHERE kind = 'exempt'
  UNION ALL
  SELECT format('The agent role %I is not confined: %s. Run: undodb agent add %1$I', name, obstacle)
  FROM undodb.roles, LATERAL (SELECT coalesce(undodb._why_unconfinable(name), (
    SELECT format('it has %s on %s', privilege, rel::regclass) FROM undodb._open_doors(name) LIMIT 1))) found (obstacle)
  WHERE kind = 'agent' AND obstacle IS NOT NULL
  UNION ALL
  SELECT format('The agent role %I may create functions, which others might run. Run: REVOKE CREATE ON %s FROM PUBLIC, %1$I', name, place)
  FROM undodb.roles, undodb._may_create_in(name) place WHERE kind = 'agent' AND place IS NOT NULL
  UNION ALL
  SELECT format('The %s role %I has been dropped or renamed. Remove it, and add it again under any new name.', kind, name)
  FROM undodb.roles WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname::text = name)
  UNION ALL
  SELECT format('The agent role %I cannot log in, and only sessions that log in as it are confined. Run: ALTER ROLE %1$I LOGIN', name)
  FROM undodb.roles JOIN pg_roles ON rolname::text = name WHERE kind = 'agent' AND NOT rolcanlogin
$$;

CREATE OR REPLACE FUNCTION undodb._operator_status() RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT jsonb_build_object(
    'history', (SELECT jsonb_build_object('actions', count(*), 'oldest', min(created_at),
                  'bytes', (SELECT sum(pg_total_relation_size(oid)) FROM pg_class
                            WHERE relnamespace = 'undodb'::regnamespace AND relkind = 'r')) FROM undodb.actions),
    'operators', ARRAY(SELECT name FROM undodb.roles WHERE kind = 'operator' ORDER BY 1),
    'agents', ARRAY(SELECT name FROM undodb.roles WHERE kind = 'agent' ORDER BY 1),
    'exempt', ARRAY(SELECT name FROM undodb.roles WHERE kind = 'exempt' ORDER BY 1),
    'paused', ARRAY(SELECT actor FROM undodb.pauses ORDER BY 1),
    'allowed', ARRAY(SELECT to_jsonb(a) FROM undodb.allowances a ORDER BY kind, name),
    'masked', ARRAY(SELECT undodb._masked_columns() ORDER BY 1)) || undodb._work_status()
$$;

CREATE OR REPLACE FUNCTION undodb.status() RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
  WITH tables AS MATERIALIZED (SELECT undodb._table_name(oid) AS "table", undodb._why_unprotected(oid) AS reason FROM undodb._user_tables())
  SELECT jsonb_build_object(
    'version', undodb._version(), 'format', undodb._format_version(), 'installer', pg_get_userbyid(undodb._installer()),
    'tracked', ARRAY(SELECT "table" FROM tables WHERE reason IS NULL ORDER BY 1),
    'unprotected', ARRAY(SELECT to_jsonb(t) FROM tables t WHERE reason IS NOT NULL ORDER BY "table"),
    'warnings', ARRAY(SELECT undodb._warnings()))
    || CASE WHEN undodb._caller_is_operator() THEN undodb._operator_status() ELSE '{}' END
$$;
