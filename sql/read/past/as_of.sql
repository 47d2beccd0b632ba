-- A table as it was: its present rows, less those written since, plus those that these replaced.
--
-- Old images must pass the table's policies before the caller has them, and policies must run as the caller. A definer
-- function can do neither, but it can open a cursor: nobody can see a cursor's inside, and it runs as whoever fetches.

-- Reads images back under the recorder's settings. An error could quote a row that the reader may not see, so it is replaced.
CREATE OR REPLACE FUNCTION undodb._parsed_images(row_type anyelement, parsing text, images text[]) RETURNS SETOF anyelement
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET debug_print_plan = off SET array_nulls = on SET xmloption = content
/* pinned settings */ AS $$
DECLARE
  parsed bigint;
BEGIN
  RETURN QUERY EXECUTE parsing USING images;
  GET DIAGNOSTICS parsed = ROW_COUNT;
  IF parsed < cardinality(images) THEN
    RAISE data_exception;
  END IF;
EXCEPTION WHEN data_exception OR integrity_constraint_violation OR raise_exception THEN
  RAISE SQLSTATE 'UD007' USING MESSAGE = format(
    '%s cannot be read as it was then: some old values do not fit today''s types. Choose a later time, or get them as text '
    'with undodb salvage.', pg_typeof(row_type));
END $$;

-- Runs inside the cursor.
CREATE OR REPLACE FUNCTION undodb._rows_for_reader(row_type anyelement, reader name, path text, query text, parsing text, images text[])
RETURNS SETOF anyelement LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET debug_print_plan = off SET standard_conforming_strings = on SET transform_null_equals = off
SET array_nulls = on AS $$
BEGIN
  IF current_user <> reader THEN
    RAISE insufficient_privilege USING MESSAGE = format('The role changed while %s was being read. Try again.', pg_typeof(row_type));
  END IF;
  PERFORM set_config('search_path', path, true);
  RETURN QUERY EXECUTE query USING parsing, images;
END $$;

-- The query that makes images into rows. Where a type has changed since, it leaves out those that would be altered.
CREATE OR REPLACE FUNCTION undodb._parsing_sql(past undodb.past) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('SELECT (r).* FROM (SELECT image, %s AS r FROM unnest($1) image OFFSET 0) parsed WHERE %s',
                undodb._parse_sql(past.rel, 'image'),
                CASE WHEN past.snapshot IS NULL THEN 'true' ELSE 'textin(record_out(r)) = image' END)
$$;

-- The query that gives those of the rows that the reader may see. A partition's may have been written through its parent.
CREATE OR REPLACE FUNCTION undodb._showing_sql(past undodb.past, reader name) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('SELECT %s FROM %s %I WHERE %s AND %s',
                string_agg(coalesce(c.stand_in, format('%I.%I', t.relname, c.name)), ', ' ORDER BY c.number),
                format(CASE WHEN count(c.virtual) = 0 THEN 'undodb._parsed_images(NULL::%1$s, $1, $2)'
                            ELSE '(SELECT %2$s FROM undodb._parsed_images(NULL::%1$s, $1, $2))' END,
                       undodb._table_name(past.rel),
                       string_agg(format('%s AS %I', coalesce('CAST(' || c.virtual || ' AS ' || format_type(a.atttypid, a.atttypmod) || ')',
                                                              quote_ident(c.name)), c.name), ', ' ORDER BY c.number)),
                t.relname, coalesce(pg_get_partition_constraintdef(past.rel), 'true'), undodb._row_security_sql(past.rel, reader))
  FROM pg_class t, undodb._past_columns(past, reader) c JOIN pg_attribute a ON (a.attrelid, a.attnum) = (past.rel, c.number)
  WHERE t.oid = past.rel GROUP BY t.relname
$$;

-- The query that puts the table together from its present rows and the cursor $1. It runs under the caller's search path.
-- Rows that were written since are told by their key, or else by all that is shown of them, a copy at a time.
CREATE OR REPLACE FUNCTION undodb._assembling_sql(past undodb.past, reader name) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  table_name text := undodb._table_name(past.rel);
  -- A deferred key may be held by two rows just now.
  key_columns text[] := (SELECT k.columns FROM undodb._keys(past.rel) k JOIN pg_index i ON i.indexrelid = k.index_id
                         WHERE k.identifies AND i.indimmediate AND NOT undodb._has_children(past.rel) LIMIT 1);
  net text := format('WITH net AS MATERIALIZED (SELECT * FROM undodb._fetch_all($1) n (is_old boolean, r %s))', table_name);
  old_rows text := 'SELECT (r).* FROM net WHERE is_old';
  shown text;
  same_key text;
  image text;
