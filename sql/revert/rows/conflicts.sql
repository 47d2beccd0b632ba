-- Finds the staged rows that later work is in the way of, and sets them aside.

CREATE OR REPLACE FUNCTION undodb._has_conflicts() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN EXISTS (SELECT FROM pg_temp.undodb_conflicts);
END $$;

-- Runs a query for (staged row's id, image of the row in its way) as a table's owner, and notes what it finds.
-- A query that the table rejects finds nothing: the write that follows meets the same obstacle.
CREATE OR REPLACE FUNCTION undodb._note_conflicts(rel oid, query text, reason text, reason_if_gone text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO pg_temp.undodb_conflicts (row_id, relid, image, reason, witness_relid, witness, is_changed)
  SELECT DISTINCT ON (w.id) w.id, w.relid, w.image,
         CASE WHEN nullif(hit.value, w.image) IS NULL THEN coalesce(reason_if_gone, reason) ELSE reason END,
         rel, coalesce(hit.value, CASE WHEN reason_if_gone IS NOT NULL THEN w.image END), reason_if_gone IS NOT NULL
  FROM undodb._as_owner(rel, query) hit JOIN pg_temp.undodb_rows w ON w.id = hit.id AND w.side <> 0;
EXCEPTION WHEN OTHERS THEN
  IF NOT undodb._is_rejection(SQLSTATE) THEN
    RAISE;
  END IF;
  UPDATE pg_temp.undodb_targets SET has_unfinished_check = true WHERE true;
END $$;

-- Takes the noted rows out of the undo, each with its other version. Returns whether there were any.
CREATE OR REPLACE FUNCTION undodb._set_aside(plan undodb.plan, maps jsonb) RETURNS boolean
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
  chained jsonb;
  units bigint;
BEGIN
  PERFORM undodb._link_versions(plan.span, maps, relid) FROM pg_temp.undodb_conflicts WHERE relid IS NOT NULL GROUP BY relid;
  WITH taken_out AS (
    DELETE FROM pg_temp.undodb_rows WHERE side <> 0 AND coalesce(unit, id) IN (
      SELECT coalesce(w.unit, w.id) FROM pg_temp.undodb_rows w JOIN pg_temp.undodb_conflicts c ON c.row_id = w.id WHERE w.side <> 0)
    RETURNING *
  ), pairs AS (
    SELECT array_agg(id) AS ids, chain, relid, action, max(change) AS change, min(original) FILTER (WHERE side = 1) IS NOT NULL AS is_rebased,
           min(coalesce(original, image)) FILTER (WHERE side = -1) AS removed, min(coalesce(original, image)) FILTER (WHERE side = 1) AS added,
           min(image) FILTER (WHERE side = 1) AS expected
    FROM taken_out GROUP BY coalesce(unit, id), chain, relid, action
  ), left_links AS (
    INSERT INTO pg_temp.undodb_links (id, relid, action, change, removed, added, is_left)
    SELECT ids[1], relid, action, change, removed, added, true FROM pairs WHERE chain IS NULL
  ), explained AS (
    UPDATE pg_temp.undodb_conflicts c SET removed = p.removed, added = p.added,
           present = CASE WHEN c.is_changed THEN nullif(c.witness, c.image) WHEN p.is_rebased THEN p.expected END
    FROM pairs p, unnest(p.ids) member WHERE c.row_id = member
  )
  SELECT sum(size), jsonb_object_agg(relid, chains) FILTER (WHERE chains IS NOT NULL) INTO units, chained
  FROM (SELECT relid, count(*) AS size, array_agg(chain) FILTER (WHERE chain IS NOT NULL) AS chains FROM pairs GROUP BY relid) by_table;
  IF chained IS NOT NULL AND undodb._skips(plan) THEN
    PERFORM undodb._shorten_chains(key::oid, undodb._text_array(value)::bigint[]) FROM jsonb_each(chained);
    PERFORM undodb._find_silent_conflicts(plan);
  END IF;
  RETURN units IS NOT NULL;
END $$;

-- Removed rows that would clash, under this index, with a row that the undo leaves in place.
CREATE OR REPLACE FUNCTION undodb._key_taken_sql(root oid, i pg_index) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format(
    'SELECT undodb_s.id, other.image FROM %1$s undodb_s,
       LATERAL (SELECT %2$s FROM (SELECT (undodb_s.r).*) t WHERE %3$s AND %8$s) undodb_key,
       LATERAL (SELECT %4$s AS image FROM %5$s t WHERE %6$s AND %3$s AND %8$s) other
     WHERE NOT EXISTS (SELECT FROM %7$s added WHERE added.image = other.image)',
    undodb._staged_sql(root, -1), string_agg(format('%s AS term%s', term, n), ', '),
    coalesce(pg_get_expr(i.indpred, i.indrelid), 'true'), undodb._live_image_sql(root), undodb._table_source(root),
    string_agg(format(CASE WHEN to_jsonb(i) @> '{"indnullsnotdistinct": true}'  -- new in Postgres 15
                           THEN '(%1$s %2$s undodb_key.term%3$s%4$s OR (%1$s IS NULL AND undodb_key.term%3$s IS NULL))'
                           ELSE '%s %s undodb_key.term%s%s' END, term, operator, n, collate_clause), ' AND '),
    undodb._added_images_sql(root),
    coalesce(CASE WHEN i.indrelid <> root THEN pg_get_partition_constraintdef(i.indrelid) END, 'true'))
  FROM undodb._index_terms(i.indexrelid), coalesce(undodb._column_sql(root, 't', column_name), '(' || expression || ')') term
$$;

-- What each row to restore must satisfy by itself. A check on a value that the images lack is left to the write.
CREATE OR REPLACE FUNCTION undodb._row_checks(root oid, span undodb.span) RETURNS TABLE (condition text, reason text)
LANGUAGE plpgsql ROWS 2 AS $$
BEGIN
  RETURN QUERY
  SELECT pg_get_expr(c.conbin, root), format('the row to write back violates check constraint %I', c.conname) FROM pg_constraint c
  WHERE c.conrelid = root AND c.contype = 'c' AND NOT undodb._spared_old_rows(c, span) AND NOT to_jsonb(c) @> '{"conenforced": false}'
    AND c.conkey <@ ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = root AND attnum > 0 AND attgenerated = '')
  UNION ALL
  SELECT format('pg_catalog.num_nulls(%s) = 0', string_agg(quote_ident(attname), ', ')), 'a column that it had no value in is NOT NULL now'
  FROM pg_attribute WHERE attrelid = root AND attnum > 0 AND attnotnull AND NOT attisdropped AND attgenerated = ''
    AND NOT EXISTS (SELECT FROM pg_constraint c WHERE c.conrelid = root AND c.contype = 'n' AND c.conkey = ARRAY[attnum]
                      AND undodb._spared_old_rows(c, span))
  HAVING count(*) > 0;
END $$;

-- The conflicts that no write would run into.
CREATE OR REPLACE FUNCTION undodb._find_silent_conflicts(plan undodb.plan) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._find_moved_keys(plan.span, plan.handles), undodb._find_skipped_rows(plan)
$$;

-- Raises UD001 if anything is in the way, or sets it aside when skipping. That can strand other rows, so it
-- goes on until nothing more turns up.
CREATE OR REPLACE FUNCTION undodb._settle_conflicts(plan undodb.plan, maps jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  skipping boolean := undodb._skips(plan);
BEGIN
  UPDATE pg_temp.undodb_targets SET has_unfinished_check = false WHERE true;
  PERFORM undodb._note_conflicts(relid, undodb._changed_since_sql(relid, skipping), 'the row was changed later',
    CASE WHEN undodb._identifying_key(relid) IS NULL THEN 'the row was changed or deleted later' ELSE 'the row was deleted later' END)
  FROM pg_temp.undodb_targets;
  PERFORM undodb._set_aside(plan, maps);
  LOOP
    PERFORM undodb._note_conflicts(t.relid, undodb._key_taken_sql(t.relid, i),
                                   format('another row has taken its value in %s', i.indexrelid::regclass))
    FROM pg_temp.undodb_targets t, undodb._with_partitions(t.relid) part JOIN pg_index i ON i.indrelid = part
    WHERE (i.indisunique OR i.indisexclusion) AND i.indisready
      AND (part = t.relid OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = i.indexrelid));
    PERFORM undodb._note_conflicts(t.relid, format(
      'SELECT undodb_s.id, NULL::pg_catalog.text FROM %s undodb_s WHERE (SELECT NOT (%s) FROM (SELECT (undodb_s.r).*) t)',
      undodb._staged_sql(t.relid, -1), c.condition), c.reason)
    FROM pg_temp.undodb_targets t, undodb._row_checks(t.relid, plan.span) c;
    PERFORM undodb._find_stranded_children(t.relid, f) FROM pg_temp.undodb_targets t, undodb._references_to(t.relid) f;
    PERFORM undodb._find_missing_parents(plan.span, f) FROM pg_temp.undodb_targets t
    JOIN pg_constraint f ON f.conrelid = t.relid AND f.contype = 'f' AND f.conparentid = 0
    WHERE NOT to_jsonb(f) @> '{"conenforced": false}';  -- new in Postgres 18
    EXIT WHEN NOT undodb._set_aside(plan, maps) OR NOT skipping;
  END LOOP;
  IF NOT undodb._has_conflicts() THEN
    RETURN;
  ELSIF NOT skipping THEN
    PERFORM undodb._raise_conflicts(plan);
  ELSIF undodb._spans_a_migration(plan) THEN
    PERFORM undodb._take_in_parts(relid, 'its columns changed in between') FROM pg_temp.undodb_conflicts WHERE relid IS NOT NULL;
  END IF;
  PERFORM undodb._take_in_parts(relid, 'it has no key') FROM pg_temp.undodb_targets t
  WHERE is_netted AND EXISTS (SELECT FROM pg_temp.undodb_conflicts c WHERE c.relid = t.relid);
END $$;
