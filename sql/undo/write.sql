-- The inverse statements, and the check that they did exactly what was meant.

-- Common table expressions that end in "<name>_pairs": each added row (image, a) beside the removed row (b)
-- that it becomes. Rows pair by primary key, then by each key that a foreign key refers to.
CREATE OR REPLACE FUNCTION undodb._pairs_sql(home oid, name text, pairing boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  added text := format('(SELECT s.image, s.r AS a FROM %s s)', undodb._staged_sql(home, 1));
  removed text := format('(SELECT s.r AS b, true AS has_b FROM %s s)', undodb._staged_sql(home, -1));
  -- An UPDATE cannot set such a column, so rows that differ in one do not pair.
  same_identity text := (SELECT string_agg(format(' AND (x.a).%1$I = (y.b).%1$I', attname), '') FROM pg_attribute
                         WHERE attrelid = home AND attidentity = 'a' AND NOT attisdropped);
  first_key oid := undodb._identifying_key(home);
  conditions text[] := ARRAY(
    SELECT concat(undodb._same_key_sql(home, index_id, '(x.a)', '(y.b)'), same_identity) FROM undodb._usable_keys(home)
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
CREATE OR REPLACE FUNCTION undodb._found_by_image_sql(home oid, name text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format(
    '%1$s_found AS MATERIALIZED (
       SELECT p.image, p.b, p.has_b, live.part, live.place
       FROM (SELECT *, pg_catalog.row_number() OVER (PARTITION BY image) AS copy FROM %1$s_pairs WHERE image IS NOT NULL) p
       FULL JOIN (SELECT %2$s AS image, t.tableoid AS part, t.ctid AS place, pg_catalog.row_number() OVER (PARTITION BY %2$s) AS copy
                  FROM %3$s t WHERE %2$s IN (SELECT image FROM %1$s_pairs)) live ON live.image = p.image AND live.copy = p.copy)',
    name, undodb._live_image_sql(home), undodb._table_source(home))
$$;

-- One table's DELETE, UPDATE and INSERT, each waiting for the one before, so that keys are free in time.
CREATE OR REPLACE FUNCTION undodb._inverse_ctes(home oid, pairing boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := 'undodb_' || home;
  source text := undodb._table_source(home);
  key oid := undodb._identifying_key(home);
  has_added boolean := EXISTS (SELECT FROM pg_temp.undodb_rows WHERE relid = home AND side = 1);
  has_removed boolean := EXISTS (SELECT FROM pg_temp.undodb_rows WHERE relid = home AND side = -1);
  located text := name || CASE WHEN key IS NULL THEN '_found' ELSE '_pairs' END;
  is_unchanged text := format('%s AND %s = p.image', coalesce(
    undodb._same_key_sql(home, key, 't', '(p.a)'), 't.tableoid = p.part AND t.ctid = p.place'), undodb._live_image_sql(home));
  ctes text[] := ARRAY[undodb._pairs_sql(home, name, pairing)];
  after_previous text := '';
  columns record;
BEGIN
  SELECT '(' || string_agg(quote_ident(attname), ', ' ORDER BY attnum) || ')' AS names,
         string_agg(format('(p.b).%I', attname), ', ' ORDER BY attnum) AS sources,
         string_agg(format('%1$I = (p.b).%1$I', attname), ', ' ORDER BY attnum) FILTER (WHERE attidentity <> 'a') AS settings
  INTO columns FROM pg_attribute WHERE attrelid = home AND attnum > 0 AND NOT attisdropped AND attgenerated = '';

  IF has_added THEN
    IF key IS NULL THEN
      ctes := ctes || undodb._found_by_image_sql(home, name);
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
                           name, undodb._table_name(home), columns.names, columns.sources, after_previous);
  END IF;
  RETURN array_to_string(ctes, ', ');
END $$;

-- One statement for each owner's tables, so that foreign keys and their cycles are checked once, at its end.
CREATE OR REPLACE FUNCTION undodb._write_inverse(pairing boolean, parents_first boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  owned record;
BEGIN
  FOR owned IN
    SELECT array_agg(t.relid) AS homes, string_agg(DISTINCT left(undodb._search_path(t.relid), -9), ', ') || ', pg_temp' AS path
    FROM pg_temp.undodb_targets t GROUP BY t.owner
    ORDER BY sum((SELECT count(*) FROM pg_constraint f JOIN pg_temp.undodb_targets parent ON parent.relid = f.confrelid
                  WHERE f.conrelid = t.relid AND parent.owner <> t.owner)) * CASE WHEN parents_first THEN 1 ELSE -1 END,
             t.owner::bigint * CASE WHEN parents_first THEN 1 ELSE -1 END
  LOOP
    PERFORM undodb._as_owner(owned.homes[1], format(
      'WITH %s SELECT', (SELECT string_agg(undodb._inverse_ctes(home, pairing), ', ') FROM unnest(owned.homes) home)),
      false, owned.path);
  END LOOP;
END $$;

-- Raises unless the undo's own recorded effect cancels the staged rows. Sums of randomly seeded 64-bit hashes
-- compare the two multisets in one pass.
CREATE OR REPLACE FUNCTION undodb._verify(undo_id bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  seed bigint := ('x' || right(gen_random_uuid()::text, 12))::bit(48)::bigint;
  layout_ids bigint[] := undodb._layouts_in(ARRAY[undo_id]);
  maps jsonb := undodb._maps(layout_ids);
  differing oid;
BEGIN
  IF jsonb_array_length(maps) < cardinality(layout_ids) OR (undodb._latest_action()).tier <> 'reversible' THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = 'restoring the rows could not be recorded';
  END IF;
  SELECT relid INTO differing
  FROM (SELECT relid, side, image COLLATE "C" FROM undodb._images(ARRAY[undo_id], maps)
        UNION ALL
        SELECT relid, side, image FROM pg_temp.undodb_rows WHERE side <> 0) both_ways
  GROUP BY relid HAVING sum(side * (hashtextextended(image, seed) >> 1)) <> 0;
  IF FOUND THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('the rows of %s would not come back exactly as they were', differing::regclass);
  END IF;
END $$;

-- Raises if a table outside the undo was written. A trigger that was marked to keep firing may write where
-- it likes, so with one present only the foreign keys' cascades are looked at.
CREATE OR REPLACE FUNCTION undodb._verify_no_stray_writes(reading jsonb, cascades oid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  parts oid[] := ARRAY(SELECT undodb._with_partitions(relid) FROM pg_temp.undodb_targets);
  stray oid;
BEGIN
  IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (parts) AND tgenabled <> 'D' AND undodb._is_user_trigger(oid)) THEN
    cascades := ARRAY(SELECT undodb._write_locked_tables());
  END IF;
  SELECT c.oid INTO stray FROM undodb._written_since(reading, cascades) w JOIN pg_class c ON c.oid = w.relid
  WHERE c.relkind = 'r' AND c.relpersistence <> 't' AND undodb._is_user_schema((SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace))
    AND c.oid <> ALL (parts) AND NOT undodb._is_recorded(c.oid);
  IF FOUND THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = format('restoring the rows would change %s, which is not recorded', stray::regclass);
  END IF;
END $$;

-- The commands that drop the foreign keys into the targets, and those that bring them back as they were.
CREATE OR REPLACE FUNCTION undodb._foreign_key_commands() RETURNS TABLE (child oid, drop_it text, add_it text)
LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
  SELECT f.conrelid, format('ALTER TABLE %s DROP CONSTRAINT %I', f.conrelid::regclass, f.conname),
         format('ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s; COMMENT ON CONSTRAINT %2$I ON %1$s IS %4$L',
                f.conrelid::regclass, f.conname, pg_get_constraintdef(f.oid), obj_description(f.oid, 'pg_constraint'))
  FROM pg_temp.undodb_targets t, undodb._references_to(t.relid) f
  WHERE EXISTS (SELECT FROM pg_temp.undodb_rows w WHERE w.relid = t.relid AND w.side = 1) ORDER BY f.oid;
END $$;

CREATE OR REPLACE FUNCTION undodb._write_without_foreign_keys() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  children oid[];
  drops text[];
  adds text[];
BEGIN
  SELECT array_agg(child), array_agg(drop_it), array_agg(add_it) INTO children, drops, adds FROM undodb._foreign_key_commands();
  PERFORM undodb._own_ddl(command) FROM unnest(drops) command;
  PERFORM undodb._write_inverse(false, true);
  PERFORM undodb._as_owner(child, command, false) FROM unnest(children, adds) restored (child, command);
  PERFORM undodb._check_constraints_at_once();
END $$;

-- Writes the inverse in one way. Returns NULL if that was exact; otherwise rolls it back and says why not.
CREATE OR REPLACE FUNCTION undodb._try(undo_id bigint, way text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  cascades oid[] := ARRAY(SELECT undodb._with_partitions(f.conrelid) FROM pg_temp.undodb_targets t, undodb._references_to(t.relid) f);
  reading jsonb := undodb._read_counters(cascades || ARRAY(SELECT undodb._write_locked_tables()));
BEGIN
  IF way = 'unpaired' THEN
    PERFORM undodb._write_without_foreign_keys();
  ELSE
    PERFORM undodb._write_inverse(true, way = 'parents first');
  END IF;
  PERFORM undodb._verify(undo_id);
  PERFORM undodb._verify_no_stray_writes(reading, cascades);
  RETURN NULL;
EXCEPTION
  WHEN integrity_constraint_violation OR SQLSTATE 'UDX01' OR insufficient_privilege THEN
    RETURN SQLERRM;
  -- These messages can quote values that the caller may not see.
  WHEN data_exception OR plpgsql_error OR cardinality_violation OR triggered_data_change_violation THEN
    RETURN format('the table no longer accepts the old values (SQLSTATE %s)', SQLSTATE);
END $$;

CREATE OR REPLACE FUNCTION undodb._try_paired(undo_id bigint) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  failure text := undodb._try(undo_id, 'parents first');
BEGIN
  IF failure IS NOT NULL AND (SELECT count(DISTINCT owner) FROM pg_temp.undodb_targets) > 1 THEN
    failure := undodb._try(undo_id, 'children first');
  END IF;
  RETURN failure;
END $$;

-- The last resort, for swapped and shifted keys: delete and insert, with the foreign keys out of the way.
-- Dropping one locks both its tables against readers, and adding it back scans them.
CREATE OR REPLACE FUNCTION undodb._try_unpaired(ids bigint[], maps jsonb, undo_id bigint, skipping boolean) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._lock_late(rel, 'ACCESS EXCLUSIVE')
  FROM pg_temp.undodb_targets t, undodb._references_to(t.relid) f, unnest(ARRAY[t.relid, f.conrelid]) rel
  WHERE undodb._can_act_as_owner(rel);
  -- A key that is NOT VALID is not checked when it comes back, so the rows are, now that none can change.
  IF FOUND AND undodb._find_conflicts(ids, maps, skipping) AND NOT skipping THEN
    PERFORM undodb._raise_conflicts(ids);
  END IF;
  RETURN undodb._try(undo_id, 'unpaired');
END $$;
