-- Pieces of the SQL that runs as a table's owner. It runs under that table's search path, so it names
-- every function in full.

-- The staged rows of one side, with each image read back as the row "r".
CREATE OR REPLACE FUNCTION undodb._staged_sql(root oid, side int) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('(SELECT w.id, w.image, %s AS r FROM pg_temp.undodb_rows w WHERE w.relid = %L AND w.side = %s OFFSET 0)',
                undodb._parse_sql(root, 'w.image'), root, side)
$$;

CREATE OR REPLACE FUNCTION undodb._added_images_sql(root oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('(SELECT w.image, pg_catalog.count(*) AS copies FROM pg_temp.undodb_rows w
                  WHERE w.relid = %L AND w.side = 1 GROUP BY w.image)', root)
$$;

-- The image of the table's row "t", comparable with the staged ones.
CREATE OR REPLACE FUNCTION undodb._live_image_sql(root oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT undodb._image_sql(root, 't', undodb._blanks_generated(root))
$$;

-- A condition that keeps "t", a row of the root, to one partition's rows.
CREATE OR REPLACE FUNCTION undodb._within_sql(rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN rel = undodb._partition_root(rel) THEN 'true'
              ELSE format('t.tableoid = ANY (%L::pg_catalog.oid[])', ARRAY(SELECT undodb._with_partitions(rel))) END
$$;

-- A column of a row. Operators on enums do not take a domain, so a domain is cast to its base.
CREATE OR REPLACE FUNCTION undodb._column_sql(rel oid, alias text, column_name text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT format('%s.%I', alias, attname) || CASE WHEN base = atttypid THEN '' ELSE '::' || format_type(base, -1) END
    FROM pg_attribute, undodb._base_type(atttypid) base WHERE attrelid = rel AND attname = column_name);
END $$;

-- The columns or expressions of a unique or exclusion index, each with the operator under which two clash.
CREATE OR REPLACE FUNCTION undodb._index_terms(index_id oid)
RETURNS TABLE (n bigint, column_name text, expression text, operator text, collate_clause text)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
  RETURN QUERY
  SELECT k.n, a.attname::text, pg_get_indexdef(index_id, k.n::int, false),
         undodb._operator_sql(coalesce(x.conexclop[k.n], (
           SELECT amopopr FROM pg_amop WHERE amopfamily = c.opcfamily AND amoplefttype = c.opcintype
             AND amoprighttype = c.opcintype AND amopstrategy = 3))),
         CASE WHEN k.collation_id = 0 THEN '' ELSE ' COLLATE ' || k.collation_id::regcollation END
  FROM pg_index i CROSS JOIN unnest(i.indkey::int2[], i.indclass::oid[], i.indcollation::oid[])
       WITH ORDINALITY k (attnum, class_id, collation_id, n)
  JOIN pg_opclass c ON c.oid = k.class_id
  LEFT JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.attnum
  LEFT JOIN pg_constraint x ON x.conrelid = i.indrelid AND x.conindid = index_id AND x.conexclop IS NOT NULL
  WHERE i.indexrelid = index_id;
END $$;

CREATE OR REPLACE FUNCTION undodb._same_key_sql(root oid, index_id oid, one text, other text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT string_agg(concat(undodb._column_sql(root, one, column_name), ' ', operator, ' ',
                             undodb._column_sql(root, other, column_name), collate_clause), ' AND ' ORDER BY n)
    FROM undodb._index_terms(index_id));
END $$;

-- The keys that compare by plain equality.
CREATE OR REPLACE FUNCTION undodb._equality_keys(root oid)
RETURNS TABLE (index_id oid, columns text[], identifies boolean, is_referenced boolean)
LANGUAGE plpgsql STABLE ROWS 2 AS $$
BEGIN
  RETURN QUERY SELECT * FROM undodb._keys(root) k WHERE NOT (SELECT indisexclusion FROM pg_index WHERE indexrelid = k.index_id);
END $$;

-- Those of them whose values the staged images hold.
CREATE OR REPLACE FUNCTION undodb._usable_keys(root oid) RETURNS TABLE (index_id oid, identifies boolean, is_referenced boolean)
LANGUAGE plpgsql STABLE ROWS 2 AS $$
BEGIN
  RETURN QUERY SELECT k.index_id, k.identifies, k.is_referenced FROM undodb._equality_keys(root) k
  WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = root AND attname = ANY (k.columns) AND attgenerated <> ''
                      AND undodb._blanks_generated(root));
END $$;

-- The lists that an INSERT and an UPDATE need to write the row "p.b".
CREATE OR REPLACE FUNCTION undodb._written_columns(root oid, OUT names text, OUT sources text, OUT settings text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
  SELECT '(' || string_agg(quote_ident(attname), ', ' ORDER BY attnum) || ')',
         string_agg(format('(p.b).%I', attname), ', ' ORDER BY attnum),
         string_agg(format('%1$I = (p.b).%1$I', attname), ', ' ORDER BY attnum) FILTER (WHERE attidentity <> 'a')
  INTO names, sources, settings FROM pg_attribute WHERE attrelid = root AND attnum > 0 AND NOT attisdropped AND attgenerated = '';
END $$;

-- The index by which a row is found again, or NULL where only its whole image tells it.
CREATE OR REPLACE FUNCTION undodb._identifying_key(root oid) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT index_id FROM undodb._usable_keys(root) WHERE identifies LIMIT 1);
END $$;

-- The id of each added row that is no longer there as it was, and the image that its key has now.
-- An undo that goes on to write by the answer locks the rows, so that it stays true.
CREATE OR REPLACE FUNCTION undodb._changed_since_sql(root oid, locking boolean) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format(
    'SELECT a.id, a.present FROM (
       SELECT s.id, s.image, pg_catalog.row_number() OVER (PARTITION BY s.image) AS copy, %s FROM %s s %s) a
     WHERE a.present IS DISTINCT FROM a.image OR a.copy > a.copies',
    CASE WHEN key IS NULL THEN 'live.image AS present, live.copies' ELSE format(
      '(SELECT %s FROM %s t WHERE %s LIMIT 1 %s) AS present, 1 AS copies', image, source,
      undodb._same_key_sql(root, key, 't', '(s.r)'), CASE WHEN locking THEN 'FOR NO KEY UPDATE' END) END,
    undodb._staged_sql(root, 1),
    CASE WHEN key IS NULL THEN format(
      'LEFT JOIN (SELECT %1$s AS image, pg_catalog.count(*) AS copies FROM %2$s t
                  WHERE %1$s IN (SELECT added.image FROM %3$s added) GROUP BY 1) live ON live.image = s.image',
      image, source, undodb._added_images_sql(root)) END)
  FROM undodb._identifying_key(root) key, undodb._live_image_sql(root) image, undodb._table_source(root) source
$$;
