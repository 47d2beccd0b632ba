-- Reduces actions to their net effect per table, in temporary tables: the images that they added, and those
-- that they removed. That needs no order, and covers upserts, MERGE and keyless tables alike.

CREATE OR REPLACE FUNCTION undodb._create_work_tables() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  CREATE TEMPORARY TABLE undodb_targets (
    relid oid NOT NULL,
    owner oid NOT NULL,
    blanks_generated boolean NOT NULL,  -- images are compared without their generated columns
    newer_columns int[] NOT NULL,       -- positions of columns that no image has
    is_linked boolean NOT NULL DEFAULT false,
    is_rebased boolean NOT NULL DEFAULT false,
    orphaned_keys oid[] NOT NULL DEFAULT '{}',  -- NOT VALID foreign keys that rows to restore have always broken
    has_unfinished_check boolean NOT NULL DEFAULT false
  );
  CREATE TEMPORARY TABLE undodb_rows (
    id bigint NOT NULL,
    unit bigint,         -- shared by two versions of one row
    relid oid NOT NULL,
    owner oid NOT NULL,
    side int NOT NULL,   -- 1 added, -1 removed, 0 a key to look for
    image text COLLATE "C" NOT NULL
  );
  CREATE TEMPORARY TABLE undodb_conflicts (
    found_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    row_id bigint,
    relid oid,
    table_name text,
    image text COLLATE "C",
    reason text NOT NULL,
    witness_relid oid,           -- the later row that is in the way, by which its author is found
    witness text COLLATE "C"
  );
END $$;

