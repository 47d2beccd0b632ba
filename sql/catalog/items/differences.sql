-- What a statement changed, as a list of {before, after} items.

-- Whether a row that this transaction can see was written by it.
CREATE OR REPLACE FUNCTION undodb._is_own_row(written_by xid) RETURNS boolean
LANGUAGE plpgsql STRICT AS $$
DECLARE
  mine bigint := pg_current_xact_id()::text::bigint;
  ahead bigint := (written_by::text::bigint - mine) & 4294967295;
BEGIN
  RETURN ahead < 2147483648 AND pg_xact_status((mine + ahead)::text::xid8) = 'in progress';
EXCEPTION WHEN invalid_parameter_value THEN
  RETURN false;  -- a frozen row, whose old number has come round again
END $$;

CREATE OR REPLACE FUNCTION undodb._wrote_object(class oid, id oid) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  written_by xid;
BEGIN
  EXECUTE format('SELECT xmin FROM %s WHERE oid = $1', class::regclass) INTO written_by USING id;
  RETURN undodb._is_own_row(written_by) IS TRUE;
END $$;

-- Whether this transaction has written the object's row or a column's, or holds a lock that only DDL takes on it or on
-- the "index". Dropping anything takes such a lock.
CREATE OR REPLACE FUNCTION undodb._has_touched(class oid, id oid, index oid) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN class = 'pg_default_acl'::regclass OR undodb._wrote_object(class, id)
      OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = id AND undodb._is_own_row(xmin))
      OR EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND coalesce(relation, objid) IN (id, index)
                 AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock'));
END $$;

