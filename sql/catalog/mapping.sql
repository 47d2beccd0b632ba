-- From the layout that a change was written under to the table as it is today.

CREATE OR REPLACE FUNCTION undodb._layout_table(layout undodb.layouts) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT undodb._find_table(layout.table_id, layout.relid));
END $$;

-- For each of the table's columns today, the number that it had in the layout's time. Numbers survive a rename, and a
-- restore keeps names and order, so a later layout from before the restore can bridge the two. NULL if none does.
CREATE OR REPLACE FUNCTION undodb._numbered_as_then(layout undodb.layouts, rel oid) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  today jsonb := undodb._columns(rel);
BEGIN
  IF layout.origin = undodb._origin(rel) THEN
    RETURN jsonb_path_query_array(today, '$.number');
  END IF;
  RETURN (
    SELECT bridge.numbers FROM undodb.layouts l, LATERAL (
      SELECT jsonb_agg(c -> 'name' ORDER BY c -> 'number'), jsonb_agg(c -> 'number' ORDER BY c -> 'number')
      FROM jsonb_array_elements(l.columns) c) bridge (names, numbers)
    WHERE l.table_id = layout.table_id AND l.origin = layout.origin AND l.id >= layout.id
      AND bridge.names = jsonb_path_query_array(today, '$.name')
    ORDER BY l.id DESC LIMIT 1);
END $$;

-- Each old column beside today's, by position. They are matched by number where that is known, and otherwise by name.
CREATE OR REPLACE FUNCTION undodb._column_pairs(layout undodb.layouts, rel oid)
RETURNS TABLE (old_position int, new_position int, old jsonb, new jsonb)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
  numbers jsonb := undodb._numbered_as_then(layout, rel);
BEGIN
  RETURN QUERY
  SELECT o.n::int, t.n::int, o.c, t.c
  FROM (SELECT c, n, c ->> CASE WHEN numbers IS NULL THEN 'name' ELSE 'number' END
        FROM jsonb_array_elements(layout.columns) WITH ORDINALITY e (c, n)) o (c, n, tie)
  FULL JOIN (SELECT c, n, coalesce(numbers ->> (n::int - 1), c ->> 'name')
             FROM jsonb_array_elements(undodb._columns(rel)) WITH ORDINALITY e (c, n)) t (c, n, tie)
  USING (tie);
END $$;

