-- Who is calling, and what they may do. Only session_user is trusted.

CREATE OR REPLACE FUNCTION undodb._fail(code text, message text, detail text DEFAULT '') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  RAISE EXCEPTION USING ERRCODE = code, MESSAGE = message, DETAIL = detail;
END $$;

CREATE OR REPLACE FUNCTION undodb._installer() RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT relowner FROM pg_catalog.pg_class WHERE oid = 'undodb.actions'::pg_catalog.regclass);
END $$;

CREATE OR REPLACE FUNCTION undodb._has_kind(role_name text, role_kind text) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM undodb.roles WHERE name = role_name AND kind = role_kind)
$$;

CREATE OR REPLACE FUNCTION undodb._is_operator(role_name name) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT pg_has_role(role_name, undodb._installer(), 'MEMBER')
      OR EXISTS (SELECT FROM undodb.roles r JOIN pg_roles p ON p.rolname = r.name
                 WHERE r.kind = 'operator' AND pg_has_role(role_name, p.oid, 'MEMBER'))
$$;

CREATE OR REPLACE FUNCTION undodb._caller_is_operator() RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN undodb._is_operator(session_user) AND NOT undodb._has_kind(session_user, 'agent');
END $$;

CREATE OR REPLACE FUNCTION undodb._caller_may_see(owner_name text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN owner_name = session_user::text COLLATE "default" OR undodb._caller_is_operator();
END $$;

CREATE OR REPLACE FUNCTION undodb._require_operator(deed text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT undodb._caller_is_operator() THEN
    PERFORM undodb._fail('UD005', format('Only an operator may %s, and %I is not one. Ask an operator to do it.',
                                         deed, session_user));
  END IF;
  -- Catches what the wrapper cannot read: SQL text handed to a function that executes it.
  IF (undodb._latest_action()).is_guarded THEN
    PERFORM undodb._fail('UD005', format('An agent''s connection may not %s. Ask an operator to do it.', deed));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._require_installer(deed text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._require_operator(deed);
  IF NOT pg_has_role(session_user, undodb._installer(), 'MEMBER') THEN
    PERFORM undodb._fail('UD005', format('Only %s, who installed undodb, or a superuser may %s. Connect as one of them.',
                                         undodb._installer()::regrole, deed));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._require_unpaused(actor_name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  paused text;
BEGIN
  SELECT p.actor INTO paused FROM undodb.pauses p WHERE p.actor IN (actor_name, session_user::text);
  IF FOUND THEN
    PERFORM undodb._fail('UD005', format('%s is paused and may not write. Stop, and ask an operator to run: undodb resume %1$s',
                                         paused));
  END IF;
END $$;
