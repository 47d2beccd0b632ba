-- The inverse statements for a staged net effect.

-- Common table expressions that end in "<name>_pairs": each added row (image, a) beside the removed row (b)
-- that it becomes. Rows pair by primary key, then by each key that a foreign key refers to.
CREATE OR REPLACE FUNCTION undodb._pairs_sql(root oid, name text, pairing boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  added text := format('(SELECT s.image, s.r AS a FROM %s s)', undodb._staged_sql(root, 1));
  removed text := format('(SELECT s.r AS b, true AS has_b FROM %s s)', undodb._staged_sql(root, -1));
  -- An UPDATE cannot set such a column, so rows that differ in one do not pair.
  same_identity text := (SELECT string_agg(format(' AND (x.a).%1$I = (y.b).%1$I', attname), '') FROM pg_attribute
                         WHERE attrelid = root AND attidentity = 'a' AND NOT attisdropped);
  first_key oid := undodb._identifying_key(root);
  conditions text[] := ARRAY(
    SELECT concat(undodb._same_key_sql(root, index_id, '(x.a)', '(y.b)'), same_identity) FROM undodb._usable_keys(root)
    WHERE pairing AND (index_id = first_key OR is_referenced));
  levels text[] := '{}';
  level_name text;
  paired text := '';
BEGIN
  conditions := coalesce(nullif(conditions, '{}'), '{false}');
  FOR n IN 1 .. cardinality(conditions) LOOP
    level_name := name || CASE WHEN n = cardinality(conditions) THEN '_pairs' ELSE '_level' || n END;
    levels := levels || format('%s AS MATERIALIZED (%s SELECT x.image, x.a, y.b, y.has_b FROM %s x FULL JOIN %s y ON %s)',
                               level_name, paired, added, removed, conditions[n]);
    paired := format('SELECT * FROM %s WHERE image IS NOT NULL AND has_b UNION ALL', level_name);
    added := format('(SELECT image, a FROM %s WHERE has_b IS NULL)', level_name);
    removed := format('(SELECT b, has_b FROM %s WHERE image IS NULL)', level_name);
  END LOOP;
  RETURN array_to_string(levels, ', ');
END $$;

-- With no key, the nth copy of an image in the table stands for the nth copy among the added rows.
CREATE OR REPLACE FUNCTION undodb._found_by_image_sql(root oid, name text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format(
    '%1$s_found AS MATERIALIZED (
       SELECT p.image, p.b, p.has_b, live.part, live.place
       FROM (SELECT *, pg_catalog.row_number() OVER (PARTITION BY image) AS copy FROM %1$s_pairs WHERE image IS NOT NULL) p
       FULL JOIN (SELECT %2$s AS image, t.tableoid AS part, t.ctid AS place, pg_catalog.row_number() OVER (PARTITION BY %2$s) AS copy
                  FROM %3$s t WHERE %2$s IN (SELECT image FROM %1$s_pairs)) live ON live.image = p.image AND live.copy = p.copy)',
    name, undodb._live_image_sql(root), undodb._table_source(root))
$$;

-- One table's DELETE, UPDATE and INSERT, each waiting for the one before, so that keys are free in time.
CREATE OR REPLACE FUNCTION undodb._inverse_ctes(root oid, pairing boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := 'undodb_' || root;
  source text := undodb._table_source(root);
  key oid := undodb._identifying_key(root);
  has_added boolean := EXISTS (SELECT FROM pg_temp.undodb_rows WHERE relid = root AND side = 1);
  has_removed boolean := EXISTS (SELECT FROM pg_temp.undodb_rows WHERE relid = root AND side = -1);
  located text := name || CASE WHEN key IS NULL THEN '_found' ELSE '_pairs' END;
  is_unchanged text := format('%s AND %s = p.image', coalesce(
    undodb._same_key_sql(root, key, 't', '(p.a)'), 't.tableoid = p.part AND t.ctid = p.place'), undodb._live_image_sql(root));
  ctes text[] := ARRAY[undodb._pairs_sql(root, name, pairing)];
  after_previous text := '';
  columns record := undodb._written_columns(root);
BEGIN
  IF has_added THEN
    IF key IS NULL THEN
      ctes := ctes || undodb._found_by_image_sql(root, name);
    END IF;
    ctes := ctes || format('%s_deleted AS (DELETE FROM %s t USING %s p WHERE p.has_b IS NULL AND %s RETURNING 1)',
                           name, source, located, is_unchanged);
    after_previous := format('AND (SELECT pg_catalog.count(*) FROM %s_deleted) >= 0', name);
  END IF;
  IF has_added AND has_removed AND pairing AND columns.settings IS NOT NULL THEN
    ctes := ctes || format('%s_updated AS (UPDATE %s t SET %s FROM %s p WHERE p.has_b AND %s %s RETURNING 1)',
                           name, source, columns.settings, located, is_unchanged, after_previous);
    after_previous := format('AND (SELECT pg_catalog.count(*) FROM %s_updated) >= 0', name);
  END IF;
  IF has_removed THEN
    ctes := ctes || format('%1$s_inserted AS (INSERT INTO %2$s %3$s OVERRIDING SYSTEM VALUE
                            SELECT %4$s FROM %1$s_pairs p WHERE p.image IS NULL %5$s)',
                           name, undodb._table_name(root), columns.names, columns.sources, after_previous);
  END IF;
  RETURN array_to_string(ctes, ', ');
END $$;

-- One statement, so that foreign keys and their cycles are checked once, at its end.
CREATE OR REPLACE FUNCTION undodb._write_owners_tables(roots oid[], path text, pairing boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._as_owner(roots[1], format(
    'WITH %s SELECT', (SELECT string_agg(undodb._inverse_ctes(root, pairing), ', ') FROM unnest(roots) root)), false, path);
END $$;

CREATE OR REPLACE FUNCTION undodb._write_inverse(pairing boolean, parents_first boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  owned record;
BEGIN
  FOR owned IN
    SELECT array_agg(t.relid) AS roots, string_agg(DISTINCT left(undodb._search_path(t.relid), -9), ', ') || ', pg_temp' AS path
    FROM pg_temp.undodb_targets t GROUP BY t.owner
    ORDER BY sum((SELECT count(*) FROM pg_constraint f JOIN pg_temp.undodb_targets parent ON parent.relid = f.confrelid
                  WHERE f.conrelid = t.relid AND parent.owner <> t.owner)) * CASE WHEN parents_first THEN 1 ELSE -1 END,
             t.owner::bigint * CASE WHEN parents_first THEN 1 ELSE -1 END
  LOOP
    PERFORM undodb._write_owners_tables(owned.roots, owned.path, pairing);
  END LOOP;
END $$;

-- Writes the inverse in one way. Returns NULL if that was exact; otherwise rolls it back and says why not.
CREATE OR REPLACE FUNCTION undodb._try(plan undodb.plan, way text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  own undodb.span := undodb._next_writes(plan.undo);
  roots oid[] := ARRAY(SELECT relid FROM pg_temp.undodb_targets);
  reading jsonb := undodb._counters_before(roots);
  context text;
BEGIN
  IF way = 'unpaired' THEN
    PERFORM undodb._write_without_constraints(plan.span);
  ELSIF undodb._cascades_lend_rights(roots) THEN
    RETURN 'a cascade would run the code of another owner';
  ELSE
    PERFORM undodb._write_inverse(true, way = 'parents first');
  END IF;
  PERFORM undodb._verify_staged(own);
  PERFORM undodb._verify_no_stray_writes(roots, reading);
  RETURN NULL;
EXCEPTION WHEN OTHERS THEN
  IF NOT undodb._is_rejection(SQLSTATE) THEN
    RAISE;
  END IF;
  -- Any message but undodb's, or Postgres's own about a constraint or a right, can quote a value that the caller may not see.
  GET STACKED DIAGNOSTICS context = PG_EXCEPTION_CONTEXT;
  RETURN CASE WHEN SQLSTATE = 'UDX01' THEN SQLERRM
              WHEN (SQLSTATE LIKE '23%' OR SQLSTATE = '42501') AND split_part(context, chr(10), 1) NOT LIKE '%RAISE%' THEN SQLERRM
              ELSE undodb._old_values_rejected(SQLSTATE) END;
END $$;

CREATE OR REPLACE FUNCTION undodb._try_paired(plan undodb.plan) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  failure text := undodb._try(plan, 'parents first');
BEGIN
  IF failure IS NOT NULL AND (SELECT count(DISTINCT owner) FROM pg_temp.undodb_targets) > 1 THEN
    failure := undodb._try(plan, 'children first');
  END IF;
  RETURN failure;
END $$;
