-- Silencing the user's triggers with session_replication_role, which takes no table lock and no DDL.
--
-- It also silences the triggers that enforce foreign keys and deferrable constraints. So the undo may use it only
-- for writes that none of those would look at. That is foretold from the action, and checked on the undo's own changes.

CREATE OR REPLACE FUNCTION undodb._is_in_replica_mode() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT current_setting('session_replication_role') = 'replica'
$$;

-- A command, and not set_config, since that is where providers let their admin role through.
CREATE OR REPLACE FUNCTION undodb._replication_role_sql(value text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT 'SET LOCAL session_replication_role = ' || quote_literal(value)
$$;

CREATE OR REPLACE FUNCTION undodb._may_set_replication_role() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE undodb._replication_role_sql(current_setting('session_replication_role'));
  RETURN true;
EXCEPTION WHEN insufficient_privilege THEN
  RETURN false;
END $$;

-- Whether replica mode silences exactly the triggers and rules that must be silent, constraints apart.
CREATE OR REPLACE FUNCTION undodb._replica_mode_fits(roots oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  parts oid[] := ARRAY(SELECT undodb._with_partitions(root) FROM unnest(roots) root);
BEGIN
  RETURN NOT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = ANY (parts) AND ev_enabled IN ('A', 'R')) AND NOT EXISTS (
    SELECT FROM pg_trigger t WHERE tgrelid = ANY (parts) AND tgenabled <> 'D' AND CASE
      WHEN tgfoid = ANY (undodb._recorders()) THEN tgenabled <> 'A'
      WHEN undodb._is_user_trigger(t.oid) AND NOT undodb._keeps_firing(t.oid) THEN tgenabled <> 'O'
      ELSE tgconstraint = 0 AND tgenabled <> 'A' END);
END $$;

-- What the triggers of the table's constraints look at. A new partition key moves the row, which they see as well.
CREATE OR REPLACE FUNCTION undodb._enforced(root oid, OUT inserts boolean, OUT deletes boolean, OUT columns text[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
  SELECT bool_or(t.tgtype & undodb._trigger_event('insert') <> 0), bool_or(t.tgtype & undodb._trigger_event('delete') <> 0),
         array_agg(DISTINCT a.attname::text)
  INTO inserts, deletes, columns
  FROM undodb._with_partitions(root) part JOIN pg_trigger t ON t.tgrelid = part AND t.tgenabled <> 'D'
  JOIN pg_constraint c ON c.oid = t.tgconstraint AND c.contype <> 't'
  JOIN pg_attribute a ON a.attrelid = part AND a.attnum > 0 AND NOT a.attisdropped
  WHERE c.contype = 'x' OR (c.conrelid = part AND a.attnum = ANY (c.conkey)) OR (c.confrelid = part AND a.attnum = ANY (c.confkey));
  IF columns IS NOT NULL THEN
    columns := columns || ARRAY(
      SELECT DISTINCT a.attname::text FROM undodb._with_partitions(root) part
      JOIN pg_depend d ON d.classid = 'pg_class'::regclass AND d.objid = part AND d.refobjid = part AND d.deptype = 'i'
      JOIN pg_attribute a ON a.attrelid = part AND a.attnum = d.objsubid);
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._differ_at(one text, other text, places int[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  these text[] COLLATE "C" := undodb._fields(one);
  those text[] COLLATE "C" := undodb._fields(other);
  place int;
BEGIN
  FOREACH place IN ARRAY places LOOP
    IF these[place] IS DISTINCT FROM those[place] THEN
      RETURN true;
    END IF;
  END LOOP;
  RETURN false;
END $$;

-- Whether a constraint's trigger would look at one of the changes. "foretelling" asks that of their inverse, and
-- settles for the first row of each batch.
CREATE OR REPLACE FUNCTION undodb._concerns_constraints(span undodb.span, foretelling boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_in(span);
  l undodb.layouts;
  enforced record;
  places int[];
BEGIN
  FOR l IN SELECT * FROM undodb.layouts WHERE id = ANY (layout_ids) LOOP
    enforced := undodb._enforced(undodb._partition_root(undodb._layout_table(l)));
    CONTINUE WHEN enforced.columns IS NULL;
    places := undodb._places(l, enforced.columns);
    IF EXISTS (SELECT FROM undodb._changes_in(span) c WHERE c.layout = l.id AND c.rows > 0 AND CASE
                 WHEN c.op = 'update' THEN EXISTS (
                   SELECT FROM unnest(c.before, c.after) WITH ORDINALITY pair (one, other, n)
                   WHERE CASE WHEN n = 1 OR NOT foretelling THEN undodb._differ_at(one, other, places) END)
                 WHEN (c.op = 'insert') <> foretelling THEN enforced.inserts ELSE enforced.deletes END) THEN
      RETURN true;
    END IF;
  END LOOP;
  RETURN false;
END $$;

-- Under one snapshot the catalog might not show the newest foreign key.
CREATE OR REPLACE FUNCTION undodb._suits_replica_mode(span undodb.span, roots oid[], silencing jsonb) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE WHEN undodb._keeps_one_snapshot() OR NOT undodb._has_code_to_silence(silencing) THEN false
              WHEN NOT undodb._may_set_replication_role() OR NOT undodb._replica_mode_fits(roots) THEN false
              ELSE NOT undodb._concerns_constraints(span, true) END;
END $$;

-- Returns the command that leaves it.
CREATE OR REPLACE FUNCTION undodb._enter_replica_mode(roots oid[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  resume text := undodb._replication_role_sql(current_setting('session_replication_role'));
BEGIN
  IF NOT undodb._replica_mode_fits(roots) THEN  -- a migration held the lock
    RAISE lock_not_available;
  END IF;
  EXECUTE undodb._replication_role_sql('replica');
  RETURN resume;
END $$;

-- Raises UDX20 if the undo wrote what a constraint should have checked.
CREATE OR REPLACE FUNCTION undodb._verify_unchecked_writes(own undodb.span) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._concerns_constraints(own, false) THEN
    RAISE SQLSTATE 'UDX20';
  END IF;
END $$;
