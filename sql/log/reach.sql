-- Who is behind an action, and which actions a session reaches.
--
-- Behind one login, as with PostgREST, sessions are told apart by the role that they switched to and by the end user.
-- Both are the session's own word, which counts for as much as the server in front of it lets a client choose.

CREATE OR REPLACE FUNCTION undodb._switched_role() RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT nullif(current_setting('role'), 'none')
$$;

-- The setting holds a name, or a token's claims as JSON.
CREATE OR REPLACE FUNCTION undodb._named_user(claims text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
  RETURN CASE WHEN starts_with(ltrim(claims), '{') THEN claims::json ->> 'sub' ELSE claims END;
EXCEPTION WHEN data_exception OR statement_too_complex THEN
  RETURN NULL;  -- the application's write must not fail over it
END $$;

CREATE OR REPLACE FUNCTION undodb._end_user(setting text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT undodb._named_user(nullif(current_setting(setting, true), ''))
$$;

CREATE OR REPLACE FUNCTION undodb._callers_end_user() RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN undodb._end_user(undodb._policy('end_user_setting'));
END $$;

-- The caller reaches "all" actions, those of its "login", those of its "role" and end user, or "none".
CREATE OR REPLACE FUNCTION undodb._reach() RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF undodb._caller_is_operator() THEN
    RETURN 'all';
  ELSIF coalesce(undodb._switched_role(), session_user) = session_user THEN
    RETURN 'login';
  ELSIF undodb._policy('end_users_may_undo') = 'on' OR NOT undodb._serves_end_user() THEN
    RETURN 'role';
  END IF;
  RETURN 'none';
END $$;

CREATE OR REPLACE FUNCTION undodb._serves_end_user() RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  login pg_roles := (SELECT r FROM pg_roles r WHERE rolname = session_user);
BEGIN
  -- From Postgres 16 on, a single grant can be made without inheritance too.
  RETURN undodb._switched_role() <> session_user IS TRUE AND (
    NOT login.rolinherit OR NOT pg_has_role(login.oid, undodb._switched_role()::name, 'USAGE') OR undodb._callers_end_user() IS NOT NULL);
END $$;

-- The role by whose privileges the caller is shown values.
CREATE OR REPLACE FUNCTION undodb._reading_role() RETURNS name
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN CASE WHEN undodb._switched_role() IS NULL OR undodb._caller_is_operator() THEN session_user
              ELSE undodb._switched_role()::name END;
END $$;

CREATE OR REPLACE VIEW undodb.reachable_actions AS
SELECT * FROM undodb.actions a
WHERE CASE (SELECT undodb._reach())
  WHEN 'all' THEN true
  WHEN 'login' THEN a.db_user = session_user::text COLLATE "default"
  WHEN 'role' THEN a.db_user = session_user::text COLLATE "default" AND a.role = current_setting('role')
               AND a.end_user IS NOT DISTINCT FROM (SELECT undodb._callers_end_user())
  ELSE false END;
