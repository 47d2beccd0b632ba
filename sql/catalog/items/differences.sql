-- What a statement changed, as a list of {before, after} parts.

-- Whether a row that this transaction can see was written by it.
CREATE OR REPLACE FUNCTION undodb._is_own_row(written_by xid) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  mine bigint := pg_current_xact_id()::text::bigint;
  ahead bigint := (written_by::text::bigint - mine) & 4294967295;
BEGIN
  RETURN ahead < 2147483648 AND pg_xact_status((mine + ahead)::text::xid8) = 'in progress';
EXCEPTION WHEN invalid_parameter_value THEN
  RETURN false;  -- a frozen row, whose old number has come round again
END $$;

CREATE OR REPLACE FUNCTION undodb._wrote_root(class oid, id oid) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  written_by xid;
BEGIN
  EXECUTE format('SELECT xmin FROM %s WHERE oid = $1', class::regclass) INTO written_by USING id;
  RETURN written_by IS NOT NULL AND undodb._is_own_row(written_by);
END $$;

-- The objects on which this backend holds a stronger lock than reading or writing rows takes.
CREATE OR REPLACE FUNCTION undodb._locked_for_ddl() RETURNS oid[]
LANGUAGE plpgsql AS $$
BEGIN
  RETURN ARRAY(SELECT coalesce(relation, objid) FROM pg_locks
               WHERE pid = pg_backend_pid() AND locktype IN ('relation', 'object')
                 AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock'));
END $$;

-- A move to another schema counts. NULL, not false, for a part that has no name of its own or lacks a side.
CREATE OR REPLACE FUNCTION undodb._is_renamed(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT before ->> 'own_name' <> after ->> 'own_name' OR coalesce(before -> 'namespace' <> after -> 'namespace', false)
$$;

CREATE OR REPLACE FUNCTION undodb._is_changed(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT before IS NULL OR after IS NULL OR before ->> 'gist' IS DISTINCT FROM after ->> 'gist'
      OR before -> 'restarted' IS DISTINCT FROM after -> 'restarted'
$$;

-- Another session's DDL may commit between the two lists. A root is this statement's work only if this
-- transaction has locked it, or has written its row.
CREATE OR REPLACE FUNCTION undodb._differences(earlier jsonb, later jsonb, checks_author boolean) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  locked oid[] := undodb._locked_for_ddl();
BEGIN
  RETURN (
    WITH pairs AS MATERIALIZED (
      SELECT b.part AS before, a.part AS after, coalesce(b.part, a.part) AS either, coalesce(b.n, a.n) AS n
      FROM jsonb_array_elements(earlier) WITH ORDINALITY b (part, n)
      FULL JOIN jsonb_array_elements(later) WITH ORDINALITY a (part, n) ON a.part ->> 'key' = b.part ->> 'key'
    ), marked AS MATERIALIZED (
      SELECT *, undodb._is_renamed(before, after) AS is_renamed, undodb._is_changed(before, after) AS is_changed,
             (either ->> 'class')::oid AS class, (either ->> 'root_oid')::oid AS id
      FROM pairs
    ), own AS MATERIALIZED (
      SELECT class, id FROM marked GROUP BY class, id
      HAVING CASE WHEN NOT coalesce(bool_or(is_changed OR is_renamed), false) THEN false
                  ELSE NOT checks_author OR id = ANY (locked) OR bool_or((either ->> 'oid')::oid = ANY (locked)) IS TRUE
                       OR undodb._wrote_root(class, id) END
    ), found AS (SELECT * FROM marked JOIN own USING (class, id))
    -- No statement both renames and does something else, so after a rename all other differences are its echoes.
    SELECT coalesce(jsonb_agg(jsonb_strip_nulls(
             jsonb_build_object('before', before, 'after', after, 'is_renamed', is_renamed OR NULL)) ORDER BY n), '[]')
    FROM found WHERE CASE WHEN EXISTS (SELECT FROM found WHERE is_renamed) THEN is_renamed ELSE is_changed END);
END $$;

-- "fate" is what became of the part's root: dropped, created or NULL. "main" is the root's main part, if that
-- is among the differences.
CREATE OR REPLACE FUNCTION undodb._each_difference(differences jsonb)
RETURNS TABLE (n bigint, before jsonb, after jsonb, part jsonb, kind text, is_renamed boolean, fate text, main jsonb)
LANGUAGE sql IMMUTABLE AS $$
  SELECT n, before, after, part, part ->> 'kind', is_renamed,
         min(CASE WHEN part ? 'is_main'
                    THEN CASE WHEN after IS NULL THEN 'dropped' WHEN before IS NULL THEN 'created' END END) OVER root,
         first_value(CASE WHEN part ? 'is_main' THEN part END) OVER (root ORDER BY part ? 'is_main' DESC)
  FROM (SELECT n, d -> 'before', d -> 'after', coalesce(d -> 'before', d -> 'after'), d ? 'is_renamed'
        FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n)) each_one (n, before, after, part, is_renamed)
  WINDOW root AS (PARTITION BY part -> 'class', part -> 'root_oid')
  ORDER BY n
$$;

-- For people. What came or went with its root or its column is not listed.
CREATE OR REPLACE FUNCTION undodb._summary(differences jsonb) RETURNS SETOF text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN is_renamed
                THEN format('renames %s to %s', before ->> 'name', substr(after ->> 'name', length(kind) + 2))
              WHEN after IS NULL THEN 'drops ' || (before ->> 'name')
              WHEN before IS NULL THEN 'creates ' || (after ->> 'name')
              ELSE 'changes ' || (before ->> 'name') END
  FROM (SELECT *, count(*) FILTER (WHERE kind = 'column' AND (before IS NULL OR after IS NULL))
                  OVER (PARTITION BY substring(part ->> 'key' FROM '[0-9]+/[0-9]+$')) > 0 AS with_column
        FROM undodb._each_difference(differences)) d
  WHERE (fate IS NULL OR part ? 'is_main') AND (kind = 'column' OR NOT with_column)
    AND NOT part @> '{"is_inherited": true}' ORDER BY (part ? 'is_main') DESC, n
$$;

-- The differences that no command can take back.
CREATE OR REPLACE FUNCTION undodb._unmakeable(differences jsonb) RETURNS SETOF text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN QUERY
  SELECT format('undodb cannot bring back %s as it was', before ->> 'name') FROM undodb._each_difference(differences)
  WHERE before IS NOT NULL AND NOT is_renamed AND NOT part @> '{"is_derived": true}'
    AND (NOT before ? 'make'
         OR (after IS NOT NULL AND ((before ? 'is_main' AND NOT before ? 'reset')
                                    OR (kind = 'column' AND before -> 'is_generated' <> after -> 'is_generated'))));
END $$;

-- The differences that a command can take back only nearly.
CREATE OR REPLACE FUNCTION undodb._caveats(differences jsonb) RETURNS SETOF text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN QUERY
  SELECT format('%s would not come back the same: %s', before ->> 'name', before ->> 'caveat')
  FROM undodb._each_difference(differences) WHERE before ? 'caveat' AND NOT is_renamed;
END $$;
