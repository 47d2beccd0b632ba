-- The items of a relation's triggers, rules and policies.

CREATE OR REPLACE FUNCTION undodb._firing_word(state "char") RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE state WHEN 'D' THEN 'DISABLE' WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'ENABLE' END
$$;

CREATE OR REPLACE FUNCTION undodb._policy_traits(p pg_policy) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  roles text[] := ARRAY(SELECT undodb._grantee(role_id) FROM unnest(p.polroles) role_id);
  visible text := pg_get_expr(p.polqual, p.polrelid);
  writable text := pg_get_expr(p.polwithcheck, p.polrelid);
BEGIN
  RETURN jsonb_build_object(
    'command', p.polcmd, 'is_permissive', p.polpermissive, 'roles', roles, 'using', visible, 'check', writable,
    'make', concat(
      format('CREATE POLICY %I ON %s AS %s FOR %s TO %s', p.polname, p.polrelid::regclass,
             CASE WHEN p.polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
             CASE p.polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE'
                           ELSE 'ALL' END, array_to_string(roles, ', ')),
      ' USING (' || visible || ')', ' WITH CHECK (' || writable || ')'));
END $$;

-- The triggers that enforce a constraint have OIDs in their names, so they go by the constraint and their event.
CREATE OR REPLACE FUNCTION undodb._constraint_trigger_name(t pg_trigger) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('%s of %I ON %s', t.tgfoid::regproc, conname, conrelid::regclass) FROM pg_constraint WHERE oid = t.tgconstraint
$$;

CREATE OR REPLACE FUNCTION undodb._switch_constraint_trigger(rel regclass, trigger_name text, firing text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE (SELECT format('ALTER TABLE ONLY %s %s TRIGGER %I', rel, firing, tgname) FROM pg_trigger t
           WHERE tgrelid = rel AND tgisinternal AND undodb._constraint_trigger_name(t) = trigger_name);
END $$;

CREATE OR REPLACE FUNCTION undodb._code_items(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT item FROM (
    -- A partition's copy of a trigger has no definition of its own.
    SELECT 'TRIGGER', tableoid, oid, xmin, tgname, tgenabled,
           CASE WHEN tgparentid = 0 THEN jsonb_build_object('make', pg_get_triggerdef(oid)) END
    FROM pg_trigger WHERE tgrelid = c.oid AND CASE WHEN tgfoid <> ALL (undodb._recorders()) THEN undodb._is_user_trigger(oid) END
    UNION ALL
    SELECT 'RULE', tableoid, oid, xmin, rulename, ev_enabled, jsonb_build_object('make', pg_get_ruledef(oid)) FROM pg_rewrite
    WHERE ev_class = c.oid AND rulename <> '_RETURN'
    UNION ALL
    SELECT 'POLICY', tableoid, oid, xmin, polname, 'O', undodb._policy_traits(p) FROM pg_policy p WHERE polrelid = c.oid
  ) code (kind, class, id, writer, own_name, state, traits), format('%I ON %s', own_name, name) named, LATERAL (
    SELECT undodb._item(lower(kind), id::text, named, 70, NULL, format('DROP %s %s', kind, named), traits || jsonb_build_object(
      'writer', writer, 'own_name', own_name, 'rename', format('ALTER %s %s RENAME TO ', kind, named)))
    WHERE traits IS NOT NULL
    UNION ALL
    SELECT undodb._item('state of ' || lower(kind), id::text, named, 72,
                        format('ALTER TABLE ONLY %s %s %s %I', name, undodb._firing_word(state), kind, own_name),
                        format('ALTER TABLE ONLY %s ENABLE %s %I', name, kind, own_name)) WHERE state <> 'O'
    UNION ALL
    SELECT undodb._comment_items(class, id, 0, kind || ' ' || named) OFFSET 0) items (item)
  UNION ALL
  SELECT undodb._item('state of trigger', t.oid::text, trigger_name || ' for ' || name, 72,
                      format('%s%L)', switching, undodb._firing_word(tgenabled)), switching || '''ENABLE'')',
                      '{"by_installer": true}')
  FROM pg_trigger t, undodb._constraint_trigger_name(t) trigger_name,
       format('SELECT undodb._switch_constraint_trigger(%L, %L, ', name, trigger_name) switching
  WHERE tgrelid = c.oid AND CASE WHEN tgisinternal AND tgenabled <> 'O' THEN NOT undodb._is_user_trigger(t.oid) END;
END $$;
