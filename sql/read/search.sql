-- Searching the images by value and by column. A match confirms a value, so only what the caller is shown is searched.

-- layout id -> the places to search in its images, or NULL if the filter needs no images. Place 0 stands for a masked
-- column, which any update may have changed.
CREATE OR REPLACE FUNCTION undodb._searched_places(f undodb.search_filter, layout_ids bigint[]) RETURNS jsonb
LANGUAGE plpgsql STABLE SET plan_cache_mode = auto SET enable_sort = on SET enable_seqscan = on AS $$
DECLARE
  layouts undodb.layouts[];
BEGIN
  IF f.column_name IS NULL AND f.text IS NULL THEN
    RETURN NULL;
  END IF;
  layouts := ARRAY(SELECT l FROM undodb.layouts l WHERE (layout_ids IS NULL OR l.id = ANY (layout_ids)) AND (
    f.column_name IS NULL OR l.table_id IN (SELECT table_id FROM undodb.layouts WHERE columns @> jsonb_build_array(
                                              jsonb_build_object('name', f.column_name)))
    OR l.relid IN (SELECT attrelid FROM pg_attribute WHERE attname::text = f.column_name)));
  IF f.column_name IS NOT NULL AND layouts = '{}' AND layout_ids <> '{}' THEN
    PERFORM undodb._fail('42703', format('%s has never had a column %I. Check its name.', f.tbl::regclass, left(f.column_name, 80)));
  END IF;
  RETURN (
    SELECT coalesce(jsonb_object_agg(id, places), '{}') FROM (
      SELECT l.id, jsonb_agg(CASE c ->> 'shown' WHEN 'plain' THEN n ELSE 0 END) AS places
      FROM unnest(layouts) l, jsonb_array_elements(undodb._display(l) -> 'columns') WITH ORDINALITY e (c, n)
      WHERE (f.column_name IS NULL OR c ->> 'name' = f.column_name)
        AND (c ->> 'shown' = 'plain' OR c ->> 'shown' = 'masked' AND f.text IS NULL)
      GROUP BY l.id) by_layout);
END $$;

-- Whatever the case. Images have the "C" collation, in which only ASCII letters have one.
CREATE OR REPLACE FUNCTION undodb._contains(haystack text, needle text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT strpos(lower(haystack COLLATE "default"), lower(needle COLLATE "default")) > 0
$$;

-- An image doubles each quote and backslash.
CREATE OR REPLACE FUNCTION undodb._as_in_image(value text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT replace(replace(value, '"', '""'), E'\\', E'\\\\')
$$;

-- A quick test that spares most images their parsing.
CREATE OR REPLACE FUNCTION undodb._may_hold(images text[], needle text) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT needle IS NULL OR undodb._contains(array_to_string(images, ''), undodb._as_in_image(needle))
$$;

-- Whether some row has the text at one of the places. With "must_change", only places that an update changed count.
CREATE OR REPLACE FUNCTION undodb._batch_matches(before text[], after text[], places jsonb, must_change boolean, needle text)
RETURNS boolean LANGUAGE plpgsql STABLE SET plan_cache_mode = auto AS $$
DECLARE
  old text[];
  new text[];
  place int;
BEGIN
  IF must_change AND (before IS NULL OR after IS NULL) THEN
    RETURN false;
  END IF;
  FOR i IN 1 .. coalesce(cardinality(before), cardinality(after), 0) LOOP
    CONTINUE WHEN NOT undodb._may_hold(ARRAY[before[i], after[i]], needle);
    old := undodb._fields(before[i]);
    new := undodb._fields(after[i]);
    FOR p IN 0 .. jsonb_array_length(places) - 1 LOOP
      place := (places -> p)::int;
      IF (NOT must_change OR place = 0 OR old[place] <> new[place]) AND (
        needle IS NULL OR undodb._contains(undodb._unquote(old[place]), needle) OR undodb._contains(undodb._unquote(new[place]), needle))
      THEN
        RETURN true;
      END IF;
    END LOOP;
  END LOOP;
  RETURN false;
END $$;

-- The caller's newest actions that pass every filter which is given.
CREATE OR REPLACE FUNCTION undodb.search(text text DEFAULT NULL, tbl regclass DEFAULT NULL, column_name text DEFAULT NULL,
                                         actor text DEFAULT NULL, not_actor text DEFAULT NULL, since timestamptz DEFAULT NULL,
                                         until timestamptz DEFAULT NULL, min_rows bigint DEFAULT NULL, max_actions bigint DEFAULT 50)
RETURNS TABLE (handle text, created_at timestamptz, made_by text, rows bigint, statement text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT a.handle, a.created_at, a.actor, (SELECT coalesce(sum(c.rows), 0) FROM undodb.all_changes c WHERE c.action = a.id), a.statement
  FROM undodb.reachable_actions a WHERE a.handle = ANY ((SELECT undodb._newest_handles(
    ROW(search.actor, tbl, NULL, since, until, CASE WHEN not_actor IS NOT NULL THEN ARRAY[not_actor] END, column_name, min_rows,
        search.text)::undodb.search_filter, NULL, max_actions))::text[])
  ORDER BY a.created_at DESC, a.handle DESC
$$;

-- For those of the actions that changed a single row: that change, as undodb.diff gives it, and the table's columns in order.
CREATE OR REPLACE FUNCTION undodb._single_changes(handles text[])
RETURNS TABLE (handle text, table_name text, op text, key jsonb, before jsonb, after jsonb, columns jsonb)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  WITH single AS MATERIALIZED (
    SELECT a.handle, c.* FROM undodb.reachable_actions a, LATERAL (
      SELECT layout, op, before[1], after[1] FROM undodb.all_changes WHERE action = a.id AND rows > 0 LIMIT 1) c
    WHERE CASE WHEN a.handle = ANY (handles) THEN (SELECT sum(rows) FROM undodb.all_changes WHERE action = a.id) = 1 END
      AND a.handle = ANY (handles)
  ), displays (by_layout) AS MATERIALIZED (SELECT undodb._displays(ARRAY(SELECT DISTINCT layout FROM single)))
  SELECT s.handle, shown.*, jsonb_path_query_array(by_layout -> s.layout::text, '$.columns[*] ? (@.shown != "hidden").name')
  FROM displays, single s, undodb._shown_change(by_layout -> s.layout::text, s.op, s.before, s.after) shown
$$;
