-- The net difference between a table as it is and as it was. Images are counted like coins: each old one for the past,
-- each new one against it. So their order plays no part, and a table needs no key.

-- For each of the table's columns today, its place in the layout's images. It is 0 for a column that is newer than the moment.
CREATE OR REPLACE FUNCTION undodb._past_places(past undodb.past, layout undodb.layouts, relid oid) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  places int[];
  lacking text;
BEGIN
  PERFORM undodb._require_readable_layout(past, layout, relid);
  SELECT array_agg(coalesce(p.old_position, 0) ORDER BY c.n), min(c.name) FILTER (WHERE p.old_position IS NULL AND c.name = ANY (past.columns))
  INTO places, lacking
  FROM unnest(undodb._column_order(past.rel)) WITH ORDINALITY c (name, n)
  LEFT JOIN undodb._column_pairs(layout, relid) p ON p.new ->> 'name' = c.name AND c.name = ANY (past.columns);
  PERFORM undodb._fail_unreadable(past.rel, 'some later writes were recorded without its column ' || quote_ident(lacking));
  RETURN nullif(places, ARRAY(SELECT generate_series(1, jsonb_array_length(layout.columns))));
END $$;

-- Batches of images in today's shape: those that were there and no longer are ("is_old"), and the reverse.
-- A table that was dropped and brought back has the rows that it had, so only a child that is still gone adds its saved ones.
CREATE OR REPLACE FUNCTION undodb._net_images(past undodb.past) RETURNS TABLE (is_old boolean, images text[])
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET debug_print_plan = off
SET quote_all_identifiers = off AS $$
BEGIN
  RETURN QUERY
  WITH known AS MATERIALIZED (SELECT * FROM undodb._past_layouts(past.rel)),
  saves AS MATERIALIZED (SELECT * FROM undodb._past_saves(past.rel, past.actions)),
  batches AS MATERIALIZED (
    SELECT c.layout, c.before, c.after FROM undodb.row_changes c JOIN known k ON (k.layout).id = c.layout
    WHERE c.action IN (SELECT unnest(past.actions)) AND c.id > k.joined AND (c.id < past.snapshot OR past.snapshot IS NULL)
    UNION ALL
    SELECT c.layout, c.before, NULL FROM saves s JOIN undodb.all_changes c ON (c.action, c.id, c.op) = (s.action, s.id, s.loss::text)
    WHERE s.schema_change = CASE
      WHEN s.is_dropped THEN (SELECT max(o.schema_change) FROM saves o WHERE (o.layout).table_id = (s.layout).table_id AND o.loss = 'drop')
      ELSE (SELECT min(o.schema_change) FROM saves o WHERE o.id = past.snapshot) END
  ), placed AS MATERIALIZED (
    SELECT (k.layout).id, undodb._past_places(past, k.layout, k.relid) AS places FROM known k WHERE (k.layout).id IN (SELECT layout FROM batches)
  ), net AS (
    SELECT CASE WHEN p.places IS NULL THEN i.image ELSE undodb._rearrange(i.image, p.places, array_fill(''::text, ARRAY[cardinality(p.places)])) END
             COLLATE "C" AS image, sum(i.sign) AS copies
    FROM (SELECT layout, unnest(before), 1 FROM batches UNION ALL SELECT layout, unnest(after), -1 FROM batches) i (layout, image, sign)
    JOIN placed p ON p.id = i.layout GROUP BY 1
  ), listed AS (
    SELECT copies > 0 AS was_there, image, sum(octet_length(image)) OVER (ROWS UNBOUNDED PRECEDING) / 1000000 AS batch
    FROM (SELECT image, copies, generate_series(1, abs(copies)) FROM net WHERE copies <> 0) each_copy
  )
  SELECT was_there, array_agg(image) COLLATE "default" FROM listed GROUP BY was_there, batch;
END $$;
