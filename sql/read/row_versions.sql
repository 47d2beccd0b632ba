-- One row through time.

-- A key given as JSON, with each value as the recorder prints it. Types that a user defined are compared
-- as given, because reading a value into one could run that user's code.
CREATE OR REPLACE FUNCTION undodb._printed_key(rel oid, key jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  part record;
  printed text;
  result jsonb := '{}';
BEGIN
  PERFORM undodb._require_table(rel);
  IF jsonb_typeof(key) IS DISTINCT FROM 'object' OR key = '{}' THEN
    PERFORM undodb._fail('22023', 'A key is a JSON object of column names and values, such as {"id": 7}.');
  END IF;
  FOR part IN
    SELECT k.key AS name, k.value, a.attnum, undodb._base_type(a.atttypid) AS base,
           coalesce(nullif(a.atttypmod, -1), t.typtypmod) AS modifier
    FROM jsonb_each_text(key) k
    LEFT JOIN pg_attribute a ON a.attrelid = rel AND a.attname = k.key AND a.attnum > 0 AND NOT a.attisdropped
    LEFT JOIN pg_type t ON t.oid = a.atttypid
  LOOP
    IF part.attnum IS NULL THEN
      PERFORM undodb._fail('42703', format('%s has no column %I. Its key is (%s).', rel::regclass, part.name,
                                           array_to_string(undodb._key_columns(rel), ', ')));
    END IF;
    printed := part.value;
    IF part.base < 16384 AND printed IS NOT NULL AND part.base <> 'varchar'::regtype THEN
      EXECUTE format('SELECT format(''%%s'', %L::%s)', printed, format_type(part.base, part.modifier)) INTO printed;
    END IF;
    result := result || jsonb_build_object(part.name, printed);
  END LOOP;
  RETURN result;
END $$;

-- Whether an image holds these values at these positions. Looking for the first value spares most images their parsing.
CREATE OR REPLACE FUNCTION undodb._image_has(image text, positions int[], wanted text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN strpos(image, coalesce(undodb._as_in_image(wanted[1]), '')) > 0
              THEN undodb._values_at(image, positions) = wanted ELSE false END
$$;

-- The layouts in which the table's rows can be found: its own, its children's, dropped ones too, and those of earlier tables of
-- the same names. The OID may be that of a dropped table.
CREATE OR REPLACE FUNCTION undodb._layouts_holding(rel oid) RETURNS SETOF undodb.layouts
LANGUAGE sql STABLE AS $$
  WITH tree AS MATERIALIZED (
    SELECT coalesce(undodb._table_id(tree), undodb._exclusion(tree)) AS id, undodb._table_name(tree) AS name FROM undodb._family(rel) tree
    WHERE undodb._partition_root(rel) IN (SELECT relid FROM undodb._with_ancestors(tree)))
  SELECT * FROM undodb.layouts WHERE table_id IN (
    SELECT id FROM tree
    UNION
    SELECT table_id FROM undodb._recording_tables(undodb._partition_root(rel))
    UNION
    SELECT l.table_id FROM undodb.layouts gone JOIN undodb.layouts l USING (table_name)
    WHERE gone.relid = rel AND NOT EXISTS (SELECT FROM pg_class WHERE oid = rel)
    UNION
    SELECT l.table_id FROM undodb.layouts l JOIN tree ON tree.name = l.table_name
    WHERE CASE WHEN l.table_id IS DISTINCT FROM tree.id THEN undodb._layout_table(l) IS NULL END)
$$;

-- Where the key's columns stand in each layout that has them all, and the values wanted there.
CREATE OR REPLACE FUNCTION undodb._key_in_layouts(rel oid, printed_key jsonb)
RETURNS TABLE (layout undodb.layouts, positions int[], wanted text[])
LANGUAGE sql STABLE ROWS 2 AS $$
  SELECT l, found.* FROM undodb._layouts_holding(rel) l, LATERAL (
    SELECT array_agg(n ORDER BY n), array_agg(value ORDER BY n)
    FROM (SELECT min(e.n)::int, k.value
          FROM jsonb_array_elements(undodb._display(l) -> 'columns') WITH ORDINALITY e (c, n)
          JOIN jsonb_each_text(printed_key) k ON k.key = e.c ->> 'name' GROUP BY k.key, k.value) named (n, value)) found (positions, wanted)
  WHERE cardinality(found.positions) = (SELECT count(*) FROM jsonb_object_keys(printed_key))
$$;

-- Every recorded change of the row with this key, as a place in undodb.all_changes. It may be kept to some actions.
CREATE OR REPLACE FUNCTION undodb._row_places(rel oid, printed_key jsonb, action_ids bigint[] DEFAULT NULL)
RETURNS TABLE (action bigint, id bigint, n bigint, layout bigint, op text, before text, after text)
LANGUAGE sql STABLE AS $$
  WITH searched AS MATERIALIZED (SELECT (k.layout).id, k.positions, k.wanted FROM undodb._key_in_layouts(rel, printed_key) k)
  SELECT c.action, c.id, r.n, c.layout, c.op, r.before, r.after
  FROM searched s JOIN (SELECT * FROM undodb.all_changes WHERE action_ids IS NULL
                        UNION ALL
                        SELECT * FROM undodb.all_changes WHERE action = ANY (action_ids)) c ON c.layout = s.id,
       unnest(c.before, c.after) WITH ORDINALITY r (before, after, n)
  WHERE undodb._image_has(r.before, s.positions, s.wanted) OR undodb._image_has(r.after, s.positions, s.wanted)
$$;

-- The handles of the actions that may have touched the row. NULL if the index goes by other columns than this key's.
CREATE OR REPLACE FUNCTION undodb._handles_by_key(rel oid, printed_key jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
DECLARE
  indexed_until timestamptz := undodb._indexed_until();
  hashes bigint[];
  is_indexed boolean;
BEGIN
  SELECT bool_and(places <@ positions), array_agg(undodb._key_hash((layout).id, ARRAY(
           SELECT wanted[array_position(positions, place)] FROM unnest(places) place)))
  INTO is_indexed, hashes FROM undodb._key_in_layouts(rel, printed_key), undodb._indexed_places(layout) places;
  IF NOT is_indexed OR indexed_until = '-infinity' THEN
    RETURN NULL;
  END IF;
  RETURN ARRAY(
    SELECT (SELECT handle FROM undodb.actions a WHERE (a.created_at, a.id) = (i.created_at, i.action) LIMIT 1)
    FROM undodb.row_index i WHERE i.key_hash = ANY (hashes)
    UNION ALL
    SELECT handle FROM undodb.actions WHERE created_at >= indexed_until);
END $$;

CREATE OR REPLACE FUNCTION undodb.row_versions(tbl regclass, row_key jsonb)
RETURNS TABLE (handle text, actor text, db_user text, created_at timestamptz, table_name text, op text, key jsonb,
               before jsonb, after jsonb)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off /* pinned settings */ AS $$
DECLARE
  printed jsonb := undodb._printed_key(tbl, row_key);
  displays jsonb := undodb._displays(ARRAY(SELECT l.id FROM undodb._layouts_holding(tbl) l));
  handles text[];
  action_ids bigint[];
BEGIN
  -- A search by a value confirms that value.
  IF EXISTS (SELECT FROM jsonb_object_keys(printed) name
             WHERE NOT undodb._caller_may_select(tbl, name) OR name = ANY (undodb._masked_names(tbl))) THEN
    PERFORM undodb._fail('UD005', format('That key of %s is masked, or you may not select it. Search by another column.', tbl));
  END IF;
  PERFORM undodb._catch_up_row_index();
  handles := undodb._handles_by_key(tbl, printed);
  action_ids := CASE WHEN handles IS NOT NULL THEN ARRAY(SELECT i.id FROM undodb.actions i WHERE i.handle = ANY (handles)) END;
  RETURN QUERY
  SELECT a.handle, a.actor, a.db_user, a.created_at, shown.*
  FROM undodb._row_places(tbl, printed, action_ids) p
  JOIN (SELECT * FROM undodb.reachable_actions WHERE handles IS NULL
        UNION ALL
        SELECT * FROM undodb.reachable_actions r WHERE r.handle = ANY (handles)) a ON a.id = p.action,
       undodb._shown_change(displays -> p.layout::text, p.op, p.before, p.after) shown
  WHERE NOT EXISTS (
    SELECT FROM jsonb_array_elements(displays -> p.layout::text -> 'columns') c WHERE printed ? (c ->> 'name') AND c ->> 'shown' <> 'plain')
  ORDER BY p.id, p.n;
END $$;
