-- The checks that an undo did exactly what was meant. Each raises UDX01 if it did not.

-- Whether an error says that the table will not take a write. A user's function can raise any code, so this
-- lists the others: trouble with the transaction or the server, undodb's refusals, and mistakes in SQL.
CREATE OR REPLACE FUNCTION undodb._is_rejection(state text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT left(state, 2) NOT IN ('08', '25', '40', '42', '53', '54', '55', '57', '58', 'XX', 'UD')
      OR state IN ('UDX01', '42501', '42P01', '42704', '42883', '42725')  -- the last four: a value names no one object
$$;

CREATE OR REPLACE FUNCTION undodb._random_seed() RETURNS bigint
LANGUAGE sql AS $$
  SELECT ('x' || right(gen_random_uuid()::text, 12))::bit(48)::bigint
$$;

-- Sums of these, under a random seed, compare two multisets of images in one pass.
CREATE OR REPLACE FUNCTION undodb._weight(side int, image text, seed bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
  SELECT side * (hashtextextended(image COLLATE "C", seed) >> 1)
$$;

CREATE OR REPLACE FUNCTION undodb._verify_recorded(all_mapped boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT all_mapped OR (undodb._latest_action()).tier <> 'reversible' THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = 'restoring the rows could not be recorded';
  END IF;
END $$;

-- The undo's own recorded effect must cancel the staged rows.
CREATE OR REPLACE FUNCTION undodb._verify_staged(own undodb.span) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  seed bigint := undodb._random_seed();
  layout_ids bigint[] := undodb._layouts_in(own);
  maps jsonb := undodb._maps(layout_ids);
  differing oid;
BEGIN
  PERFORM undodb._verify_recorded(jsonb_array_length(maps) = cardinality(layout_ids));
  SELECT relid INTO differing
  FROM (SELECT relid, side, image COLLATE "C" FROM undodb._images(own, maps)
        UNION ALL
        SELECT relid, side, image FROM pg_temp.undodb_rows WHERE side <> 0) both_ways
  GROUP BY relid HAVING sum(undodb._weight(side, image, seed)) <> 0;
  IF FOUND THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('the rows of %s would not come back exactly as they were', differing::regclass);
  END IF;
END $$;

-- One side of each change is weighed at a time, as it is read, so that huge images are never in memory together.
CREATE OR REPLACE FUNCTION undodb._change_weights(span undodb.span, seed bigint) RETURNS TABLE (layout bigint, weight numeric)
LANGUAGE sql STABLE AS $$
  (SELECT layout, (SELECT sum(undodb._weight(1, image, seed)) FROM (SELECT unnest(c.after)) images (image))
   FROM undodb._changes_in(span) c OFFSET 0)
  UNION ALL
  (SELECT layout, (SELECT sum(undodb._weight(-1, image, seed)) FROM (SELECT unnest(c.before)) images (image))
   FROM undodb._changes_in(span) c OFFSET 0)
$$;

CREATE OR REPLACE FUNCTION undodb._batch_weight(change undodb.row_changes, seed bigint) RETURNS numeric
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN (SELECT sum(undodb._weight(1, new, seed) + undodb._weight(-1, old, seed))
          FROM (SELECT unnest(change.before), unnest(change.after)) images (old, new));
END $$;

-- The undo's own recorded effect must cancel that of the actions, with the "shifts" that merging made.
CREATE OR REPLACE FUNCTION undodb._verify_replay(span undodb.span, own undodb.span, maps jsonb, shifts jsonb, seed bigint) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
  PERFORM undodb._verify_recorded(maps IS NOT NULL);
  PERFORM FROM (SELECT * FROM undodb._change_weights(span, seed) UNION ALL SELECT * FROM undodb._change_weights(own, seed)
                UNION ALL SELECT * FROM jsonb_to_recordset(shifts) s (layout bigint, weight numeric)) both_ways
  JOIN jsonb_to_recordset(maps) m (layout bigint, relid oid) USING (layout)
  GROUP BY relid HAVING sum(weight) <> 0;
  IF FOUND THEN
    RAISE SQLSTATE 'UDX01';
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._children(roots oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(SELECT undodb._with_partitions(f.conrelid) FROM unnest(roots) root, undodb._references_to(root) f);
END $$;

CREATE OR REPLACE FUNCTION undodb._counters_before(roots oid[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN undodb._read_counters(undodb._children(roots) || ARRAY(SELECT undodb._write_locked_tables()));
END $$;

-- No unrecorded table may have been written. A trigger that was marked to keep firing may write where it
-- likes, so with one present only the foreign keys' cascades are looked at.
CREATE OR REPLACE FUNCTION undodb._verify_no_stray_writes(roots oid[], reading jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  parts oid[] := ARRAY(SELECT undodb._with_partitions(root) FROM unnest(roots) root);
  watched oid[];
  stray oid;
BEGIN
  IF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (parts) AND tgenabled <> 'D'
             AND CASE WHEN tgfoid <> ALL (undodb._recorders()) THEN undodb._keeps_firing(oid) END) THEN
    watched := undodb._children(roots);
  ELSE
    watched := ARRAY(SELECT c.oid FROM pg_class c WHERE c.oid = ANY (ARRAY(SELECT undodb._write_locked_tables()))
                     AND c.relkind = 'r' AND c.relpersistence <> 't'
                     AND undodb._is_user_schema((SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace)));
  END IF;
  SELECT relid INTO stray FROM undodb._written_since(reading, watched) WHERE relid <> ALL (parts) AND NOT undodb._is_recorded(relid);
  IF FOUND THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('restoring the rows would change %s, which is not recorded', stray::regclass);
  END IF;
END $$;
