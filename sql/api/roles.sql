-- Operators, exempt roles and paused actors.

CREATE OR REPLACE FUNCTION undodb._require_role(role_name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname::text = role_name) THEN
    PERFORM undodb._fail('42704', format('There is no role %L. Check its name in pg_roles.', role_name));
  END IF;
END $$;

-- Returns whether that changed anything.
CREATE OR REPLACE FUNCTION undodb._set_kind(role_name text, role_kind text, wanted boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  clash text := (SELECT min(kind) FROM undodb.roles WHERE name = role_name AND (kind = 'agent') <> (role_kind = 'agent'));
BEGIN
  IF NOT wanted THEN
    DELETE FROM undodb.roles WHERE name = role_name AND kind = role_kind;
    IF FOUND THEN
      RETURN true;
    END IF;
  END IF;
  PERFORM undodb._require_role(role_name);
  IF wanted AND clash IS NOT NULL THEN
    PERFORM undodb._fail('UD005', format('%I is listed as %s, and an agent role is never an operator or exempt. First run: undodb %s %1$I',
                                         role_name, clash, CASE clash WHEN 'exempt' THEN 'unexempt' ELSE clash || ' remove' END));
  END IF;
  INSERT INTO undodb.roles SELECT role_name, role_kind WHERE wanted ON CONFLICT DO NOTHING;
  RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION undodb.add_operator(role_name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._require_installer('add an operator');
  SELECT undodb._set_kind(role_name, 'operator', true);
$$;

CREATE OR REPLACE FUNCTION undodb.remove_operator(role_name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM undodb._require_installer('remove an operator');
  IF NOT undodb._set_kind(role_name, 'operator', false) AND undodb._is_operator(role_name::name) THEN
    PERFORM undodb._fail('UD005', format('%I is an operator as a superuser, as the installer or through another role. '
                                         'Revoke that instead.', role_name));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._set_exempt(role_name text, wanted boolean) RETURNS void
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off /* pinned settings */ AS $$
DECLARE
  tables oid[];
BEGIN
  PERFORM undodb._require_operator('change which roles are recorded');
  LOCK TABLE undodb.roles IN SHARE ROW EXCLUSIVE MODE;
  IF undodb._set_kind(role_name, 'exempt', wanted) THEN
    tables := undodb._tables_with_triggers();
    PERFORM undodb._reattach(tables);
    PERFORM undodb._note_gap(rel) FROM unnest(tables) rel WHERE NOT wanted AND undodb._table_id(rel) IS NOT NULL;
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb.exempt(role_name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._set_exempt(role_name, true)
$$;

CREATE OR REPLACE FUNCTION undodb.unexempt(role_name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._set_exempt(role_name, false)
$$;

-- The name may be an actor's or a login role's.
CREATE OR REPLACE FUNCTION undodb.pause(actor text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._require_operator('pause an actor');
  INSERT INTO undodb.pauses (actor, paused_by) VALUES (undodb._checked_actor(coalesce(pause.actor, '')), session_user) ON CONFLICT DO NOTHING;
$$;

CREATE OR REPLACE FUNCTION undodb.resume(actor text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._require_operator('resume an actor');
  DELETE FROM undodb.pauses p WHERE p.actor = resume.actor;
$$;
