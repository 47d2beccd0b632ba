-- Adjusts staged rows to what may stay as it is now: columns that are newer than the action and, when
-- merging, columns that the action did not change.

-- Follows the recorded updates backwards from each added row. A recursive query holds what it has seen in
-- memory, so it sees hashes, and only those of rows that were updated more than once.
CREATE OR REPLACE FUNCTION undodb._link_by_updates(span undodb.span, maps jsonb, root oid) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off SET hash_mem_multiplier = 1 SET work_mem = '4MB' AS $$
DECLARE
  seed bigint := undodb._random_seed();
BEGIN
  WITH RECURSIVE staged AS MATERIALIZED (
    SELECT id, side, hashtextextended(image, seed) AS version FROM pg_temp.undodb_rows WHERE relid = root AND side <> 0
      AND chain IS NULL
  ), updates AS MATERIALIZED (
    SELECT DISTINCT hashtextextended(before COLLATE "C", seed) AS before, hashtextextended(after COLLATE "C", seed) AS after
    FROM undodb._image_pairs(span, maps) WHERE relid = root AND op = 'update'
  ), last_updates (latest, earlier) AS (
    SELECT after, before FROM updates WHERE EXISTS (SELECT FROM staged WHERE side = 1 AND version = after)
  ), descent (latest, earlier) AS (
    SELECT * FROM last_updates WHERE NOT EXISTS (SELECT FROM staged WHERE side = -1 AND version = earlier)
    UNION
    SELECT d.latest, s.before FROM descent d JOIN updates s ON s.after = d.earlier
  ), origins AS (
    SELECT id, latest, row_number() OVER (PARTITION BY latest) AS copy
    FROM (SELECT w.id, min(d.latest) AS latest FROM staged w JOIN (TABLE last_updates UNION ALL TABLE descent) d ON d.earlier = w.version
          WHERE w.side = -1 GROUP BY w.id) traced
  ), links AS (
    SELECT a.id AS unit, unnest(ARRAY[a.id, o.id]) AS id
    FROM (SELECT id, version, row_number() OVER (PARTITION BY version) AS copy FROM staged WHERE side = 1) a
    JOIN origins o ON o.latest = a.version AND o.copy = a.copy
  )
  UPDATE pg_temp.undodb_rows w SET unit = links.unit FROM links WHERE w.id = links.id AND w.side <> 0;
END $$;

CREATE OR REPLACE FUNCTION undodb._link_by_key(root oid, key oid) RETURNS void
LANGUAGE plpgsql STRICT SET enable_nestloop = off AS $$
BEGIN
  IF (SELECT count(DISTINCT side) FROM pg_temp.undodb_rows WHERE relid = root AND side <> 0 AND unit IS NULL) < 2 THEN
    RETURN;
  END IF;
  WITH links AS (
    SELECT DISTINCT ON (same.id) same.id AS added, same.value::bigint AS removed
    FROM undodb._as_owner(root, format('SELECT a.id, b.id::pg_catalog.text FROM %s a JOIN %s b ON %s',
           undodb._staged_sql(root, 1), undodb._staged_sql(root, -1), undodb._same_key_sql(root, key, '(a.r)', '(b.r)'))) same
    JOIN pg_temp.undodb_rows a ON a.id = same.id AND a.unit IS NULL AND a.side = 1
    JOIN pg_temp.undodb_rows b ON b.id = same.value::bigint AND b.unit IS NULL AND b.side = -1
  )
  UPDATE pg_temp.undodb_rows w SET unit = added FROM links, unnest(ARRAY[added, removed]) member WHERE w.id = member AND w.side <> 0;
END $$;

