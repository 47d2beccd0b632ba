-- Switches the user's own code off while the undo writes. Its effects were recorded with the action's.

-- The bit of pg_trigger.tgtype for a kind of write, or those for any.
CREATE OR REPLACE FUNCTION undodb._trigger_event(op text) RETURNS int
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE op WHEN 'insert' THEN 4 WHEN 'delete' THEN 8 WHEN 'any' THEN 4 | 8 | 16 END
$$;

-- How to switch off, and back on, everything that would make the undo's writes differ from the images. "events" are
-- the kinds of write that it may make, or 0 if triggers and rules are silenced in another way.
CREATE OR REPLACE FUNCTION undodb._user_code(root oid, events int DEFAULT undodb._trigger_event('any'))
RETURNS TABLE (relid oid, off text, back_on text, lock_mode text)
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
          WHERE tgrelid = part AND CASE WHEN tgtype & events <> 0 AND tgfoid <> ALL (undodb._recorders())
                                        THEN undodb._is_user_trigger(oid) AND NOT undodb._keeps_firing(oid) END
          UNION ALL
          SELECT 'RULE', rulename, ev_enabled, 'ACCESS EXCLUSIVE' FROM pg_rewrite WHERE ev_class = part AND events <> 0
    ) switches (kind, name, state, lock_mode) WHERE state <> 'D'
    UNION ALL
    SELECT 'NO FORCE ROW LEVEL SECURITY', 'FORCE ROW LEVEL SECURITY', 'ACCESS EXCLUSIVE'
    FROM pg_class WHERE oid = part AND part = root AND relrowsecurity AND relforcerowsecurity
      AND NOT (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE oid = relowner)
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

-- One that an operator has allowed, or pg_repack's: a write that it missed would be lost when the copy takes over.
CREATE OR REPLACE FUNCTION undodb._keeps_firing(trigger_id oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT t.tgconstraint = 0 AND (
      EXISTS (SELECT FROM undodb._with_ancestors(t.tgrelid) a
              WHERE undodb._is_allowed('trigger', format('%s.%I', undodb._table_name(a.relid), t.tgname)))
      OR EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = t.tgfoid AND deptype = 'e'
                   AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_repack')))
    FROM pg_trigger t WHERE t.oid = trigger_id);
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
  RETURN NOT undodb._is_in_replica_mode() AND EXISTS (
    SELECT FROM unnest(undodb._outsiders_reached(roots)) rel, undodb._with_partitions(rel) part
    JOIN pg_trigger t ON t.tgrelid = part AND t.tgenabled <> 'D'
    WHERE undodb._is_user_trigger(t.oid) OR (t.tgfoid = 'unique_key_recheck'::regproc AND EXISTS (
      SELECT FROM pg_index WHERE indexrelid = t.tgconstrindid AND (indexprs IS NOT NULL OR indpred IS NOT NULL))));
END $$;

-- Table -> the events for which its code is switched off: the roots, and the outsiders that have triggers or rules.
-- Undoing only inserts, or only deletes, leaves an updated_at trigger alone, and so needs no table lock.
CREATE OR REPLACE FUNCTION undodb._silencing(span undodb.span, roots oid[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  outsiders oid[] := undodb._outsiders_reached(roots);
BEGIN
  RETURN (
    SELECT coalesce(jsonb_object_agg(rel, events), '{}') FROM (
      SELECT rel, CASE WHEN count(DISTINCT op) > 1 THEN undodb._trigger_event('any') ELSE undodb._trigger_event(min(op)) END
      FROM (
        SELECT undodb._partition_root(undodb._layout_table(l)),
               CASE op WHEN 'insert' THEN 'delete' WHEN 'update' THEN 'any' ELSE 'insert' END
        FROM (SELECT DISTINCT layout, op FROM undodb._batches_in(span)) c JOIN undodb.layouts l ON l.id = c.layout
        UNION ALL
        SELECT undodb._partition_root(f.conrelid), 'any' FROM unnest(roots) root, undodb._references_to(root) f
        WHERE f.confdeltype IN ('n', 'd') AND undodb._partition_root(f.conrelid) = ANY (roots)
        UNION ALL
        SELECT undodb._partition_root(rel), 'any' FROM unnest(outsiders) rel
        WHERE EXISTS (SELECT FROM undodb._user_code(rel) WHERE off LIKE '% DISABLE %')
      ) writes (rel, op) WHERE rel IS NOT NULL GROUP BY rel) tables (rel, events));
END $$;

CREATE OR REPLACE FUNCTION undodb._has_code_to_silence(silencing jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM jsonb_each(silencing), undodb._user_code(key::oid, value::int) WHERE off LIKE '% DISABLE %');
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

-- Locks the tables that an undo of the span writes, and silences their code. Returns the commands that restore
-- everything to its exact state.
CREATE OR REPLACE FUNCTION undodb._lock_and_silence(span undodb.span, roots oid[], silencing jsonb, at_least text, in_replica_mode boolean)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
  tables oid[];
  resume text[];
  code record;
BEGIN
  IF in_replica_mode THEN
    silencing := (SELECT jsonb_object_agg(root, 0) FROM unnest(roots) root);
  END IF;
  tables := ARRAY(SELECT jsonb_object_keys(silencing)::oid);
  PERFORM undodb._lock_tables(tables, at_least, silencing);
  IF undodb._partition_roots(span) <> roots THEN  -- a migration held the lock
    RAISE lock_not_available;
  END IF;
  PERFORM undodb._require_current_definitions(roots);
  IF in_replica_mode THEN
    resume := ARRAY[undodb._enter_replica_mode(roots)];
  END IF;
  resume := undodb._check_constraints_at_once(tables) || resume;
  FOR code IN SELECT c.* FROM jsonb_each(silencing), undodb._user_code(key::oid, value::int) c LOOP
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
