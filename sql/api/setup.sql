-- The last steps of an install.

-- What any role may call. Each of these either checks its caller or gives nothing away.
CREATE OR REPLACE FUNCTION undodb._is_entry_point(function_name name) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT function_name !~ '^_' OR function_name IN (
    -- called by public functions, views and triggers, or as a table's owner
    '_undo_selection', '_rewind', '_fingerprint', '_deep_fingerprint', '_begin_batches', '_finish_batches', '_reach', '_callers_end_user', '_serves_end_user',
    '_all_args', '_caller_is_operator', '_checked_value', '_exempt_roles', '_fail_rehearsal',
    '_fetched_row', '_fire_deferred', '_is_recorded_session', '_needs_rehearsal', '_place_number',
    '_planned_exempt', '_qualified_image', '_request_status', '_saved_values', '_set_allowance', '_shown_request',
    '_shown_task_actions', '_task_progress', '_undo_handle', '_undo_period', '_write_locked_tables',
    -- called around a schema change
    '_close_concurrent_change', '_close_schema_change', '_open_client_change', '_open_schema_change', '_suspend_concurrent_change',
    '_fetch_all', '_open_past', '_parsed_images', '_require_same_files', '_extend_row_index', '_single_changes',
    -- called by the console and the history command
    '_activity', '_answer_as', '_diff_page', '_handles_reshaping', '_history_of', '_newest_handles', '_outlines',
    '_resolve_effect_as', '_resolve_task_as', '_search_start',
    '_answer_review_as', '_final_calls', '_partial_undos', '_pause_as', '_shown_pauses', '_shown_troubles', '_why_not_recorded',
    -- called by the worker, for its notifications
    '_claim_notifications', '_finish_notifications', '_queue_notifications',
    -- the installer's steps, and the WHEN clause of agents-only tables
    '_change_next_triggers', '_choose_recorder', '_fail_on_busy_tables', '_finish_install', '_is_agents_write', '_plan_install', '_plan_uninstall',
    -- called by the Python package
    '_approved_call', '_begin_plain_write', '_begin_read', '_begin_write',
    '_cover_new', '_describe', '_finish_plain_write', '_finish_read', '_finish_write',
    '_format_version', '_is_fresh', '_prepare_uninstall', '_preview_write', '_rehearse_deferred',
    '_rehearse_undo', '_request_approval', '_spend_approval', '_stale',
    '_traces_of_writes', '_usable_approval', '_version',
    -- called by the Python package, for keys, tools and tasks
    '_adopt_task', '_begin_task', '_claim_effect', '_finish_effect', '_give_up_lapsed', '_hold_lease', '_keep_task',
    '_keyed_outcome', '_note_failed_write', '_own_effect', '_reject_task', '_release_lease', '_request_tool_approval',
    '_restart_effect', '_roll_back_next', '_start_effect', '_tables_meant', '_task_outcome', '_task_report',
    '_ask_about_task', '_reject_reviewed_task')
$$;

-- Starts from nothing, since default privileges may have opened the new objects to anyone.
CREATE OR REPLACE FUNCTION undodb._set_privileges() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  grantees text := (
    SELECT string_agg(DISTINCT grantee::regrole::text, ', ')
    FROM (SELECT relacl FROM pg_class WHERE relnamespace = 'undodb'::regnamespace
          UNION ALL
          SELECT proacl FROM pg_proc WHERE pronamespace = 'undodb'::regnamespace
          UNION ALL
          SELECT nspacl FROM pg_namespace WHERE nspname = 'undodb') objects (acl), aclexplode(acl)
    WHERE grantee NOT IN (0, undodb._installer()));