-- Gives an added row and the removed row that it came from one unit.
CREATE OR REPLACE FUNCTION undodb._link_versions(span undodb.span, maps jsonb, root oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  UPDATE pg_temp.undodb_targets SET is_linked = true WHERE relid = root AND NOT is_linked;
  IF FOUND AND (SELECT count(DISTINCT side) FROM pg_temp.undodb_rows WHERE relid = root AND side <> 0) = 2 THEN
    PERFORM undodb._link_by_updates(span, maps, root);
    PERFORM undodb._link_by_key(root, undodb._identifying_key(root));
  END IF;
END $$;

-- A deleted row gets a value of its own in each newer column, since a default may be a sequence.
CREATE OR REPLACE FUNCTION undodb._backfill_deleted(root oid, newer_columns int[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  positions int[] := ARRAY(SELECT CASE WHEN n = ANY (newer_columns) THEN 0 ELSE n END
                           FROM generate_series(1, jsonb_array_length(undodb._columns(root))) n);
BEGIN
  UPDATE pg_temp.undodb_rows w SET original = w.image, image = undodb._rearrange(w.image, positions, undodb._fields(filled.value))
  FROM undodb._as_owner(root, format(
    'SELECT w.id, %s FROM pg_temp.undodb_rows w WHERE w.relid = %L AND w.side = -1 AND w.unit IS NULL',
    undodb._backfill_image_sql(root, newer_columns), root)) filled
  WHERE w.id = filled.id;
END $$;

-- What others may have written to the table since the plan's actions. An undo only cancels what is counted, or not, by
-- its action's state.
CREATE OR REPLACE FUNCTION undodb._later_work(plan undodb.plan, root oid) RETURNS undodb.span
LANGUAGE plpgsql AS $$
DECLARE
  since bigint := undodb._first_change(plan.span);
  later undodb.span := undodb._remaining(ARRAY(
    SELECT handle FROM undodb._actions_after(to_timestamp(since / 1e9 - 1))
    WHERE undone_by IS NULL AND NOT is_undo AND id NOT IN (SELECT unnest(plan.undone_actions))));
BEGIN
  later.layouts := ARRAY(SELECT id FROM undodb._layouts_of(root));
  RETURN later;
END $$;

-- The keys whose row that work deleted or gave another key, each with the last such change. A row that has the key now
-- is another one, and must not be merged with.
CREATE OR REPLACE FUNCTION undodb._departures_in(later undodb.span, maps jsonb, key_positions int[]) RETURNS TABLE (key text, change bigint)
LANGUAGE sql STABLE AS $$
  SELECT was, max(p.change)
  FROM (SELECT * FROM undodb._image_pairs(later, maps) WHERE op <> 'insert' OFFSET 0) p, undodb._key_text(p.before, key_positions) was
  WHERE p.after IS NULL OR was <> undodb._key_text(p.after, key_positions) GROUP BY was
$$;

CREATE OR REPLACE FUNCTION undodb._departures(plan undodb.plan, root oid, key_positions int[]) RETURNS TABLE (key text, change bigint)
LANGUAGE plpgsql STRICT AS $$
DECLARE
  later undodb.span := undodb._later_work(plan, root);
  maps jsonb := undodb._readable_maps(undodb._layouts_in(later));
BEGIN
  RETURN QUERY SELECT * FROM undodb._departures_in(later, maps, key_positions);
END $$;

CREATE OR REPLACE FUNCTION undodb._rebase(plan undodb.plan, maps jsonb) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  merging boolean := undodb._merges(plan);
  target record;
  key_positions int[];
BEGIN
  FOR target IN SELECT * FROM pg_temp.undodb_targets WHERE merging OR newer_columns <> '{}' LOOP
    PERFORM undodb._link_versions(plan.span, maps, target.relid);
    key_positions := undodb._identifying_positions(target.relid);
    -- The argument makes the history be read after the rows are locked, when no key can pass to another row any more.
    WITH changed AS MATERIALIZED (SELECT * FROM undodb._as_owner(target.relid, undodb._changed_since_sql(target.relid, true))),
    departed AS MATERIALIZED (
      SELECT * FROM undodb._departures(plan, (SELECT target.relid FROM changed HAVING count(*) > 0), key_positions) WHERE merging),
    rebased AS MATERIALIZED (
      SELECT a.id AS added_id, b.id AS removed_id, changed.value AS present, a.image AS added, coalesce(d.change > a.change, false) AS is_another,
             undodb._rebased(b.image, a.image, changed.value, target.rules) AS restored
      FROM changed
      JOIN pg_temp.undodb_rows a ON a.id = changed.id AND a.chain IS NULL
      JOIN pg_temp.undodb_rows b ON b.unit = a.unit AND b.side = -1
      LEFT JOIN departed d ON d.key = undodb._key_text(a.image, key_positions)
    ), strangers AS (
      INSERT INTO pg_temp.undodb_conflicts (row_id, relid, image, reason, witness_relid, witness)
      SELECT added_id, target.relid, added, 'its key has passed to another row', target.relid, present
      FROM rebased WHERE is_another AND present IS NOT NULL
    )
    UPDATE pg_temp.undodb_rows w SET original = w.image, image = version.image
    FROM rebased, LATERAL (VALUES (added_id, present), (removed_id, restored)) version (id, image)
    WHERE w.id = version.id AND restored IS NOT NULL AND NOT is_another;
    IF FOUND AND merging THEN
      UPDATE pg_temp.undodb_targets SET is_rebased = true WHERE relid = target.relid;
    END IF;
    IF target.newer_columns <> '{}' THEN
      PERFORM undodb._backfill_deleted(target.relid, target.newer_columns);
    END IF;
  END LOOP;
END $$;
