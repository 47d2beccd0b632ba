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
    rules undodb.column_rule[] NOT NULL,
    is_netted boolean NOT NULL DEFAULT false,  -- rows without a key were cancelled across actions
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
    image text COLLATE "C" NOT NULL,
    original text COLLATE "C",  -- the image as the action had it, if it has been rebased
    action bigint,       -- NULL for the two ends of a chain
    change bigint,       -- the last one in which the action had the image
    chain bigint
  );
  -- One action's net change to one row, if that is part of a chain or has been left. See chains.sql.
  CREATE TEMPORARY TABLE undodb_links (
    id bigint NOT NULL,
    chain bigint,
    relid oid NOT NULL,
    action bigint NOT NULL,
    change bigint NOT NULL,
    removed text COLLATE "C",
    added text COLLATE "C",
    present text COLLATE "C",   -- the row as this link's undo finds it
    restored text COLLATE "C",  -- and as it leaves it
    is_left boolean NOT NULL DEFAULT false,
    in_part undodb.column_rule[]  -- if it is taken back in only some columns: the rules, with "kept" for the others
  );
  CREATE TEMPORARY TABLE undodb_conflicts (
    found_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    row_id bigint,
    relid oid,
    table_name text,
    image text COLLATE "C",
    reason text NOT NULL,
    witness_relid oid,           -- the later row that is in the way, by which its author is found
    witness text COLLATE "C",
    is_changed boolean NOT NULL DEFAULT false,  -- the witness is the same row, as it is now
    removed text COLLATE "C",    -- the row before the action, after it, and now
    added text COLLATE "C",
    present text COLLATE "C"
  );
END $$;

-- Fills undodb_targets, and notes as conflicts the tables that have changed too much.
CREATE OR REPLACE FUNCTION undodb._choose_targets(plan undodb.plan) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  span undodb.span := plan.span;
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
  INSERT INTO pg_temp.undodb_targets (relid, owner, blanks_generated, newer_columns, rules)
  SELECT root, (SELECT relowner FROM pg_class WHERE oid = root),
         has_newer OR undodb._merges(plan) OR (plan.selection).columns IS NOT NULL OR span.remainders <> '{}',
         newer_columns, undodb._rules(root, newer_columns, undodb._merges(plan), (plan.selection).columns)
  FROM (SELECT root, bool_or(newer <> '{}'),
               ARRAY(SELECT n FROM judged other, unnest(other.newer) n WHERE other.root = judged.root
                     GROUP BY n HAVING count(*) = (SELECT count(*) FROM judged each_one WHERE each_one.root = judged.root))
        FROM judged WHERE root IS NOT NULL GROUP BY root HAVING count(obstacle) = 0) chosen (root, has_newer, newer_columns);
END $$;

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

-- Each action is reduced by itself, since another writer may have come between two.
CREATE OR REPLACE FUNCTION undodb._stage(span undodb.span, maps jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  owners jsonb := (SELECT jsonb_object_agg(relid, owner::bigint) FROM pg_temp.undodb_targets);
BEGIN
  INSERT INTO pg_temp.undodb_rows (id, relid, owner, side, image, action, change)
  SELECT row_number() OVER (), relid, (owners -> relid::text)::bigint, CASE WHEN net > 0 THEN 1 ELSE -1 END, image, action, change
  FROM (SELECT *, generate_series(1, abs(net))
        FROM (SELECT relid, action, image COLLATE "C", sum(side) AS net, max(change) AS change
              FROM undodb._images(span, maps) GROUP BY 1, 2, 3) summed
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
