-- Switches the user's own code off while the undo writes. Its effects were recorded with the action's.

-- How to switch off, and back on, everything that would make the undo's writes differ from the images.
CREATE OR REPLACE FUNCTION undodb._user_code(root oid) RETURNS TABLE (relid oid, off text, back_on text, lock_mode text)
LANGUAGE plpgsql STABLE ROWS 3 AS $$
#variable_conflict use_column
BEGIN
  RETURN QUERY
  SELECT part, format('ALTER TABLE ONLY %s %s', part::regclass, off),
         format('ALTER TABLE ONLY %s %s', part::regclass, back_on), lock_mode
  FROM undodb._with_partitions(root) part, LATERAL (
    SELECT format('DISABLE %s %I', kind, name),
           format('ENABLE %s %s %I', CASE state WHEN 'A' THEN 'ALWAYS' WHEN 'R' THEN 'REPLICA' END, kind, name), lock_mode
    FROM (SELECT 'TRIGGER', tgname, tgenabled, 'SHARE ROW EXCLUSIVE' FROM pg_trigger
          WHERE tgrelid = part AND undodb._is_user_trigger(oid) AND NOT undodb._keeps_firing(oid)
          UNION ALL
          SELECT 'RULE', rulename, ev_enabled, 'ACCESS EXCLUSIVE' FROM pg_rewrite WHERE ev_class = part
    ) switches (kind, name, state, lock_mode) WHERE state <> 'D'
    UNION ALL
    SELECT 'NO FORCE ROW LEVEL SECURITY', 'FORCE ROW LEVEL SECURITY', 'ACCESS EXCLUSIVE'
    FROM pg_class WHERE oid = part AND part = root AND relrowsecurity AND relforcerowsecurity
  ) code (off, back_on, lock_mode)
  UNION ALL
  -- The stronger lock takes one of these rights itself.
  SELECT root, off, back_on,
         CASE WHEN has_table_privilege(root, 'UPDATE, DELETE, TRUNCATE') THEN 'SHARE ROW EXCLUSIVE' ELSE 'ROW EXCLUSIVE' END
  FROM undodb._owners_lapsed_rights(root);
END $$;

-- An owner may have revoked its own rights, to keep a table append-only. It has them back while the undo writes.
-- Revoking one on the table takes it from the columns too, so those are granted again.
CREATE OR REPLACE FUNCTION undodb._owners_lapsed_rights(root oid) RETURNS TABLE (off text, back_on text)
LANGUAGE plpgsql STABLE ROWS 1 AS $$
BEGIN
  RETURN QUERY
  SELECT format('GRANT %s ON %s TO %s', privilege, root::regclass, relowner::regrole),
         concat(format('REVOKE %s ON %s FROM %s', privilege, root::regclass, relowner::regrole), (
           SELECT string_agg(format('; GRANT %s (%I) ON %s TO %s %s', privilege, attname, root::regclass, relowner::regrole,
                                    CASE WHEN granted.is_grantable THEN 'WITH GRANT OPTION' END), '')
           FROM pg_attribute, aclexplode(attacl) granted
           WHERE attrelid = root AND NOT attisdropped AND granted.grantee = relowner AND granted.grantor = relowner
             AND granted.privilege_type = privilege))
  FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
  WHERE oid = root AND relacl IS NOT NULL AND NOT has_table_privilege(relowner, root, privilege);
END $$;

CREATE OR REPLACE FUNCTION undodb._keeps_firing(trigger_id oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT EXISTS (SELECT FROM pg_trigger t, undodb._with_ancestors(t.tgrelid) a
                   WHERE t.oid = trigger_id AND t.tgconstraint = 0
                     AND undodb._is_allowed('trigger', format('%s.%I', undodb._table_name(a.relid), t.tgname))));
END $$;

-- The tables of other owners that a cascade from the roots can reach. Their AFTER triggers fire even when no
-- row is changed, and with the rights of whoever wrote the parent.
CREATE OR REPLACE FUNCTION undodb._outsiders_reached(roots oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF undodb._children(roots) = '{}' THEN
    RETURN '{}';
  END IF;
  RETURN ARRAY(
    WITH RECURSIVE reached (relid, writer) AS (
      SELECT root, (SELECT relowner FROM pg_class WHERE oid = root) FROM unnest(roots) root
      UNION
      SELECT f.conrelid, writer FROM reached, undodb._references_to(undodb._partition_root(relid)) f
      WHERE f.confdeltype IN ('c', 'n', 'd') OR f.confupdtype IN ('c', 'n', 'd')
    )
    SELECT DISTINCT relid FROM reached WHERE EXISTS (
      SELECT FROM undodb._with_partitions(relid) part
      WHERE NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = part), writer, 'MEMBER')));