-- Whether the pairing cannot be trusted: a name has passed to another column, or may have. A restore moves an
-- inheritance child's own columns behind those that it inherits, so order counts only within each of the two.
CREATE OR REPLACE FUNCTION undodb._columns_are_ambiguous(layout undodb.layouts, rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  by_name boolean := layout.origin <> undodb._origin(rel) AND undodb._numbered_as_then(layout, rel) IS NULL;
BEGIN
  RETURN (
    WITH pairs AS (SELECT * FROM undodb._column_pairs(layout, rel))
    SELECT EXISTS (SELECT FROM pairs gone, pairs came WHERE gone.new IS NULL AND came.old IS NULL
                   AND (gone.old -> 'name' = came.new -> 'name' OR by_name))
        OR by_name AND EXISTS (
             SELECT FROM (SELECT new_position < lag(new_position) OVER (PARTITION BY a.attinhcount > 0 ORDER BY old_position)
                          FROM pairs JOIN pg_attribute a ON a.attrelid = rel AND a.attnum = (new -> 'number')::int
                          WHERE old IS NOT NULL) kept (is_out_of_order)
             WHERE is_out_of_order));
END $$;

-- Whether old text still means the same under these enum labels and composite attributes. An enum that was made anew
-- may lack a label, which matters only if a value has it.
CREATE OR REPLACE FUNCTION undodb._shapes_agree(old_shapes jsonb, new_shapes jsonb, by_number boolean) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN (
    SELECT coalesce(bool_and(is_enum AND NOT by_number
                             OR old_parts = ARRAY(SELECT p FROM unnest(new_parts) p WHERE NOT is_enum OR p = ANY (old_parts))), true)
       AND coalesce(jsonb_array_length(old_shapes), 0) = coalesce(jsonb_array_length(new_shapes), 0)
    FROM (SELECT o ? 'labels',
                 ARRAY(SELECT CASE WHEN by_number THEN p ELSE p -> 1 END
                       FROM jsonb_array_elements(coalesce(o -> 'labels', o -> 'attributes')) p),
                 ARRAY(SELECT CASE WHEN by_number THEN p ELSE p -> 1 END
                       FROM jsonb_array_elements(coalesce(n -> 'labels', n -> 'attributes')) p)
          FROM ROWS FROM (jsonb_array_elements(old_shapes), jsonb_array_elements(new_shapes)) shapes (o, n)
    ) compared (is_enum, old_parts, new_parts));
END $$;

-- A change of type that does not reinterpret values. Whether each value survives is checked after the undo.
CREATE OR REPLACE FUNCTION undodb._types_agree(old_base text, new_base text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT old_base = new_base
      OR ARRAY[old_base, new_base] <@ '{smallint,integer,bigint,numeric}'
      OR ARRAY[old_base, new_base] <@ '{text,character varying}'
$$;

-- Whether the column has had one change of type since the layout, by a cast that reads each value's text as the new type.
CREATE OR REPLACE FUNCTION undodb._is_cast_through_text(layout undodb.layouts, old jsonb, new jsonb) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT (SELECT count(*) = 1 FROM undodb.table_events
          WHERE table_id = layout.table_id AND event = 'cast' AND subject IN (old ->> 'name', new ->> 'name') AND moment > layout.id)
     AND (ARRAY[old ->> 'base', new ->> 'base'] && '{text,character varying}' OR old -> 'shapes' -> 0 ? 'labels' AND new -> 'shapes' -> 0 ? 'labels')
     AND NOT EXISTS (SELECT FROM pg_cast WHERE castmethod = 'f' AND format_type(castsource, NULL) = old ->> 'base'
                     AND format_type(casttarget, NULL) = new ->> 'base')
$$;

-- Why images of this layout cannot be put back into the table, or NULL if they can.
CREATE OR REPLACE FUNCTION undodb._why_unmappable(layout undodb.layouts, rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT CASE
      WHEN rel IS NULL THEN 'has been dropped, or is no longer tracked'
      WHEN NOT undodb._is_recorded(undodb._partition_root(rel)) THEN 'is not being recorded; run undodb install'
      WHEN undodb._outsiders_partition(undodb._partition_root(rel)) IS NOT NULL
        THEN format('has a partition, %s, with another owner; give both the same one',
                    undodb._outsiders_partition(undodb._partition_root(rel))::regclass)
      WHEN layout.origin = undodb._origin(rel) AND layout.columns = undodb._columns(rel) THEN NULL
      WHEN undodb._columns_are_ambiguous(layout, rel) THEN 'has columns that cannot be matched with those that it had'
      ELSE (SELECT format('has a column, %I, whose type has changed', new ->> 'name')
            FROM undodb._column_pairs(layout, rel),
                 LATERAL (SELECT layout.origin = undodb._origin(rel) AND old -> 'type_oid' = new -> 'type_oid') t (same_type)
            WHERE old IS NOT NULL AND new IS NOT NULL
              AND NOT ((same_type OR undodb._types_agree(old ->> 'base', new ->> 'base'))
                       AND undodb._shapes_agree(old -> 'shapes', new -> 'shapes', same_type))
              AND NOT undodb._is_cast_through_text(layout, old, new)
            LIMIT 1)
    END);
END $$;

-- For each column of the table's root today, its position in the layout, or 0 if it is newer.
CREATE OR REPLACE FUNCTION undodb._positions(layout undodb.layouts, rel oid) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT ARRAY(
      SELECT coalesce(p.old_position, 0)
      FROM pg_attribute a LEFT JOIN undodb._column_pairs(layout, rel) p ON p.new ->> 'name' = a.attname::text
      WHERE a.attrelid = (SELECT undodb._partition_root(rel)) AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum));
END $$;

-- The layouts that have ever described this table's rows, those of its partitions included.
CREATE OR REPLACE FUNCTION undodb._layouts_of(rel oid) RETURNS SETOF undodb.layouts
LANGUAGE plpgsql STABLE ROWS 3 AS $$
DECLARE
  table_ids uuid[] := ARRAY(SELECT coalesce(undodb._table_id(part), undodb._exclusion(part))
                            FROM undodb._with_partitions(undodb._partition_root(rel)) part);
BEGIN
  RETURN QUERY SELECT * FROM undodb.layouts WHERE table_id = ANY (table_ids);
END $$;
