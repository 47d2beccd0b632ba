-- Rows can break a valid foreign key, if its triggers were off or its checks are still deferred. Nothing can add such a
-- key again.

-- Postgres is asked to check the key, and that is rolled back. The statement may need weaker locks, so this waits only briefly.
CREATE OR REPLACE FUNCTION undodb._is_broken_key(k pg_constraint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM set_config('lock_timeout', undodb._brief_wait(), true), set_config('undodb.own_ddl', 'on', true);
  PERFORM undodb._as_owner(k.conrelid, concat(
    CASE WHEN k.condeferrable THEN format('SET CONSTRAINTS %s.%I IMMEDIATE; ', k.connamespace::regnamespace, k.conname) END,
    format('ALTER TABLE %s ADD %s', k.conrelid::regclass, pg_get_constraintdef(k.oid))), false);
  RAISE SQLSTATE 'UDX02';
EXCEPTION WHEN OTHERS THEN
  RETURN SQLSTATE = '23503';
END $$;

-- Why the foreign keys that go with these tables could not come back.
CREATE OR REPLACE FUNCTION undodb._broken_keys(dropped oid[]) RETURNS SETOF text
LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT format('undodb cannot bring back constraint %I ON %s as it was: rows break it', conname, conrelid::regclass)
  FROM pg_constraint k, LATERAL (SELECT sum(pg_relation_size(part)) FROM undodb._with_partitions(conrelid) part) size (bytes)
  WHERE k.oid = ANY (ARRAY(SELECT objid FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY (dropped)
                           AND classid = 'pg_constraint'::regclass))
    AND contype = 'f' AND convalidated AND conparentid = 0
    AND CASE WHEN bytes > 0 AND undodb._why_past_saved_size(bytes) IS NULL THEN undodb._is_broken_key(k) END;
END $$;