END $$;

-- Whether one of those tables has code left on: a trigger that keeps firing, or a deferrable index's recheck.
CREATE OR REPLACE FUNCTION undodb._cascades_lend_rights(roots oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (
    SELECT FROM unnest(undodb._outsiders_reached(roots)) rel, undodb._with_partitions(rel) part
    JOIN pg_trigger t ON t.tgrelid = part AND t.tgenabled <> 'D'
    WHERE undodb._is_user_trigger(t.oid) OR (t.tgfoid = 'unique_key_recheck'::regproc AND EXISTS (
      SELECT FROM pg_index WHERE indexrelid = t.tgconstrindid AND (indexprs IS NOT NULL OR indpred IS NOT NULL))));
END $$;

-- The tables whose code is switched off: the roots, and the outsiders that have triggers or rules.
CREATE OR REPLACE FUNCTION undodb._silenced_tables(roots oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN roots || ARRAY(
    SELECT DISTINCT undodb._partition_root(rel) FROM unnest(undodb._outsiders_reached(roots)) rel
    WHERE undodb._partition_root(rel) <> ALL (roots) AND EXISTS (SELECT FROM undodb._user_code(rel) WHERE off LIKE '% DISABLE %'));
END $$;

-- SET CONSTRAINTS goes by name, so it would also fire what is pending on another owner's trigger of that name.
CREATE OR REPLACE FUNCTION undodb._require_no_pending_namesake(c pg_constraint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM pg_constraint namesake
             WHERE (namesake.conname, namesake.connamespace) = (c.conname, c.connamespace) AND namesake.condeferrable
               AND namesake.contype <> 'f' AND namesake.conrelid IN (SELECT undodb._write_locked_tables())
               AND undodb._write_counts(namesake.conrelid) <> '{0,0,0}'
               AND (SELECT count(DISTINCT relowner) FROM pg_class WHERE oid IN (c.conrelid, namesake.conrelid)) > 1) THEN
    PERFORM undodb._fail('UD005', format('Tables of two owners have a deferrable constraint named %I. Nothing was changed. '
                                         'Rename one of them.', c.conname));
  END IF;
END $$;

-- Makes the tables' deferrable constraints immediate, which also fires what is pending on them, and returns
-- the commands that defer them again. Going by name leaves alone the triggers that a user wrote.
CREATE OR REPLACE FUNCTION undodb._check_constraints_at_once(tables oid[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  c pg_constraint;
  name text;
  resume text[] := '{}';
BEGIN
  FOR c IN
    SELECT * FROM pg_constraint WHERE contype <> 't' AND oid = ANY (ARRAY(
      SELECT undodb._declared_constraint(t.tgconstraint) FROM unnest(tables) rel, undodb._with_partitions(rel) part
      JOIN pg_trigger t ON t.tgrelid = part AND t.tgdeferrable))
  LOOP
    name := format('%s.%I', c.connamespace::regnamespace, c.conname);
    IF c.contype = 'f' AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conname, connamespace) = (c.conname, c.connamespace)
                                       AND condeferrable AND contype <> 'f') THEN
      -- Postgres itself runs a foreign key's check as the owner.
      CONTINUE WHEN NOT has_schema_privilege(c.connamespace, 'USAGE');
      EXECUTE format('SET CONSTRAINTS %s IMMEDIATE', name);
    ELSE
      CONTINUE WHEN NOT undodb._can_act_as_owner(c.conrelid);
      PERFORM undodb._require_no_pending_namesake(c);
      PERFORM undodb._as_owner(c.conrelid, format('SET CONSTRAINTS %s IMMEDIATE', name), false);
    END IF;
    IF c.condeferred AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conname, connamespace) = (c.conname, c.connamespace)
                                     AND NOT condeferrable) THEN
      resume := resume || format('SET CONSTRAINTS %s DEFERRED', name);
    END IF;
  END LOOP;
  RETURN resume;
END $$;

-- Returns the commands that restore everything to its exact state.
CREATE OR REPLACE FUNCTION undodb._suspend_user_code(tables oid[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  resume text[] := undodb._check_constraints_at_once(tables);
  code record;
BEGIN
  FOR code IN SELECT c.* FROM unnest(tables) rel, undodb._user_code(rel) c LOOP
    BEGIN
      PERFORM undodb._own_ddl(code.off);
    EXCEPTION WHEN insufficient_privilege THEN
      PERFORM undodb._fail('UD005', format('The undo must switch off the triggers of %s, and may not: %s. Nothing was changed. '
                                           'Install undodb as a superuser, or upgrade Postgres 14.', code.relid::regclass, SQLERRM));
    END;
    resume := code.back_on || resume;
  END LOOP;
  RETURN resume;
END $$;