-- From the text of an array of one. A cast to text[] would split a box at its commas.
CREATE OR REPLACE FUNCTION undodb._only_element(array_text text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN array_text LIKE '{"%' THEN (array_text::text[])[1] ELSE substr(array_text, 2, length(array_text) - 2) END
$$;

-- SQL for the value that a column takes in a row that is older than the column.
CREATE OR REPLACE FUNCTION undodb._backfill_sql(root oid, col pg_attribute) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT coalesce(
    (SELECT format('%L::%s', undodb._only_element(textin(array_out(a.attmissingval))), format_type(col.atttypid, col.atttypmod))
     FROM undodb._with_partitions(root) part JOIN pg_attribute a ON a.attrelid = part
     WHERE a.attname = col.attname AND a.atthasmissing LIMIT 1),
    (SELECT format('(%s)::%s', pg_get_expr(adbin, adrelid), format_type(col.atttypid, col.atttypmod))
     FROM pg_attrdef WHERE adrelid = root AND adnum = col.attnum AND col.attgenerated = ''),
    (SELECT format('pg_catalog.nextval(%s::pg_catalog.oid)', sequence_id)
     FROM undodb._owned_sequences(root) WHERE column_number = col.attnum AND col.attidentity <> ''),
    (SELECT format('(%s)::%s', pg_get_expr(typdefaultbin, 0), format_type(oid, NULL))
     FROM pg_type WHERE oid = col.atttypid AND typdefaultbin IS NOT NULL AND col.attgenerated = ''),
    'NULL')
$$;

-- SQL for an image that holds the backfill at these positions, and nothing elsewhere.
CREATE OR REPLACE FUNCTION undodb._backfill_image_sql(root oid, positions int[]) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('pg_catalog.textin(pg_catalog.record_out(ROW(%s)))',
                string_agg(CASE WHEN n = ANY (positions) THEN undodb._backfill_sql(root, a) ELSE 'NULL' END, ', ' ORDER BY n))
  FROM (SELECT attnum, row_number() OVER (ORDER BY attnum) AS n FROM pg_attribute
        WHERE attrelid = root AND attnum > 0 AND NOT attisdropped) placed
  JOIN pg_attribute a ON a.attrelid = root AND a.attnum = placed.attnum
$$;

CREATE OR REPLACE FUNCTION undodb._blanks_generated(root oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM pg_temp.undodb_targets WHERE relid = root AND blanks_generated);
END $$;

-- How to turn a layout's images into those of its root today: {layout, relid, positions, fill}, with no
-- positions where they are the same already.
CREATE OR REPLACE FUNCTION undodb._map(layout undodb.layouts, rel oid) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  root oid := undodb._partition_root(rel);
  positions int[] := undodb._positions(layout, rel);
  newer int[] := array_positions(positions, 0);
  fill text[] := array_fill(''::text, ARRAY[cardinality(positions)]);
  map jsonb := jsonb_build_object('layout', layout.id, 'relid', root::bigint);
BEGIN
  IF newer <> '{}' THEN
    SELECT undodb._fields(value) INTO fill
    FROM undodb._as_owner(root, 'SELECT 0::pg_catalog.int8, ' || undodb._backfill_image_sql(root, newer));
  END IF;
  IF undodb._blanks_generated(root) THEN
    positions := ARRAY(SELECT CASE WHEN c ? 'generated' THEN 0 ELSE positions[n] END
                       FROM jsonb_array_elements(undodb._columns(root)) WITH ORDINALITY e (c, n));
  END IF;
  IF positions = ARRAY(SELECT generate_series(1, jsonb_array_length(layout.columns))) THEN
    RETURN map;
  END IF;
  RETURN map || jsonb_build_object('positions', positions, 'fill', fill);
END $$;

-- The maps of those layouts that have one.
CREATE OR REPLACE FUNCTION undodb._maps(layout_ids bigint[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(undodb._map(l, rel)), '[]') FROM undodb.layouts l, undodb._layout_table(l) rel
    WHERE l.id = ANY (layout_ids) AND undodb._why_unmappable(l, rel) IS NULL);
END $$;

-- Fills undodb_targets, and notes as conflicts the tables that have changed too much.
CREATE OR REPLACE FUNCTION undodb._choose_targets(span undodb.span, merging boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_in(span);
BEGIN
  WITH judged AS MATERIALIZED (
    SELECT l.id, l.table_name, undodb._partition_root(rel) AS root,
           coalesce(undodb._why_unmappable(l, rel), undodb._why_outdated(span, l, rel)) AS obstacle,
           array_positions(undodb._positions(l, rel), 0) AS newer
    FROM undodb.layouts l, undodb._layout_table(l) rel WHERE l.id = ANY (layout_ids)
  ), lost AS (
    INSERT INTO pg_temp.undodb_conflicts (table_name, reason)
    SELECT DISTINCT coalesce(undodb._table_name(root), table_name), 'the table ' || obstacle FROM judged WHERE obstacle IS NOT NULL
  )
  INSERT INTO pg_temp.undodb_targets (relid, owner, blanks_generated, newer_columns)
  SELECT root, (SELECT relowner FROM pg_class WHERE oid = root), merging OR bool_or(newer <> '{}'),
         ARRAY(SELECT n FROM judged other, unnest(other.newer) n WHERE other.root = judged.root
               GROUP BY n HAVING count(*) = (SELECT count(*) FROM judged each_one WHERE each_one.root = judged.root))
  FROM judged WHERE root IS NOT NULL GROUP BY root HAVING count(obstacle) = 0;
END $$;

CREATE OR REPLACE FUNCTION undodb._mapped(image text, positions int[], fill text[]) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN positions IS NULL OR image IS NULL THEN image ELSE undodb._rearrange(image, positions, fill) END
$$;

-- The actions' rows before and after, in today's layout.
CREATE OR REPLACE FUNCTION undodb._image_pairs(span undodb.span, maps jsonb)
RETURNS TABLE (relid oid, op text, before text, after text)
LANGUAGE sql STABLE AS $$
  SELECT relid, op, undodb._mapped(before, positions, fill), undodb._mapped(after, positions, fill)
  FROM (SELECT m.relid, m.positions, m.fill, c.op, unnest(c.before) AS before, unnest(c.after) AS after
        FROM undodb._changes_in(span) c JOIN jsonb_to_recordset(maps) m (layout bigint, relid oid, positions int[], fill text[]) USING (layout)) pairs
$$;

-- The same as single images, counting 1 if added and -1 if removed.
CREATE OR REPLACE FUNCTION undodb._images(span undodb.span, maps jsonb) RETURNS TABLE (relid oid, side int, image text)
LANGUAGE sql STABLE AS $$
  SELECT relid, side, undodb._mapped(image, positions, fill)
  FROM (SELECT m.relid, m.positions, m.fill, s.side, unnest(CASE s.side WHEN 1 THEN c.after ELSE c.before END) AS image
        FROM undodb._changes_in(span) c JOIN jsonb_to_recordset(maps) m (layout bigint, relid oid, positions int[], fill text[]) USING (layout),
             (VALUES (-1), (1)) s (side) OFFSET 0) images
  WHERE image IS NOT NULL
$$;

-- Lets each owner read the staged rows of its own tables, and no others.
CREATE OR REPLACE FUNCTION undodb._share_rows_with(table_owner oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF table_owner = undodb._installer() THEN
    RETURN;
  END IF;
  IF NOT (SELECT relrowsecurity FROM pg_class WHERE oid = 'pg_temp.undodb_rows'::regclass) THEN
    PERFORM undodb._own_ddl('ALTER TABLE pg_temp.undodb_rows ENABLE ROW LEVEL SECURITY');
    CREATE POLICY own_tables ON pg_temp.undodb_rows USING (owner = (SELECT oid FROM pg_roles WHERE rolname = current_user));
  END IF;
  EXECUTE format('GRANT SELECT ON pg_temp.undodb_rows TO %s', table_owner::regrole);
END $$;

CREATE OR REPLACE FUNCTION undodb._stage(span undodb.span, maps jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  owners jsonb := (SELECT jsonb_object_agg(relid, owner::bigint) FROM pg_temp.undodb_targets);
BEGIN
  INSERT INTO pg_temp.undodb_rows (id, relid, owner, side, image)
  SELECT row_number() OVER (), relid, (owners -> relid::text)::bigint, CASE WHEN net > 0 THEN 1 ELSE -1 END, image
  FROM (SELECT relid, image, net, generate_series(1, abs(net))
        FROM (SELECT relid, image COLLATE "C", sum(side) AS net FROM undodb._images(span, maps) GROUP BY 1, 2) summed
        WHERE net <> 0) copies;
  PERFORM undodb._share_rows_with(owner) FROM pg_temp.undodb_targets GROUP BY owner;
  PERFORM undodb._analyze_rows();
END $$;

-- Unmeasured, a temporary table looks empty to the planner, which then joins it in nested loops.
CREATE OR REPLACE FUNCTION undodb._analyze_rows() RETURNS void
LANGUAGE plpgsql SET default_statistics_target = 10 AS $$
BEGIN
  ANALYZE pg_temp.undodb_rows (relid, owner, side);
END $$;