BEGIN
  EXECUTE format('REVOKE ALL ON ALL TABLES IN SCHEMA undodb FROM %1$s CASCADE;
                  REVOKE ALL ON ALL SEQUENCES IN SCHEMA undodb FROM %1$s CASCADE;
                  REVOKE ALL ON ALL FUNCTIONS IN SCHEMA undodb FROM %1$s CASCADE;
                  REVOKE ALL ON SCHEMA undodb FROM %1$s CASCADE', concat_ws(', ', 'PUBLIC', grantees));
  GRANT USAGE ON SCHEMA undodb TO PUBLIC;
  GRANT SELECT ON undodb.history, undodb.requests, undodb.effects, undodb.tasks TO PUBLIC;
  EXECUTE (SELECT format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', string_agg(oid::regprocedure::text, ', '))
           FROM pg_proc WHERE pronamespace = 'undodb'::regnamespace AND undodb._is_entry_point(proname));
END $$;

-- Why public has no bare undo of ours, or NULL if it has.
CREATE OR REPLACE FUNCTION undodb._why_no_bare_undo() RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE
    WHEN bool_or(is_ours) THEN NULL
    WHEN count(*) > 0 THEN 'public has another function of that name'
    WHEN to_regnamespace('public') IS NULL THEN 'there is no schema public'
    WHEN NOT has_schema_privilege(undodb._installer(), 'public', 'CREATE')
      THEN format('%s may not create functions in public', undodb._installer()::regrole)
    ELSE 'it was dropped, and undodb install brings it back'
  END FROM undodb._bare_undos()
$$;

-- Its body is a string and it is no member of the extension, so DROP SCHEMA public CASCADE takes nothing else.
CREATE OR REPLACE FUNCTION undodb._create_bare_undo() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  handle_type text;
BEGIN
  IF EXISTS (SELECT FROM undodb._bare_undos()) THEN
    RETURN;
  END IF;
  FOREACH handle_type IN ARRAY '{text,uuid}'::text[] LOOP
    EXECUTE format($f$CREATE FUNCTION public.undo(handle %s, on_conflict text DEFAULT 'fail', dry_run boolean DEFAULT false)
                      RETURNS jsonb LANGUAGE sql AS 'SELECT undodb.undo($1, $2, $3)';
                      GRANT EXECUTE ON FUNCTION public.undo(%1$s, text, boolean) TO PUBLIC$f$, handle_type);
  END LOOP;
EXCEPTION WHEN insufficient_privilege OR invalid_schema_name THEN
  NULL;  -- undodb.status() says that it is missing
END $$;

-- The first install covers the given schemas, or all. A later one adds to them.
CREATE OR REPLACE FUNCTION undodb._widen_scope(schemas text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  unknown text := (SELECT min(s) FROM unnest(schemas) s
                   WHERE NOT EXISTS (SELECT FROM pg_namespace WHERE nspname::text = s AND undodb._is_user_schema(nspname)));
BEGIN
  IF unknown IS NOT NULL THEN
    PERFORM undodb._fail('3F000', format('There is no user schema %L. Check its name, or leave out --schema.', unknown));
  END IF;
  INSERT INTO undodb.scopes (schema_name)
  SELECT unnest(schemas) EXCEPT SELECT schema_name FROM undodb.scopes;
  INSERT INTO undodb.scopes (schema_name) SELECT NULL WHERE NOT EXISTS (SELECT FROM undodb.scopes);
END $$;

-- A plan made while pg_trigger is still small would scan it for every table, hence enable_seqscan.
CREATE OR REPLACE FUNCTION undodb._set_up(schemas text[], excluded text[], path name[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off /* pinned settings */ AS $$
DECLARE
  given text;
  qualified text;
BEGIN
  PERFORM undodb._widen_scope(schemas), undodb._fall_back_without_native();
  FOREACH given IN ARRAY excluded LOOP
    qualified := undodb._qualified('table', parse_ident(given), path);
    IF qualified IS NULL THEN
      PERFORM undodb._fail('42P01', format('No single table is named %s. Write it as schema.table.', given));
    END IF;
    PERFORM undodb.untrack(qualified::regclass);
  END LOOP;
  PERFORM undodb._create_bare_undo();
  IF undodb._why_no_bare_undo() IS NOT NULL THEN
    RAISE NOTICE 'The bare undo() is missing: %. Call undodb.undo(handle) instead.', undodb._why_no_bare_undo();
  END IF;
END $$;
