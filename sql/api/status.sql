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

CREATE OR REPLACE FUNCTION undodb._operator_status() RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT jsonb_build_object(
    'history', (SELECT jsonb_build_object('actions', count(*), 'oldest', min(created_at), 'bytes', undodb._history_file_bytes(),
                                          'max_bytes', undodb._max_history_bytes(), 'is_near_limit', undodb._history_is_near_limit())
                FROM undodb.actions),
    'operators', ARRAY(SELECT name FROM undodb.roles WHERE kind = 'operator' ORDER BY 1),
    'agents', ARRAY(SELECT name FROM undodb.roles WHERE kind = 'agent' ORDER BY 1),
    'exempt', ARRAY(SELECT name FROM undodb.roles WHERE kind = 'exempt' ORDER BY 1),
    'paused', ARRAY(SELECT actor FROM undodb.pauses ORDER BY 1),
    'allowed', ARRAY(SELECT to_jsonb(a) FROM undodb.allowances a ORDER BY kind, name),
    'masked', ARRAY(SELECT undodb._masked_columns() ORDER BY 1)) || undodb._work_status()
$$;

CREATE OR REPLACE FUNCTION undodb.status() RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
  WITH tables AS MATERIALIZED (
    SELECT oid, undodb._table_name(oid) AS name, undodb._why_unprotected(oid) AS reason, undodb._is_providers(oid) AS is_providers
    FROM undodb._user_tables() WHERE NOT undodb._is_repack_table(oid))
  SELECT jsonb_build_object(
    'version', undodb._version(), 'format', undodb._format_version(), 'installer', pg_get_userbyid(undodb._installer()),
    'tracked', ARRAY(SELECT name FROM tables WHERE reason IS NULL ORDER BY 1),
    'agents_only', ARRAY(SELECT name FROM tables WHERE reason IS NULL AND undodb._is_agents_only(oid) ORDER BY 1),
    'unprotected', ARRAY(SELECT jsonb_build_object('table', name, 'reason', reason) FROM tables
                         WHERE reason IS NOT NULL AND NOT is_providers ORDER BY name),
    'provider_tables', ARRAY(SELECT name FROM tables WHERE is_providers ORDER BY 1),
    'event_triggers', undodb._follows_ddl(), 'recorder', CASE WHEN undodb._wants_native() THEN 'native' ELSE 'sql' END,
    'warnings', ARRAY(SELECT undodb._warnings()))
    || CASE WHEN undodb._caller_is_operator() THEN undodb._with_attention(undodb._operator_status()) ELSE '{}' END
$$;
