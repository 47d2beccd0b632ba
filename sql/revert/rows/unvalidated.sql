-- A NOT VALID constraint lets old rows stay that it would not let in. If it is older than the action, such rows were
-- there in spite of it, and the undo lifts it to put them back.

CREATE OR REPLACE FUNCTION undodb._spared_old_rows(c pg_constraint, span undodb.span) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN NOT c.convalidated
     AND coalesce(undodb._unvalidated_since(c) < undodb._first_change(span), false)
     -- A merged row is a new one.
     AND NOT EXISTS (SELECT FROM pg_temp.undodb_targets WHERE relid = undodb._partition_root(c.conrelid) AND is_rebased);
END $$;

-- Whether dropping the constraint and adding it again gives each table below it the copy that it has now.
CREATE OR REPLACE FUNCTION undodb._has_plain_copies(c pg_constraint) RETURNS boolean
LANGUAGE sql STABLE AS $$
  WITH RECURSIVE below (relid) AS (
    SELECT inhrelid FROM pg_inherits WHERE inhparent = c.conrelid AND NOT c.connoinherit
    UNION
    SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = below.relid)
  SELECT NOT EXISTS (
    SELECT FROM below LEFT JOIN pg_constraint k ON k.conrelid = below.relid AND k.conname = c.conname
    WHERE (k.contype = 'c' AND NOT k.convalidated AND NOT k.conislocal AND obj_description(k.oid, 'pg_constraint') IS NULL) IS NOT TRUE
       OR EXISTS (SELECT FROM pg_temp.undodb_targets t WHERE t.relid = below.relid AND is_rebased))
$$;

-- The checks to lift, each where it was declared.
CREATE OR REPLACE FUNCTION undodb._checks_in_the_way(span undodb.span) RETURNS SETOF pg_constraint
LANGUAGE plpgsql ROWS 1 AS $$
BEGIN
  RETURN QUERY
  SELECT c.* FROM pg_constraint c
  WHERE c.conrelid = ANY (ARRAY(SELECT undodb._with_partitions(t.relid) FROM pg_temp.undodb_targets t
                                UNION SELECT a.relid FROM pg_temp.undodb_targets t, undodb._with_ancestors(t.relid) a))
    AND c.contype IN ('c', 'n') AND c.coninhcount = 0 AND CASE WHEN undodb._spared_old_rows(c, span) THEN undodb._has_plain_copies(c) END
    AND NOT to_jsonb(c) @> '{"conenforced": false}'  -- new in Postgres 18
  ORDER BY c.oid;
END $$;

-- Of the rows that were noted since a moment for a missing parent, clears those that had none before the action
-- either: no row with that key has come or gone since.
CREATE OR REPLACE FUNCTION undodb._clear_old_orphans(span undodb.span, f pg_constraint, noted_since timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  parent oid := undodb._partition_root(f.confrelid);
  parent_columns text[] := undodb._column_names(f.confrelid, f.confkey);
  parent_positions int[] := undodb._key_positions(parent, parent_columns);
  child_positions int[] := undodb._key_positions(f.conrelid, undodb._column_names(f.conrelid, f.conkey));
  later record;
BEGIN
  IF NOT undodb._spared_old_rows(f, span) OR NOT EXISTS (SELECT FROM pg_temp.undodb_conflicts WHERE found_at >= noted_since) THEN
    RETURN;
  END IF;
  later := undodb._writes_since(span, parent, parent_columns);
  DELETE FROM pg_temp.undodb_conflicts c WHERE found_at >= noted_since AND later.maps IS NOT NULL
    AND undodb._rearrange(c.image, child_positions, '{}') NOT IN (
      SELECT undodb._rearrange(image, parent_positions, '{}') COLLATE "C" FROM undodb._images(undodb._whole(later.actions), later.maps));
  IF FOUND THEN
    UPDATE pg_temp.undodb_targets SET orphaned_keys = orphaned_keys || f.oid WHERE relid = f.conrelid;
  END IF;
END $$;

-- A domain checks a value as it is read, so its constraints are lifted for the whole attempt. Nobody else sees them gone.
-- Returns the commands that put them back.
CREATE OR REPLACE FUNCTION undodb._lift_domain_checks(plan undodb.plan, roots oid[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
  c pg_constraint;
  resume text[] := '{}';
BEGIN
  FOR c IN
    SELECT k.* FROM pg_constraint k JOIN pg_type t ON t.oid = k.contypid
    WHERE k.contypid <> 0 AND NOT k.convalidated AND NOT undodb._merges(plan) AND pg_has_role(t.typowner, 'USAGE')
      AND k.contypid IN (SELECT undodb._nested_types(undodb._column_types(root)) FROM unnest(roots) root)
      AND age(k.xmin) >= ALL (SELECT age(a.xid::xid) FROM undodb.actions a WHERE a.handle = ANY (plan.handles))
  LOOP
    resume := resume || format('ALTER DOMAIN %1$s ADD CONSTRAINT %2$I %3$s; COMMENT ON CONSTRAINT %2$I ON DOMAIN %1$s IS %4$L',
                               c.contypid::regtype, c.conname, pg_get_constraintdef(c.oid), obj_description(c.oid, 'pg_constraint'));
    PERFORM undodb._own_ddl(format('ALTER DOMAIN %s DROP CONSTRAINT %I', c.contypid::regtype, c.conname));
    -- Postgres takes that change in only after a write, and until then it cannot start a subtransaction.
    DELETE FROM undodb.remainders WHERE false;
  END LOOP;
  RETURN resume;
END $$;
