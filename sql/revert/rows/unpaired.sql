-- The last resort, for swapped and shifted keys and for rows that break a NOT VALID constraint: delete and insert,
-- with the constraints out of the way. Dropping a foreign key locks both its tables against readers, and adding it back scans them.

-- Those into a table that loses rows, those between two owners' tables, which no one statement writes, and those that
-- old orphans break.
CREATE OR REPLACE FUNCTION undodb._keys_in_the_way() RETURNS SETOF pg_constraint
LANGUAGE plpgsql ROWS 3 AS $$
BEGIN
  RETURN QUERY
  SELECT * FROM pg_constraint WHERE oid = ANY (ARRAY(
    SELECT f.oid FROM pg_temp.undodb_targets t, undodb._references_to(t.relid) f
    WHERE EXISTS (SELECT FROM pg_temp.undodb_rows w WHERE w.relid = t.relid AND w.side = 1)
       OR EXISTS (SELECT FROM pg_temp.undodb_targets child WHERE child.relid = undodb._partition_root(f.conrelid) AND child.owner <> t.owner)
    UNION ALL
    SELECT unnest(orphaned_keys) FROM pg_temp.undodb_targets))
  ORDER BY oid;
END $$;

-- Why a foreign key would not come back as it was and as sound as it was, or NULL if it would.
CREATE OR REPLACE FUNCTION undodb._why_undroppable(f pg_constraint) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM unnest(ARRAY[f.conrelid, f.confrelid]) rel, undodb._with_partitions(rel) part
             JOIN pg_trigger ON tgrelid = part AND tgenabled <> 'O' WHERE undodb._declared_constraint(tgconstraint) = f.oid) THEN
    RETURN 'its triggers have been switched';
  ELSIF NOT f.convalidated AND undodb._keeps_one_snapshot() THEN
    RETURN 'it is NOT VALID, so its rows can be checked only at READ COMMITTED';
  ELSIF NOT f.convalidated AND EXISTS (SELECT FROM pg_temp.undodb_targets WHERE has_unfinished_check) THEN
    RETURN 'it is NOT VALID, and its rows could not be checked';
  END IF;
  RETURN NULL;
END $$;

-- The table's owner adds it, since checking it runs that table's code. Whoever first made a foreign key may have
-- had a right to refer to the parent that this owner lacks, so it is lent for the moment.
CREATE OR REPLACE FUNCTION undodb._add_constraint(f pg_constraint, definition text, remark text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  child_owner regrole := (SELECT relowner FROM pg_class WHERE oid = f.conrelid);
  lent text := (SELECT 'REFERENCES (' || string_agg(quote_ident(name), ', ') || ') ON ' || f.confrelid::regclass
                FROM unnest(undodb._column_names(f.confrelid, f.confkey)) name
                WHERE NOT has_column_privilege(child_owner, f.confrelid, name, 'REFERENCES'));
BEGIN
  IF lent IS NOT NULL THEN
    PERFORM undodb._own_ddl(format('GRANT %s TO %s', lent, child_owner));
  END IF;
  PERFORM undodb._as_owner(f.conrelid, format('ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s; COMMENT ON CONSTRAINT %2$I ON %1$s IS %4$L',
                                              f.conrelid::regclass, f.conname, definition, remark), false);
  IF lent IS NOT NULL THEN
    PERFORM undodb._own_ddl(format('REVOKE %s FROM %s', lent, child_owner));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._write_without_constraints(span undodb.span) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  keys pg_constraint[] := ARRAY(SELECT k FROM undodb._keys_in_the_way() k) || ARRAY(SELECT c FROM undodb._checks_in_the_way(span) c);
  definitions text[] := ARRAY(SELECT pg_get_constraintdef(oid) FROM unnest(keys));
  remarks text[] := ARRAY(SELECT obj_description(oid, 'pg_constraint') FROM unnest(keys));
  f pg_constraint;
BEGIN
  FOREACH f IN ARRAY keys LOOP
    IF f.contype = 'f' AND undodb._why_undroppable(f) IS NOT NULL THEN
      RAISE SQLSTATE 'UDX01' USING MESSAGE = format('the foreign key %I of %s would have to be dropped and added again, but %s',
                                                    f.conname, f.conrelid::regclass, undodb._why_undroppable(f));
    END IF;
    PERFORM undodb._own_ddl(format('ALTER TABLE %s DROP CONSTRAINT %I', f.conrelid::regclass, f.conname));
  END LOOP;
  PERFORM undodb._write_inverse(false, true);
  PERFORM undodb._add_constraint(keys[n], definitions[n], remarks[n]) FROM generate_subscripts(keys, 1) n;
END $$;

CREATE OR REPLACE FUNCTION undodb._try_unpaired(plan undodb.plan, maps jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  tables oid[] := ARRAY(SELECT rel FROM undodb._keys_in_the_way() f, unnest(ARRAY[f.conrelid, f.confrelid]) rel
                        WHERE undodb._can_act_as_owner(rel) UNION SELECT conrelid FROM undodb._checks_in_the_way(plan.span));
  forced regclass[];
  resume text[];
  failure text;
BEGIN
  PERFORM undodb._lock_late(rel, 'ACCESS EXCLUSIVE') FROM unnest(tables) rel;
  resume := undodb._check_constraints_at_once(tables);
  -- Postgres checks a new foreign key against only the rows that forced row security lets the owner see.
  forced := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (tables) AND relrowsecurity AND relforcerowsecurity);
  PERFORM undodb._own_ddl(format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', rel)) FROM unnest(forced) rel;
  resume := ARRAY(SELECT format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', rel) FROM unnest(forced) rel) || resume;

  -- A key that is NOT VALID is not checked when it comes back, so the rows are, now that none can change.
  IF tables <> '{}' THEN
    PERFORM undodb._settle_conflicts(plan, maps);
  END IF;
  failure := undodb._try(plan, 'unpaired');
  PERFORM undodb._own_ddl(command) FROM unnest(resume) command;
  RETURN failure;
END $$;
