-- Adjusts staged rows to what may stay as it is now: columns that are newer than the action and, when
-- merging, columns that the action did not change.

-- Gives an added row and the removed row that it came from one unit: by following the recorded updates
-- backwards, and for what is left, by key.
CREATE OR REPLACE FUNCTION undodb._link_versions(ids bigint[], maps jsonb, home oid) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  key oid := undodb._identifying_key(home);
BEGIN
  UPDATE pg_temp.undodb_targets SET is_linked = true WHERE relid = home AND NOT is_linked;
  IF NOT FOUND THEN
    RETURN;
  END IF;

  WITH RECURSIVE steps AS MATERIALIZED (
    SELECT DISTINCT before COLLATE "C", after COLLATE "C" FROM undodb._image_pairs(ids, maps) WHERE relid = home AND op = 'update'
  ), descent (latest, earlier) AS (
    SELECT image, image FROM pg_temp.undodb_rows WHERE relid = home AND side = 1
    UNION
    SELECT d.latest, s.before FROM descent d JOIN steps s ON s.after = d.earlier
  ), origins AS (
    SELECT id, latest, row_number() OVER (PARTITION BY latest) AS copy
    FROM (SELECT w.id, min(d.latest) AS latest FROM pg_temp.undodb_rows w JOIN descent d ON d.earlier = w.image
          WHERE w.relid = home AND w.side = -1 GROUP BY w.id) traced
  ), links AS (
    SELECT a.id AS unit, unnest(ARRAY[a.id, o.id]) AS id
    FROM (SELECT id, image, row_number() OVER (PARTITION BY image) AS copy FROM pg_temp.undodb_rows WHERE relid = home AND side = 1) a
    JOIN origins o ON o.latest = a.image AND o.copy = a.copy
  )
  UPDATE pg_temp.undodb_rows w SET unit = links.unit FROM links WHERE w.id = links.id;

  IF key IS NOT NULL THEN
    WITH links AS (
      SELECT DISTINCT ON (same.id) same.id AS added, same.value::bigint AS removed
      FROM undodb._as_owner(home, format('SELECT a.id, b.id::pg_catalog.text FROM %s a JOIN %s b ON %s',
             undodb._staged_sql(home, 1), undodb._staged_sql(home, -1), undodb._same_key_sql(home, key, '(a.r)', '(b.r)'))) same
      JOIN pg_temp.undodb_rows a ON a.id = same.id AND a.unit IS NULL
      JOIN pg_temp.undodb_rows b ON b.id = same.value::bigint AND b.unit IS NULL
    )
    UPDATE pg_temp.undodb_rows w SET unit = added FROM links, unnest(ARRAY[added, removed]) member WHERE w.id = member;
  END IF;
END $$;

-- The row to restore, given how it is at present, or NULL if a column that the undo must set has moved on.
CREATE OR REPLACE FUNCTION undodb._rebased(removed text, added text, present text, newer_columns int[], merging boolean)
RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
  before_action text[] := undodb._fields(removed);
  after_action text[] := undodb._fields(added);
  result text[] := undodb._fields(present);
BEGIN
  FOR i IN 1 .. cardinality(result) LOOP
    CONTINUE WHEN i = ANY (newer_columns) OR (merging AND before_action[i] = after_action[i]);
    IF result[i] <> after_action[i] THEN
      RETURN NULL;
    END IF;
    result[i] := before_action[i];
  END LOOP;
  RETURN undodb._from_fields(result);
END $$;

-- A deleted row gets a value of its own in each newer column, since a default may be a sequence.
CREATE OR REPLACE FUNCTION undodb._backfill_deleted(home oid, newer_columns int[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  positions int[] := ARRAY(SELECT CASE WHEN n = ANY (newer_columns) THEN 0 ELSE n END
                           FROM generate_series(1, jsonb_array_length(undodb._columns(home))) n);
BEGIN
  UPDATE pg_temp.undodb_rows w SET image = undodb._rearrange(w.image, positions, undodb._fields(filled.value))
  FROM undodb._as_owner(home, format('SELECT w.id, %s FROM pg_temp.undodb_rows w WHERE w.relid = %L AND w.side = -1 AND w.unit IS NULL',
                                     undodb._backfill_image_sql(home, newer_columns), home)) filled
  WHERE w.id = filled.id;
END $$;

CREATE OR REPLACE FUNCTION undodb._rebase(ids bigint[], maps jsonb, merging boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  target record;
BEGIN
  FOR target IN SELECT * FROM pg_temp.undodb_targets WHERE merging OR newer_columns <> '{}' LOOP
    PERFORM undodb._link_versions(ids, maps, target.relid);
    WITH rebased AS MATERIALIZED (
      SELECT a.id AS added_id, b.id AS removed_id, changed.value AS present,
             undodb._rebased(b.image, a.image, changed.value, target.newer_columns, merging) AS restored
      FROM undodb._as_owner(target.relid, undodb._changed_since_sql(target.relid)) changed
      JOIN pg_temp.undodb_rows a ON a.id = changed.id
      JOIN pg_temp.undodb_rows b ON b.unit = a.unit AND b.side = -1
    )
    UPDATE pg_temp.undodb_rows w SET image = version.image
    FROM rebased, LATERAL (VALUES (added_id, present), (removed_id, restored)) version (id, image)
    WHERE w.id = version.id AND restored IS NOT NULL;
    IF target.newer_columns <> '{}' THEN
      PERFORM undodb._backfill_deleted(target.relid, target.newer_columns);
    END IF;
  END LOOP;
END $$;