BEGIN
  IF past.snapshot IS NOT NULL THEN
    RETURN net || old_rows;
  END IF;
  SELECT string_agg(coalesce(stand_in, 't.' || quote_ident(name)), ', ' ORDER BY number),
         CASE WHEN bool_and(stand_in IS NULL AND undodb._base_type(type_id) < 16384) FILTER (WHERE name = ANY (key_columns)) THEN
           string_agg(format('(net.r).%I OPERATOR(pg_catalog.=) t.%1$I', name), ' AND ') FILTER (WHERE name = ANY (key_columns)) END
  INTO shown, same_key FROM undodb._past_columns(past, reader);
  IF same_key IS NOT NULL THEN
    RETURN format('%s SELECT %s FROM %s t WHERE NOT EXISTS (SELECT FROM net WHERE NOT net.is_old AND %s) UNION ALL %s',
                  net, shown, table_name, same_key, old_rows);
  END IF;
  image := undodb._printed_sql(format('ROW(%s)', shown), false);
  RETURN format($q$
    %1$s, written AS MATERIALIZED (SELECT %6$s AS image, pg_catalog.count(*) AS copies FROM net WHERE NOT is_old GROUP BY 1)
    SELECT %2$s FROM %3$s t WHERE NOT EXISTS (SELECT FROM written WHERE written.image OPERATOR(pg_catalog.=) %4$s)
    UNION ALL
    SELECT (r).* FROM (
      SELECT ROW(%2$s)::%3$s AS r, w.copies, pg_catalog.row_number() OVER (PARTITION BY w.image) AS copy
      FROM %3$s t JOIN written w ON w.image OPERATOR(pg_catalog.=) %4$s) twins WHERE copy OPERATOR(pg_catalog.>) copies
    UNION ALL %5$s$q$, net, shown, table_name, image, old_rows, undodb._printed_sql('r', false));
END $$;

CREATE OR REPLACE FUNCTION undodb._fetch_all(source refcursor) RETURNS SETOF record
LANGUAGE plpgsql ROWS 10000 AS $$
BEGIN
  RETURN QUERY EXECUTE pg_catalog.format('FETCH ALL FROM %I', source);
END $$;

CREATE OR REPLACE FUNCTION undodb._open_past(row_type regtype, moment timestamptz, reader name, OUT source refcursor, OUT query text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET standard_conforming_strings = on
/* pinned settings */ AS $$
DECLARE
  rel oid := (SELECT c.oid FROM undodb._user_tables() c WHERE c.reltype = row_type AND c.relkind IN ('r', 'p'));
  past undodb.past;
BEGIN
  IF rel IS NULL THEN
    PERFORM undodb._fail('42809', format('%s is not one of the application''s tables. Write undodb.as_of(NULL::orders, time).', row_type));
  ELSIF moment IS NULL OR moment > clock_timestamp() THEN
    PERFORM undodb._fail('22023', 'That time is missing, or has not come yet. Give one in the past.');
  END IF;
  PERFORM undodb._require_reader(rel, reader);
  past := undodb._plan_past(rel, moment);
  PERFORM undodb._fail_unreadable(rel, format('its row security reads the column %I, which it did not have then', name))
  FROM unnest(undodb._policy_columns(rel)) name WHERE undodb._row_security_applies(rel, reader) AND name <> ALL (past.columns);
  query := undodb._assembling_sql(past, reader);
  OPEN source NO SCROLL FOR EXECUTE format(
    'SELECT is_old, undodb._rows_for_reader(NULL::%s, $1, $2, $3, $4, images) FROM undodb._net_images($5)', row_type)
  USING reader, undodb._policy_path(rel, reader), undodb._showing_sql(past, reader), undodb._parsing_sql(past), past;
END $$;

-- TRUNCATE, a rewrite and a change of partitions take effect for snapshots that cannot see them in the history.
CREATE OR REPLACE FUNCTION undodb._require_same_files(row_type regtype) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  rel oid := (SELECT typrelid FROM pg_type WHERE oid = row_type);
BEGIN
  IF EXISTS (SELECT FROM pg_class WHERE oid = ANY (ARRAY(SELECT undodb._family(rel)))
               AND nullif(relfilenode, 0) IS DISTINCT FROM pg_relation_filenode(oid))
     OR EXISTS (SELECT relid::oid FROM pg_partition_tree(rel) EXCEPT SELECT undodb._with_partitions(rel))
     OR EXISTS (SELECT FROM undodb._with_partitions(rel) part WHERE part <> rel AND part NOT IN (SELECT relid FROM pg_partition_tree(rel))) THEN
    PERFORM undodb._fail('40001', format('%s was truncated or rewritten while it was being read. Try again.', row_type));
  END IF;
END $$;

-- Stable, so that the table and its history are read under the calling query's one snapshot.
CREATE OR REPLACE FUNCTION undodb.as_of(row_type anyelement, moment timestamptz) RETURNS SETOF anyelement
LANGUAGE plpgsql STABLE SET jit = off SET extra_float_digits = 3 ROWS 10000 AS $$
DECLARE
  source refcursor;
  query text;
BEGIN
  SELECT * INTO source, query FROM undodb._open_past(pg_catalog.pg_typeof(row_type), moment, current_user);
  RETURN QUERY EXECUTE query USING source;
  CLOSE source;
  PERFORM undodb._require_same_files(pg_catalog.pg_typeof(row_type));
END $$;
