-- The warnings of undodb.status(). Each names its way out.

CREATE OR REPLACE FUNCTION undodb._event_trigger_warnings() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN undodb._event_triggers_are_wanted()
              THEN 'Event triggers are missing (they take a superuser, or a provider''s admin role)'
              ELSE 'Event triggers are switched off (undodb event-triggers on brings them back)' END
         || ', so a new table is not recorded until undodb install runs, or the wrapper writes to it.'
  WHERE NOT undodb._follows_ddl()
  UNION ALL
  SELECT 'Without event triggers, a table or column that another client drops is not saved, and guard_drops has no effect.'
  WHERE NOT undodb._follows_ddl()
  UNION ALL
  SELECT format('The schema has drifted, and these changes were not saved: %s%s. Run undodb install to accept it as it is.',
                array_to_string(drift[:10], '; '), '; and ' || nullif(greatest(cardinality(drift) - 10, 0), 0) || ' more')
  FROM (SELECT ARRAY(SELECT undodb._drift()) OFFSET 0) found (drift) WHERE drift <> '{}'
  UNION ALL
  SELECT format('supautils skips event triggers for superusers and its reserved roles: %s. What they drop is not saved or guarded, '
                'and their new tables are not recorded until undodb install runs.', string_agg(quote_ident(rolname), ', ' ORDER BY rolname))
  FROM pg_roles WHERE undodb._follows_ddl() AND undodb._skips_event_triggers(rolname) HAVING count(*) > 0
$$;

-- Where a setting that limits statements is on: for roles, for the database, or in the server's configuration.
CREATE OR REPLACE FUNCTION undodb._limited_by(setting_name text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT string_agg(DISTINCT place, ', ' ORDER BY place) FROM (
    SELECT split_part(entry, '=', 2), CASE setrole WHEN 0 THEN 'the database' ELSE setrole::regrole::text END
    FROM pg_db_role_setting, unnest(setconfig) entry
    WHERE split_part(entry, '=', 1) = setting_name AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    UNION ALL
    SELECT setting, CASE WHEN source IN ('client', 'session') THEN 'this session' ELSE 'the server' END
    FROM pg_settings WHERE name = setting_name AND source NOT IN ('database', 'user', 'database user')
  ) limits (value, place)
  WHERE value !~ CASE setting_name WHEN 'temp_file_limit' THEN '^-1' ELSE '^0+[^0-9.]*$' END
$$;

CREATE OR REPLACE FUNCTION undodb._limit_warnings() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT format('%s is set for %s, and %s. If a large write now fails, raise it for that job, write in batches, '
                'or use undodb exempt or undodb track --agents-only.', name, places, cost)
  FROM (VALUES ('statement_timeout', 'recording counts against it, as does saving rows before a TRUNCATE or a drop'),
               ('temp_file_limit', 'a large write counts against it, since Postgres keeps its rows in temporary files for the recorder')
       ) known (name, cost), undodb._limited_by(name) places
  WHERE places IS NOT NULL
  UNION ALL
  SELECT format('The history holds about %s, and max_history_size is %s. Past that, undodb purge drops the oldest expired actions '
                'early. Raise the limit, shorten retention, or use undodb track --agents-only on hot tables.',
                pg_size_pretty(undodb._history_bytes()), undodb._policy('max_history_size'))
  WHERE undodb._history_is_near_limit()
  UNION ALL
  SELECT format('The history takes %s, and has no limit. Set one: undodb policy max_history_size SIZE', pg_size_pretty(bytes))
  FROM undodb._history_file_bytes() bytes WHERE undodb._max_history_bytes() IS NULL AND bytes > pg_size_bytes('10 GB')
$$;

CREATE OR REPLACE FUNCTION undodb._role_warnings() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT format('Writes by the exempt role %I are not recorded.', name) FROM undodb.roles WHERE kind = 'exempt'
  UNION ALL
  SELECT warning FROM undodb.roles, unnest(ARRAY[
    format('The agent role %I is not confined: ', name) || coalesce(
      undodb._why_unconfinable(name) || format('. Take that away, then run: undodb agent add %I', name), undodb._why_unconfined(name)),
    undodb._providers_doors_warning(name)]) warning
  WHERE kind = 'agent' AND warning IS NOT NULL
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

CREATE OR REPLACE FUNCTION undodb._warnings() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb._event_trigger_warnings()
  UNION ALL
  SELECT 'track_counts is off, so a person is asked about every statement that may write to an unrecorded table.'
  WHERE NOT current_setting('track_counts')::boolean
  UNION ALL
  SELECT format('The bare undo() is missing: %s. Call undodb.undo(handle) instead.', why)
  FROM undodb._why_no_bare_undo() why WHERE why IS NOT NULL
  UNION ALL
  SELECT * FROM undodb._recorder_warnings()
  UNION ALL
  SELECT * FROM undodb._role_warnings()
  UNION ALL
  SELECT * FROM undodb._limit_warnings()
$$;
