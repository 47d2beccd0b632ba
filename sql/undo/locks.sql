-- Locks, and switching the user's own code off while the undo writes.
--
-- Postgres looks for a deadlock once, after a session has waited deadlock_timeout, and aborts that session.
-- An undo waits for table locks only at its start, for a fraction of that time, and afterwards for a
-- millisecond at most. So it is the undo that gives up.

-- How to switch off, and back on, everything that would make the undo's writes differ from the images.
CREATE OR REPLACE FUNCTION undodb._user_code(home oid) RETURNS TABLE (relid oid, off text, back_on text, lock_mode text)
LANGUAGE sql STABLE AS $$
  SELECT part, format('ALTER TABLE ONLY %s %s', part::regclass, off), format('ALTER TABLE ONLY %s %s', part::regclass, back_on), lock_mode
  FROM undodb._with_partitions(home) part, LATERAL (
    SELECT format('DISABLE %s %I', kind, name),
           format('ENABLE %s %s %I', CASE state WHEN 'A' THEN 'ALWAYS' WHEN 'R' THEN 'REPLICA' END, kind, name), lock_mode
    FROM (SELECT 'TRIGGER', tgname, tgenabled, 'SHARE ROW EXCLUSIVE' FROM pg_trigger
          WHERE tgrelid = part AND undodb._is_user_trigger(oid) AND NOT undodb._keeps_firing(oid)
          UNION ALL
          SELECT 'RULE', rulename, ev_enabled, 'ACCESS EXCLUSIVE' FROM pg_rewrite WHERE ev_class = part
    ) switches (kind, name, state, lock_mode) WHERE state <> 'D'
    UNION ALL
    SELECT 'NO FORCE ROW LEVEL SECURITY', 'FORCE ROW LEVEL SECURITY', 'ACCESS EXCLUSIVE'
    FROM pg_class WHERE oid = part AND part = home AND relrowsecurity AND relforcerowsecurity
  ) code (off, back_on, lock_mode)
$$;

CREATE OR REPLACE FUNCTION undodb._keeps_firing(trigger_id oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_trigger t, undodb._with_ancestors(t.tgrelid) a
                 WHERE t.oid = trigger_id AND t.tgconstraint = 0
                   AND undodb._is_allowed('trigger', format('%s.%I', undodb._table_name(a.relid), t.tgname)))
$$;

-- The foreign keys that point at the table or at one of its partitions.
CREATE OR REPLACE FUNCTION undodb._references_to(home oid) RETURNS SETOF pg_constraint
LANGUAGE sql STABLE AS $$
  SELECT * FROM pg_constraint WHERE conparentid = 0 AND oid = ANY (ARRAY(
    SELECT t.tgconstraint FROM undodb._with_partitions(home) part JOIN pg_trigger t ON t.tgrelid = part
    JOIN pg_constraint f ON f.oid = t.tgconstraint AND f.contype = 'f' AND f.confrelid = part))
$$;

CREATE OR REPLACE FUNCTION undodb._lock(rel oid, lock_mode text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('LOCK TABLE %s IN %s MODE', undodb._table_source(rel), lock_mode);
END $$;

-- For a lock that turns out to be needed half-way. If it is busy, the next attempt takes it at its start.
CREATE OR REPLACE FUNCTION undodb._lock_late(rel oid, lock_mode text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._lock(rel, lock_mode);
EXCEPTION WHEN lock_not_available THEN
  RAISE lock_not_available USING HINT = lock_mode;
END $$;

-- With a lock mode given, the tables that refer to the targets are locked too.
CREATE OR REPLACE FUNCTION undodb._lock_targets(ids bigint[], at_least text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  modes constant text[] := '{ROW EXCLUSIVE,SHARE ROW EXCLUSIVE,EXCLUSIVE,ACCESS EXCLUSIVE}';
  homes oid[] := ARRAY(SELECT DISTINCT undodb._home(undodb._layout_table(l)) FROM undodb.layouts l
                       WHERE l.id = ANY (ARRAY(SELECT unnest(undodb._layouts_in(ids)))));
  budget_ms numeric := extract(epoch FROM current_setting('deadlock_timeout')::interval) * 1000 / 4;
  wanted record;
BEGIN
  FOR wanted IN
    SELECT rel, modes[max(array_position(modes, mode))] AS mode, count(*) OVER () AS tables
    FROM unnest(homes) home, LATERAL (
      SELECT home, coalesce(at_least, modes[1])
      UNION ALL
      SELECT home, lock_mode FROM undodb._user_code(home)
      UNION ALL
      SELECT conrelid, at_least FROM undodb._references_to(home) WHERE at_least IS NOT NULL AND undodb._can_act_as_owner(conrelid)
    ) needs (rel, mode)
    WHERE home IS NOT NULL GROUP BY rel ORDER BY rel
  LOOP
    PERFORM set_config('lock_timeout', greatest(floor(budget_ms / wanted.tables), 1)::text, true);
    PERFORM undodb._lock(wanted.rel, wanted.mode);
  END LOOP;
  -- Behind table locks no writer can hold a row, and what is left are brief waits such as for a file to grow.
  PERFORM set_config('lock_timeout', CASE WHEN at_least IS NULL THEN 1 ELSE greatest(floor(budget_ms / 10), 1) END::text, true);
END $$;

-- Makes the targets' deferrable constraints immediate, which also fires what is pending on them, and returns
-- the commands that defer them again. Going by name leaves alone every trigger that a user wrote.
CREATE OR REPLACE FUNCTION undodb._check_constraints_at_once() RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  deferrable_one record;
  resume text[] := '{}';
BEGIN
  FOR deferrable_one IN
    SELECT DISTINCT ON (name) name, c.conrelid, c.condeferred
    FROM pg_temp.undodb_targets target, undodb._with_partitions(target.relid) part
    JOIN pg_trigger t ON t.tgrelid = part AND t.tgdeferrable
    JOIN pg_constraint c ON c.oid = t.tgconstraint, format('%s.%I', c.connamespace::regnamespace, c.conname) name
    WHERE undodb._can_act_as_owner(c.conrelid) AND NOT EXISTS (
      SELECT FROM pg_constraint namesake WHERE (namesake.connamespace, namesake.conname) = (c.connamespace, c.conname)
        AND (namesake.contype = 't' OR NOT namesake.condeferrable))
  LOOP
    PERFORM undodb._as_owner(deferrable_one.conrelid, format('SET CONSTRAINTS %s IMMEDIATE', deferrable_one.name), false);
    IF deferrable_one.condeferred THEN
      resume := resume || format('SET CONSTRAINTS %s DEFERRED', deferrable_one.name);
    END IF;
  END LOOP;
  RETURN resume;
END $$;

-- Returns the commands that restore everything to its exact state.
CREATE OR REPLACE FUNCTION undodb._suspend_user_code() RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  resume text[] := undodb._check_constraints_at_once();
  code record;
BEGIN
  FOR code IN SELECT c.* FROM pg_temp.undodb_targets t, undodb._user_code(t.relid) c LOOP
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
