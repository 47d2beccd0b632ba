-- Reading and changing the policy.

CREATE OR REPLACE FUNCTION undodb.policy() RETURNS TABLE (name text, value text, meaning text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT name, undodb._policy(name), meaning
  FROM (VALUES
    ('undo_window', 'how long the maker of a new action may undo it'),
    ('retention', 'how long history is kept before purge drops it'),
    ('max_rows', 'rows that one transaction or task of an agent may delete or overwrite unasked'),
    ('dry_run', 'two_pass rehearses a destructive statement first; single_pass judges the run itself'),
    ('approval_window', 'how long a request or a review may be answered, and then how long an approval may be used'),
    ('review_hold', 'how long the held effects of a task still wait after a person has kept it'),
    ('lock_wait', 'how long an undo keeps trying for its locks'),
    ('max_saved_size', 'the size of the tables that one schema change or TRUNCATE may copy into the history'),
    ('max_history_size', 'the size past which purge drops expired actions early; status warns at 80% of it'),
    ('recorder', 'sql works everywhere; native is faster, and needs a module on the server'),
    ('guard_drops', 'on refuses, from any client, a drop that could not be undone'),
    ('end_user_setting', 'the setting that names the end user: a name, or JSON claims with a sub'),
    ('end_users_may_undo', 'on lets the end users behind one login list and undo their own actions'),
    ('lease', 'how long a task or a tool call may go without a sign of life before a worker takes it over'),
    ('max_attempts', 'how often a held effect or a compensation is tried before it is left to a person')
  ) known (name, meaning)
$$;

-- The value in the form that is stored, or NULL if the setting cannot take it.
CREATE OR REPLACE FUNCTION undodb._policy_value(setting text, wanted text) RETURNS text
LANGUAGE plpgsql STABLE SET IntervalStyle = postgres AS $$
BEGIN
  IF setting IN ('guard_drops', 'end_users_may_undo') THEN
    RETURN CASE WHEN wanted::boolean THEN 'on' WHEN NOT wanted::boolean THEN 'off' END;
  END IF;
  RETURN CASE setting
    WHEN 'max_rows' THEN CASE WHEN wanted::bigint >= 0 THEN wanted::bigint::text END
    WHEN 'max_attempts' THEN CASE WHEN wanted::int >= 1 THEN wanted::int::text END
    WHEN 'dry_run' THEN CASE WHEN wanted IN ('two_pass', 'single_pass') THEN wanted END
    WHEN 'recorder' THEN CASE WHEN lower(wanted) IN ('sql', 'native') THEN lower(wanted) END
    -- A custom setting only, since the history would show the value of one of the server's own.
    WHEN 'end_user_setting' THEN CASE WHEN wanted ~ '^[[:alpha:]_][[:alnum:]_$]*([.][[:alpha:]_][[:alnum:]_$]*)+$'
                                       AND NOT EXISTS (SELECT FROM pg_settings WHERE lower(name) = lower(wanted)) THEN wanted END
    WHEN 'max_saved_size' THEN CASE WHEN pg_size_bytes(wanted) >= 0 THEN wanted END
    WHEN 'max_history_size' THEN CASE WHEN lower(wanted) IN ('off', '0') THEN 'off' WHEN pg_size_bytes(wanted) > 0 THEN wanted END
    -- A bare number would be read as seconds, and a sign depends on each session's IntervalStyle.
    ELSE CASE WHEN wanted ~ '[[:alpha:]:]|^0$' AND wanted !~ '-' AND wanted::interval BETWEEN '0' AND '100 years'
                   AND (setting <> 'lease' OR wanted::interval >= '1 second')
              THEN wanted END
  END;
EXCEPTION WHEN data_exception THEN
  RETURN NULL;
END $$;

-- Returns the value as it was stored.
CREATE OR REPLACE FUNCTION undodb._store_policy(name text, value text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  stored text := undodb._policy_value(name, btrim(value));
BEGIN
  IF undodb._policy_default(name) IS NULL THEN
    PERFORM undodb._fail('22023', format('There is no setting %L. The settings are: %s.', name,
                                         (SELECT string_agg(p.name, ', ') FROM undodb.policy() p)));
  ELSIF stored IS NULL THEN
    PERFORM undodb._fail('22023', format('%L is not a valid %s. Give %s.', value, name, CASE name
      WHEN 'max_rows' THEN 'a whole number, 0 or more'
      WHEN 'max_attempts' THEN 'a whole number, 1 or more'
      WHEN 'lease' THEN 'a length of time with its unit, from ''1 second'' up'
      WHEN 'dry_run' THEN 'two_pass or single_pass'
      WHEN 'recorder' THEN 'sql or native'
      WHEN 'guard_drops' THEN 'on or off'
      WHEN 'end_users_may_undo' THEN 'on or off'
      WHEN 'end_user_setting' THEN 'the name of a setting of your own, such as app.user_id'
      WHEN 'max_saved_size' THEN 'a size such as ''500 MB'''
      WHEN 'max_history_size' THEN 'a size such as ''20 GB'', or off'
      ELSE format('a length of time with its unit, such as %L, up to 100 years', undodb._policy_default(name)) END));
  END IF;
  INSERT INTO undodb.settings VALUES (name, stored)
  ON CONFLICT ON CONSTRAINT settings_pkey DO UPDATE SET value = stored;
  RETURN stored;
END $$;

CREATE OR REPLACE FUNCTION undodb.set_policy(name text, value text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  stored text;
BEGIN
  PERFORM undodb._require_operator('change the policy');
  IF name = 'recorder' THEN
    PERFORM undodb._choose_recorder(value);
    PERFORM undodb._cover_all();
    RETURN;
  END IF;
  stored := undodb._store_policy(name, value);
  IF name = 'guard_drops' AND stored = 'on' AND NOT undodb._follows_ddl() THEN
    RAISE WARNING 'guard_drops will have no effect, because this database has no event triggers. See: undodb status';
  END IF;
END $$;
