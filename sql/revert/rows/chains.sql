-- A row that several of the actions changed. Another writer may have come between two of them, so their changes are
-- not added up. Each is a link in the row's chain, and is taken back in turn, newest first, starting from the row as it
-- is now. Only the chain's two ends are then staged and written. Once a link is left, so are all the older ones.
--
-- An undo that keeps to some rows or columns, or that merges by column, makes every change a link, so that it can choose
-- among them.

-- For what has no sure answer in one piece. See in_parts.sql.
CREATE OR REPLACE FUNCTION undodb._take_in_parts(root oid, why text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('UDX10', why, undodb._table_name(root))
$$;

CREATE OR REPLACE FUNCTION undodb._identifying_positions(root oid) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT undodb._key_positions(root, columns) FROM undodb._keys(root) WHERE index_id = undodb._identifying_key(root));
END $$;

-- Without a key, a row that one action added cancels an equal row that a newer action removed, and not an older one.
CREATE OR REPLACE FUNCTION undodb._cancel_keyless(root oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  WITH running AS (
    SELECT id, image, side, action, sum(side) OVER (PARTITION BY image ORDER BY change DESC, id) AS depth,
           row_number() OVER (PARTITION BY image, side ORDER BY change DESC, id) AS copy
    FROM pg_temp.undodb_rows WHERE relid = root
  ), shared AS (
    SELECT image, greatest(max(depth), 0) AS needed, sum(side) AS net FROM running GROUP BY image HAVING min(action) <> max(action)
  ), cancelled AS (
    DELETE FROM pg_temp.undodb_rows WHERE id IN (
      SELECT id FROM running JOIN shared USING (image) WHERE copy > CASE side WHEN 1 THEN needed ELSE needed - net END)
  )
  UPDATE pg_temp.undodb_targets SET is_netted = true WHERE relid = root AND EXISTS (SELECT FROM shared);
END $$;

-- Marks the staged rows whose key several actions wrote. Returns whether there are any.
CREATE OR REPLACE FUNCTION undodb._mark_chains(root oid, key_positions int[]) RETURNS boolean
LANGUAGE plpgsql SET enable_nestloop = off AS $$
BEGIN
  UPDATE pg_temp.undodb_rows w SET chain = k.chain, unit = k.unit
  FROM (SELECT id, min(id) OVER whole AS chain, min(id) OVER (PARTITION BY key, action) AS unit,
               min(action) OVER whole <> max(action) OVER whole AS is_shared
        FROM (SELECT id, action, undodb._key_text(image, key_positions) AS key FROM pg_temp.undodb_rows WHERE relid = root) keyed
        WINDOW whole AS (PARTITION BY key)) k
  WHERE w.id = k.id AND k.is_shared;
  IF NOT FOUND THEN
    RETURN false;
  ELSIF EXISTS (SELECT FROM pg_temp.undodb_rows WHERE relid = root AND chain IS NOT NULL GROUP BY unit, side HAVING count(*) > 1) THEN
    PERFORM undodb._take_in_parts(root, 'several of its rows shared a key');
  END IF;
  RETURN true;
END $$;

CREATE OR REPLACE FUNCTION undodb._updates_keys(span undodb.span, maps jsonb, root oid, key_positions int[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (SELECT FROM (SELECT * FROM undodb._image_pairs(span, maps) WHERE relid = root AND op = 'update' OFFSET 0) pairs
                 WHERE undodb._key_text(before, key_positions) <> undodb._key_text(after, key_positions));
END $$;

-- The row after each link's undo, as far as they succeed. NULL stands for no row. If it "yields", a column that cannot be
-- merged stays as it is, for all the older links too. A link that "was_of_another" row is never merged.
CREATE OR REPLACE FUNCTION undodb._unwind(present text, removed text[], added text[], was_of_another boolean[],
                                          rules undodb.column_rule[], yields boolean)
RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  states text[] := '{}';
  has_yielded boolean := false;
  restored text;
BEGIN
  FOR i IN 1 .. cardinality(added) LOOP
    IF num_nulls(present, removed[i], added[i]) > 0 THEN
      EXIT WHEN present IS DISTINCT FROM added[i] OR has_yielded;
      restored := removed[i];
    ELSIF present = added[i] AND NOT rules && '{kept,guarded}' THEN
      restored := removed[i];
    ELSE
      EXIT WHEN was_of_another[i] AND present <> added[i];
      restored := undodb._rebased(removed[i], added[i], present, rules);
      IF restored IS NULL THEN
        EXIT WHEN NOT yields;
        has_yielded := true;
        rules := undodb._yielding(rules, removed[i], added[i], present);
        restored := undodb._rebased(removed[i], added[i], present, rules);
        EXIT WHEN restored IS NULL;
      END IF;
    END IF;
    present := restored;
    states := array_append(states, present);
  END LOOP;
  RETURN states;
END $$;

-- For each chain, the row that its key has now, which is locked so that the answer stays true.
CREATE OR REPLACE FUNCTION undodb._read_chain_ends(root oid) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  key oid := undodb._identifying_key(root);
BEGIN
  IF key IS NULL THEN  -- the write itself finds out
    UPDATE pg_temp.undodb_links SET present = added WHERE relid = root;
    RETURN;
  END IF;
  INSERT INTO pg_temp.undodb_rows (id, relid, owner, side, image)
  SELECT DISTINCT ON (chain) id, root, (SELECT relowner FROM pg_class WHERE oid = root), 0, coalesce(added, removed)
  FROM pg_temp.undodb_links WHERE relid = root AND NOT is_left ORDER BY chain, change DESC;
  UPDATE pg_temp.undodb_links l SET present = live.value
  FROM undodb._as_owner(root, format('SELECT s.id, (SELECT %s FROM %s t WHERE %s LIMIT 1 FOR NO KEY UPDATE) FROM %s s',
         undodb._live_image_sql(root), undodb._table_source(root), undodb._same_key_sql(root, key, 't', '(s.r)'),
         undodb._staged_sql(root, 0))) live
  WHERE l.id = live.id AND live.value IS NOT NULL;
  DELETE FROM pg_temp.undodb_rows WHERE side = 0;
END $$;

-- Works out what each link finds and leaves, and notes the first that fails in each chain as a conflict.
CREATE OR REPLACE FUNCTION undodb._unwind_chains(plan undodb.plan, root oid, rules undodb.column_rule[], yields boolean) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  key_positions int[] := undodb._identifying_positions(root);
BEGIN
  WITH departed AS MATERIALIZED (SELECT * FROM undodb._departures(plan, root, key_positions)
                                 WHERE rules && '{plain,counter,bookkeeping}'),
  chains AS MATERIALIZED (
    SELECT ids, live, undodb._unwind(live, removed, added, was_of_another, rules, yields) AS states
    FROM (SELECT array_agg(id) AS ids, (array_agg(present))[1] AS live, array_agg(removed) AS removed, array_agg(added) AS added,
                 array_agg(was_of_another) AS was_of_another
          FROM (SELECT l.*, d.change > l.change AS was_of_another FROM pg_temp.undodb_links l
                LEFT JOIN departed d ON d.key = undodb._key_text(coalesce(added, removed), key_positions)
                WHERE relid = root AND NOT is_left ORDER BY chain, l.change DESC) newest_first
          GROUP BY chain) gathered
  ), unwound AS (
    UPDATE pg_temp.undodb_links l SET present = s.present, restored = s.restored, is_left = s.n > cardinality(c.states),
           in_part = CASE WHEN yields THEN undodb._yielded(rules, l.removed, l.added, s.present, s.restored) END
    FROM chains c, unnest(c.ids, array_prepend(c.live, c.states), c.states) WITH ORDINALITY s (id, present, restored, n)
    WHERE l.id = s.id
    RETURNING l.*, s.n = cardinality(c.states) + 1 AS has_failed
  )
  INSERT INTO pg_temp.undodb_conflicts (row_id, relid, image, reason, witness_relid, witness, is_changed, removed, added, present)
  SELECT id, root, coalesce(added, removed),
         CASE WHEN present IS NULL THEN 'the row was deleted later' WHEN added IS NULL THEN 'another row has taken its key'
              WHEN in_part IS NOT NULL THEN 'the row was changed later, so only its other columns are undone'
              ELSE 'the row was changed later' END,
         root, coalesce(present, added), added IS NOT NULL, removed, added, present
  FROM unwound WHERE has_failed OR in_part IS NOT NULL;
END $$;

-- Stages the two ends of the table's chains, or of some.
CREATE OR REPLACE FUNCTION undodb._stage_chain_ends(root oid, chains bigint[] DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  last_id bigint := greatest((SELECT max(id) FROM pg_temp.undodb_rows), (SELECT max(id) FROM pg_temp.undodb_links),
                             (SELECT max(row_id) FROM pg_temp.undodb_conflicts));
BEGIN
  INSERT INTO pg_temp.undodb_rows (id, unit, chain, relid, owner, side, image)
  SELECT last_id + row_number() OVER (), CASE WHEN num_nulls(present, restored) = 0 THEN chain END, chain, root,
         (SELECT relowner FROM pg_class WHERE oid = root), side, image
  FROM (SELECT DISTINCT ON (chain) chain, present, last_value(restored) OVER whole AS restored FROM pg_temp.undodb_links
        WHERE relid = root AND NOT is_left AND (chains IS NULL OR chain IN (SELECT unnest(chains)))
        WINDOW whole AS (PARTITION BY chain ORDER BY change DESC ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
        ORDER BY chain, change DESC) ends,
       LATERAL (VALUES (1, present), (-1, restored)) sides (side, image)
  WHERE present IS DISTINCT FROM restored AND image IS NOT NULL;
  PERFORM undodb._analyze_rows();
END $$;

-- Leaves the links that are outside the selection.
CREATE OR REPLACE FUNCTION undodb._select_links(plan undodb.plan, root oid, rules undodb.column_rule[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  selection undodb.selection := plan.selection;
  positions int[] := undodb._key_positions(root, ARRAY(SELECT key FROM jsonb_each_text(selection.row_key) ORDER BY key));
  wanted text[] := ARRAY(SELECT value FROM jsonb_each_text(selection.row_key) ORDER BY key);
BEGIN
  -- Its older changes lie under another key, where the rewind would not look.
  IF plan.moment IS NOT NULL AND EXISTS (
       SELECT FROM pg_temp.undodb_links WHERE relid = root AND num_nulls(removed, added) = 0
         AND undodb._image_has(removed, positions, wanted) <> undodb._image_has(added, positions, wanted)) THEN
    PERFORM undodb._raise_failure(ARRAY[root], 'that row''s key has changed since, so it cannot be rewound alone');
  END IF;
  UPDATE pg_temp.undodb_links SET is_left = true WHERE relid = root AND (
    selection.row_key IS NOT NULL AND NOT (undodb._image_has(removed, positions, wanted) OR undodb._image_has(added, positions, wanted))
    OR selection.columns IS NOT NULL AND (undodb._rebased(removed, added, added, rules) <> added) IS NOT TRUE);
END $$;

CREATE OR REPLACE FUNCTION undodb._follow_chains(plan undodb.plan, maps jsonb, root oid, rules undodb.column_rule[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  selects boolean := num_nonnulls((plan.selection).columns, (plan.selection).row_key) > 0;
  yields boolean := plan.on_conflict = 'merge_by_column' AND undodb._identifying_key(root) IS NOT NULL;
  has_several boolean := cardinality(undodb._actions_in(plan.span)) > 1;
  key_positions int[] := CASE WHEN has_several THEN undodb._identifying_positions(root) END;
BEGIN
  IF key_positions IS NOT NULL THEN
    -- A row whose key changed lies in two chains, which is sound only while all of both is taken back as it stands.
    IF undodb._mark_chains(root, key_positions) AND (selects OR undodb._merges(plan) OR undodb._skips(plan)) THEN
      PERFORM undodb._take_in_parts(root, 'its keys were changed') WHERE undodb._updates_keys(plan.span, maps, root, key_positions);
    END IF;
  ELSIF has_several THEN
    PERFORM undodb._cancel_keyless(root);
    PERFORM undodb._take_in_parts(root, 'it has no key') FROM pg_temp.undodb_targets WHERE relid = root AND is_netted AND selects;
  END IF;
  IF selects OR yields THEN
    PERFORM undodb._link_versions(plan.span, maps, root);
    UPDATE pg_temp.undodb_rows SET chain = coalesce(unit, id), unit = coalesce(unit, id) WHERE relid = root AND chain IS NULL;
  ELSIF key_positions IS NULL THEN
    RETURN;
  END IF;

  WITH chained AS (DELETE FROM pg_temp.undodb_rows WHERE relid = root AND chain IS NOT NULL RETURNING *)
  INSERT INTO pg_temp.undodb_links (id, chain, relid, action, change, removed, added)
  SELECT min(id), chain, root, action, max(change), min(image) FILTER (WHERE side = -1), min(image) FILTER (WHERE side = 1)
  FROM chained GROUP BY chain, unit, action;
  IF FOUND THEN
    PERFORM undodb._select_links(plan, root, rules) WHERE selects;
    PERFORM undodb._read_chain_ends(root);
    PERFORM undodb._unwind_chains(plan, root, rules, yields);
    UPDATE pg_temp.undodb_links SET in_part = rules WHERE relid = root AND in_part IS NULL AND (plan.selection).columns IS NOT NULL;
    PERFORM undodb._stage_chain_ends(root);
    UPDATE pg_temp.undodb_targets SET is_rebased = true WHERE relid = root AND (selects OR undodb._merges(plan));
  END IF;
END $$;

-- A constraint is in the way of these chains' ends, so each gives up its oldest link, and is staged again.
CREATE OR REPLACE FUNCTION undodb._shorten_chains(root oid, chains bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  UPDATE pg_temp.undodb_links SET is_left = true WHERE id IN (
    SELECT DISTINCT ON (chain) id FROM pg_temp.undodb_links WHERE chain IN (SELECT unnest(chains)) AND NOT is_left ORDER BY chain, change);
  PERFORM undodb._stage_chain_ends(root, chains);
END $$;