-- A move to another schema counts. NULL, not false, for an item that has no name of its own or lacks a side.
CREATE OR REPLACE FUNCTION undodb._is_renamed(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT before ->> 'own_name' <> after ->> 'own_name' OR coalesce(before -> 'namespace' <> after -> 'namespace', false)
$$;

-- A field that one side lacks is no difference, since an older release did not note it.
CREATE OR REPLACE FUNCTION undodb._is_redefined(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT before IS NULL OR after IS NULL OR undodb._definition(before) <> undodb._definition(after)
      OR (before -> 'variant' <> after -> 'variant' OR before -> 'fixed' <> after -> 'fixed') IS TRUE
$$;

-- Whether only its ties to a parent's item have changed, which is the echo of a change to the parent.
CREATE OR REPLACE FUNCTION undodb._is_retied(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT (before -> 'is_local' <> after -> 'is_local' OR before -> 'is_inherited' <> after -> 'is_inherited'
          OR before -> 'is_parents' <> after -> 'is_parents') IS TRUE
$$;

-- Whether a parent's new index or key has taken a partition's own for its copy.
CREATE OR REPLACE FUNCTION undodb._is_adopted(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT (before -> 'is_parents' < after -> 'is_parents' AND before ? 'oid') IS TRUE
$$;

-- Items are paired by their 'key', or by their 'name' where they have been made anew to be the same.
CREATE OR REPLACE FUNCTION undodb._differences(earlier jsonb, later jsonb, paired_by text DEFAULT 'key') RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  renames jsonb;
  others jsonb;
BEGIN
  IF earlier = '[]' THEN
    RETURN (SELECT coalesce(jsonb_agg(jsonb_build_object('after', item)), '[]') FROM jsonb_array_elements(later) item);
  END IF;
  SELECT jsonb_agg(difference || '{"is_renamed": true}') FILTER (WHERE is_renamed),
         jsonb_agg(difference) FILTER (WHERE is_changed) INTO renames, others
  FROM (SELECT jsonb_strip_nulls(jsonb_build_object('before', b.item, 'after', a.item)), undodb._is_renamed(b.item, a.item),
               undodb._is_redefined(b.item, a.item) OR undodb._is_retied(b.item, a.item) OR b.item -> 'restarted' <> a.item -> 'restarted'
        FROM jsonb_array_elements(earlier) WITH ORDINALITY b (item, n)
        FULL JOIN jsonb_array_elements(later) WITH ORDINALITY a (item, n) ON a.item ->> paired_by = b.item ->> paired_by
        WHERE a.item IS DISTINCT FROM b.item ORDER BY coalesce(b.n, a.n)) pairs (difference, is_renamed, is_changed);
  -- No statement both renames and does something else, so after a rename all other differences are its echoes.
  RETURN coalesce(renames, others, '[]');
END $$;

-- Leaves out what other sessions' DDL has committed between the two lists. A schema takes no lock when its default
-- privileges go.
CREATE OR REPLACE FUNCTION undodb._own_differences(differences jsonb, opened_by xid) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    WITH listed AS MATERIALIZED (
      SELECT d, n, (writer = opened_by) IS TRUE OR undodb._is_own_row(writer) AS is_own, (item ->> 'class')::oid AS class,
             (item ->> 'object_oid')::oid AS id, (item ->> 'oid')::oid AS index, item ->> 'kind' AS kind
      FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n), coalesce(d -> 'before', d -> 'after') item,
           CAST(d -> 'after' ->> 'writer' AS xid) writer
    ), touched AS MATERIALIZED (
      SELECT class, id FROM listed GROUP BY class, id
      HAVING CASE WHEN bool_or(is_own OR kind = 'default privileges') THEN true ELSE undodb._has_touched(class, id, min(index)) END)
    SELECT coalesce(jsonb_agg(d ORDER BY n), '[]') FROM listed JOIN touched USING (class, id)
    -- An item that was there may have changed with another's row, as a column does with its type's name.
    WHERE is_own IS NOT FALSE OR d ? 'before');
END $$;

-- "fate" is what became of the item's object: dropped, created or NULL. "main" is the object's main item, if that
-- is among the differences.
CREATE OR REPLACE FUNCTION undodb._each_difference(differences jsonb)
RETURNS TABLE (n bigint, before jsonb, after jsonb, item jsonb, kind text, is_renamed boolean, fate text, main jsonb)
LANGUAGE sql IMMUTABLE AS $$
  SELECT n, before, after, item, item ->> 'kind', is_renamed,
         min(CASE WHEN item ? 'is_main'
                    THEN CASE WHEN after IS NULL THEN 'dropped' WHEN before IS NULL THEN 'created' END END) OVER object,
         first_value(CASE WHEN item ? 'is_main' THEN item END) OVER (object ORDER BY item ? 'is_main' DESC)
  FROM (SELECT n, d -> 'before', d -> 'after', coalesce(d -> 'before', d -> 'after'), d ? 'is_renamed'
        FROM jsonb_array_elements(differences) WITH ORDINALITY e (d, n)) each_one (n, before, after, item, is_renamed)
  WINDOW object AS (PARTITION BY item -> 'class', item -> 'object_oid')
  ORDER BY n
$$;

CREATE OR REPLACE FUNCTION undodb._difference(before jsonb, after jsonb, is_renamed boolean DEFAULT false) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT jsonb_strip_nulls(jsonb_build_object('before', before, 'after', after, 'is_renamed', is_renamed OR NULL))
$$;

-- The names of the items "before" or "after" a schema change, as the keys of an object.
CREATE OR REPLACE FUNCTION undodb._names_on_side(differences jsonb, side text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(d -> side ->> 'name', true), '{}')
          FROM jsonb_array_elements(differences) d WHERE d ? side);
END $$;

-- Whether the item differs in more than its ties.
CREATE OR REPLACE FUNCTION undodb._needs_command(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT undodb._is_redefined(before, after) OR before ? 'conversion' OR (before -> 'restarted' <> after -> 'restarted') IS TRUE
$$;

-- For people. What came or went with its object or its column is not listed.
CREATE OR REPLACE FUNCTION undodb._summary(differences jsonb) RETURNS SETOF text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN is_renamed
                THEN format('renames %s to %s', before ->> 'name', substr(after ->> 'name', length(kind) + 2))
              WHEN after IS NULL THEN 'drops ' || (before ->> 'name')
              WHEN before IS NULL THEN 'creates ' || (after ->> 'name')
              ELSE 'changes ' || (before ->> 'name') END
  FROM (SELECT *, count(*) FILTER (WHERE kind = 'column' AND (before IS NULL OR after IS NULL))
                  OVER (PARTITION BY substring(item ->> 'key' FROM '[0-9]+/[0-9]+$')) > 0 AS with_column
        FROM undodb._each_difference(differences)) d
  WHERE (fate IS NULL OR item ? 'is_main') AND (kind = 'column' OR NOT with_column)
    AND NOT item @> '{"is_inherited": true}' AND (is_renamed OR undodb._needs_command(before, after))
  ORDER BY (item ? 'is_main') DESC, n
$$;
