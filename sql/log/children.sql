-- Rows come and go with a partition or an inheritance child, and no trigger sees them. So the ties are noted.

CREATE OR REPLACE FUNCTION undodb._has_saved_drop(wanted uuid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM undodb.saved_rows s JOIN undodb.layouts l ON l.id = s.layout WHERE s.loss = 'drop' AND l.table_id = wanted)
$$;

-- The table's ties to its parents and children that are not noted under the child's present origin. Reading a table's
-- id is slow beside a join, and a table can have thousands of partitions.
CREATE OR REPLACE FUNCTION undodb._unfamiliar_ties(rel oid)
RETURNS TABLE (parent_oid oid, child_oid oid, parent_id uuid, child_id uuid, is_noted boolean)
LANGUAGE plpgsql STABLE SET enable_nestloop = off SET jit = off AS $$
DECLARE
  own_id uuid := undodb._table_id(rel);
BEGIN
  RETURN QUERY
  SELECT t.*, (SELECT true FROM undodb.children WHERE parent = above_id AND child = below_id) IS NOT NULL FROM (
    SELECT rel, inhrelid, own_id, undodb._table_id(inhrelid) FROM pg_inherits
    WHERE inhparent = rel AND NOT EXISTS (SELECT FROM undodb.children WHERE parent = own_id AND origin = undodb._origin(inhrelid))
    UNION ALL
    SELECT inhparent, rel, undodb._table_id(inhparent), own_id FROM pg_inherits WHERE inhrelid = rel
    OFFSET 0) t (above, below, above_id, below_id)
  WHERE above_id IS NOT NULL AND below_id IS NOT NULL;
END $$;

-- The noted children that the table no longer has, but for those whose drop is in the history.
CREATE OR REPLACE FUNCTION undodb._lost_children(rel oid) RETURNS SETOF uuid
LANGUAGE plpgsql STABLE SET enable_nestloop = off SET jit = off AS $$
DECLARE
  own_id uuid := undodb._table_id(rel);
  absent uuid[] := ARRAY(SELECT child FROM undodb.children WHERE parent = own_id AND NOT EXISTS (
    SELECT FROM pg_inherits WHERE inhparent = rel AND undodb._origin(inhrelid) = origin));
BEGIN
  RETURN QUERY
  SELECT lost FROM (SELECT unnest(absent) EXCEPT SELECT child_id FROM undodb._unfamiliar_ties(rel) WHERE absent <> '{}' OFFSET 0) gone (lost)
  WHERE NOT undodb._has_saved_drop(lost) OR undodb._find_table(lost) IS NOT NULL;
END $$;

-- A partitioned child counts as bringing rows unless it has no partitions yet.
CREATE OR REPLACE FUNCTION undodb._note_children(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  tie record;
  lost uuid[];
BEGIN
  IF NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = rel OR inhrelid = rel)
     AND NOT EXISTS (SELECT FROM undodb.children WHERE parent = (SELECT undodb._table_id(rel))) THEN
    RETURN;
  END IF;
  lost := ARRAY(SELECT undodb._lost_children(rel));
  FOR tie IN SELECT * FROM undodb._unfamiliar_ties(rel) LOOP
    INSERT INTO undodb.children AS c (parent, child, origin) VALUES (tie.parent_id, tie.child_id, undodb._origin(tie.child_oid))
    ON CONFLICT (parent, child) DO UPDATE SET origin = EXCLUDED.origin WHERE c.origin <> EXCLUDED.origin;
    CONTINUE WHEN tie.is_noted;
    PERFORM undodb._add_table_event(tie.parent_oid, 'regrouped')
    WHERE pg_relation_size(tie.child_oid) > 0 OR EXISTS (SELECT FROM pg_inherits WHERE inhparent = tie.child_oid);
  END LOOP;
  IF lost <> '{}' THEN
    DELETE FROM undodb.children WHERE parent = undodb._table_id(rel) AND child = ANY (lost);
    PERFORM undodb._add_table_event(rel, 'regrouped');
  END IF;
END $$;

-- The tables under whose layouts the rows of "SELECT * FROM rel" are recorded: itself, its children at every level, the
-- dropped ones too, and the partitioned tables above it. What a child did before it "joined" is not the parent's.
CREATE OR REPLACE FUNCTION undodb._recording_tables(rel oid) RETURNS TABLE (table_id uuid, relid oid, joined bigint)
LANGUAGE sql STABLE ROWS 3 AS $$
  WITH RECURSIVE below (table_id, joined) AS (
    SELECT undodb._table_id(rel), 0::bigint
    UNION
    SELECT c.child, c.joined FROM below JOIN undodb.children c ON c.parent = below.table_id
  ), present AS MATERIALIZED (SELECT undodb._table_id(member) AS table_id, member FROM undodb._family(rel) member)
  SELECT table_id, member, min(joined) FROM below LEFT JOIN present USING (table_id) GROUP BY 1, 2
  UNION ALL
  SELECT undodb._table_id(a.relid), a.relid, 0 FROM undodb._with_ancestors(rel) a JOIN pg_class c ON c.oid = a.relid
  WHERE a.distance > 0 AND c.relkind = 'p'
$$;
