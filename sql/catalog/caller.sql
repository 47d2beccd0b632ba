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
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM undodb.roles WHERE name = role_name AND kind = role_kind);
END $$;

CREATE OR REPLACE FUNCTION undodb._is_operator(role_name name) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN pg_has_role(role_name, undodb._installer(), 'MEMBER')
      OR EXISTS (SELECT FROM undodb.roles r JOIN pg_roles p ON p.rolname = r.name
                 WHERE r.kind = 'operator' AND pg_has_role(role_name, p.oid, 'MEMBER'));
END $$;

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
