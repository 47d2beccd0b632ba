-- Cascades into tables that do not record them. A shard's recorder does not look for those, so the coordinator does, as it reads.

CREATE OR REPLACE FUNCTION undodb._present_cascade_shapes() RETURNS SETOF undodb.former_cascades
LANGUAGE sql STABLE AS $$
  SELECT undodb._shape(l.table_id, l.columns), until, format('a foreign key may have changed rows of %s, which was not recorded', f.conrelid::regclass)
  FROM pg_constraint f, LATERAL (
    SELECT CASE WHEN undodb._is_recorded(f.conrelid) THEN undodb._last_table_event(f.conrelid, 'gap') ELSE 9223372036854775807 END
    WHERE NOT undodb._is_allowed_table(f.conrelid) OFFSET 0) blind (until), undodb._layouts_of(f.confrelid) l
  WHERE f.contype = 'f' AND ARRAY[f.confupdtype, f.confdeltype] && '{c,n,d}' AND f.confrelid IN (SELECT logicalrelid FROM pg_dist_partition)
    AND until IS NOT NULL
$$;

-- The shapes whose updates and deletes, until some id, may have cascaded so.
CREATE OR REPLACE FUNCTION undodb._unrecorded_cascade_shapes() RETURNS TABLE (shape bigint, until bigint, reason text)
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb._present_cascade_shapes() UNION ALL SELECT * FROM undodb.former_cascades
$$;

-- Before a schema change, which may drop any of the keys.
CREATE OR REPLACE FUNCTION undodb._note_cascades() RETURNS void
LANGUAGE sql AS $$
  INSERT INTO undodb.former_cascades SELECT * FROM undodb._present_cascade_shapes()
$$;

-- After it. It has waited for every write that a dropped key could follow.
CREATE OR REPLACE FUNCTION undodb._keep_dropped_cascades() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM undodb.former_cascades WHERE undodb._is_own_row(xmin)) THEN
    DELETE FROM undodb.former_cascades f WHERE f IN (SELECT p FROM undodb._present_cascade_shapes() p) AND undodb._is_own_row(xmin);
    UPDATE undodb.former_cascades SET until = undodb._id_at(clock_timestamp()) WHERE until = 9223372036854775807;
  END IF;
END $$;
