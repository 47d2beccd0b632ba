-- Conflicts along foreign keys. Parent and child may have different owners, so each check has two steps:
-- one owner's query gives keys as text, and the other owner's query looks for them.

-- The constraint as it was declared, given one of the copies that Postgres makes for partitions.
CREATE OR REPLACE FUNCTION undodb._declared_constraint(constraint_id oid) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT CASE WHEN conparentid = 0 THEN oid ELSE undodb._declared_constraint(conparentid) END
          FROM pg_constraint WHERE oid = constraint_id);
END $$;

-- The foreign keys that point at the table or at one of its partitions. On Postgres 14 only the partitions
-- have their triggers.
CREATE OR REPLACE FUNCTION undodb._references_to(root oid) RETURNS SETOF pg_constraint
LANGUAGE plpgsql STABLE ROWS 3 AS $$
BEGIN
  RETURN QUERY
  SELECT * FROM pg_constraint WHERE oid = ANY (ARRAY(
    SELECT undodb._declared_constraint(t.tgconstraint)
    FROM undodb._with_partitions(root) part JOIN pg_trigger t ON t.tgrelid = part AND t.tgconstraint <> 0
    WHERE (SELECT confrelid FROM pg_constraint WHERE oid = t.tgconstraint) = part));
END $$;

-- A foreign key's column pairs, with SQL that reads the pair's value from a key "probe" as either side's type.
CREATE OR REPLACE FUNCTION undodb._key_pairs(f pg_constraint)
RETURNS TABLE (parent_column text, child_column text, parent_probe text, child_probe text, matches text, equals text)
LANGUAGE sql STABLE AS $$
  SELECT p.attname::text, c.attname::text,
         format('(probe.image::pg_catalog.text[] COLLATE "default")[%s]::%s', k.n, format_type(undodb._base_type(p.atttypid), -1)),
         format('(probe.image::pg_catalog.text[] COLLATE "default")[%s]::%s', k.n, format_type(undodb._base_type(c.atttypid), -1)),
         undodb._operator_sql(k.matches), undodb._operator_sql(k.equals)
  FROM unnest(f.confkey, f.conkey, f.conpfeqop, f.conppeqop) WITH ORDINALITY k (parent, child, matches, equals, n)
  JOIN pg_attribute p ON p.attrelid = f.confrelid AND p.attnum = k.parent
  JOIN pg_attribute c ON c.attrelid = f.conrelid AND c.attnum = k.child
  ORDER BY k.n
$$;

-- The keys of one side's staged rows "s" that meet a condition. A key with a NULL in it refers to nothing.
CREATE OR REPLACE FUNCTION undodb._staged_keys_sql(root oid, side int, columns text[], condition text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('SELECT s.id, ARRAY[%s]::pg_catalog.text FROM %s s WHERE pg_catalog.num_nulls(%s) = 0 AND %s',
                string_agg(format('pg_catalog.concat((s.r).%I)', name), ', '), undodb._staged_sql(root, side),
                string_agg(format('(s.r).%I', name), ', '), condition)
  FROM unnest(columns) name
$$;

-- Stages the keys that a query gives as the probes for another table. Returns whether there are any.
CREATE OR REPLACE FUNCTION undodb._stage_probes(source oid, query text, searched oid) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  searched_owner oid := (SELECT relowner FROM pg_class WHERE oid = searched);
BEGIN
  DELETE FROM pg_temp.undodb_rows WHERE side = 0;
  INSERT INTO pg_temp.undodb_rows (id, relid, owner, side, image)
  SELECT id, searched, searched_owner, 0, value FROM undodb._as_owner(source, query);
  IF NOT FOUND THEN
    RETURN false;
  END IF;
  PERFORM undodb._share_rows_with(searched_owner);
  PERFORM undodb._analyze_rows();
  RETURN true;
EXCEPTION WHEN OTHERS THEN
  IF NOT undodb._is_rejection(SQLSTATE) THEN
    RAISE;
  END IF;
  UPDATE pg_temp.undodb_targets SET has_unfinished_check = true WHERE true;
  RETURN false;  -- the images no longer fit the table, as the write will find
END $$;

-- Whether a removed parent has the key of the added parent "s", so that the key outlasts the undo.
CREATE OR REPLACE FUNCTION undodb._key_remains_sql(root oid, f pg_constraint) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('EXISTS (SELECT FROM %s b WHERE %s)', undodb._staged_sql(root, -1), string_agg(concat_ws(
    ' ', undodb._column_sql(root, '(b.r)', parent_column), equals, undodb._column_sql(root, '(s.r)', parent_column)), ' AND '))
  FROM undodb._key_pairs(f)
$$;

-- The children that hang on the probes and that the undo leaves in place.
CREATE OR REPLACE FUNCTION undodb._children_sql(f pg_constraint) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format(
    'SELECT child.id, child.image FROM (
       SELECT probe.id, %s AS image, pg_catalog.count(*) AS copies FROM pg_temp.undodb_rows probe JOIN %s t ON %s
       WHERE probe.side = 0 AND %s GROUP BY 1, 2) child
     LEFT JOIN %s added ON added.image = child.image WHERE child.copies > coalesce(added.copies, 0)',
    undodb._live_image_sql(root), undodb._table_source(root),
    string_agg(concat_ws(' ', parent_probe, matches, undodb._column_sql(root, 't', child_column)), ' AND '),
    undodb._within_sql(f.conrelid), undodb._added_images_sql(root))
  FROM undodb._partition_root(f.conrelid) root, undodb._key_pairs(f) GROUP BY root
$$;

CREATE OR REPLACE FUNCTION undodb._find_stranded_children(root oid, f pg_constraint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  child oid := undodb._partition_root(f.conrelid);
BEGIN
  IF undodb._stage_probes(root, undodb._staged_keys_sql(root, 1, undodb._column_names(f.confrelid, f.confkey),
                                                        'NOT ' || undodb._key_remains_sql(root, f)), child) THEN
    PERFORM undodb._note_conflicts(child, undodb._children_sql(f), format('a row of %s refers to it', child::regclass));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._find_missing_parents(span undodb.span, f pg_constraint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  parent oid := undodb._partition_root(f.confrelid);
  started timestamptz := clock_timestamp();
BEGIN
  IF undodb._stage_probes(f.conrelid, undodb._staged_keys_sql(f.conrelid, -1, undodb._column_names(f.conrelid, f.conkey), 'true'),
                          parent) THEN
    PERFORM undodb._note_conflicts(parent, format(
      'SELECT probe.id, NULL::pg_catalog.text FROM pg_temp.undodb_rows probe WHERE probe.side = 0
       EXCEPT SELECT probe.id, NULL FROM pg_temp.undodb_rows probe JOIN %s b ON %s WHERE probe.side = 0
       EXCEPT SELECT probe.id, NULL FROM pg_temp.undodb_rows probe JOIN %s t ON %s
              WHERE probe.side = 0 AND %s AND NOT EXISTS (SELECT FROM %s added WHERE added.image = %s)',
      undodb._staged_sql(parent, -1),
      string_agg(concat_ws(' ', undodb._column_sql(parent, '(b.r)', parent_column), matches, child_probe), ' AND '),
      undodb._table_source(parent),
      string_agg(concat_ws(' ', undodb._column_sql(parent, 't', parent_column), matches, child_probe), ' AND '),
      undodb._within_sql(f.confrelid), undodb._added_images_sql(parent), undodb._live_image_sql(parent)),
      format('the row of %s that it refers to is gone', parent::regclass))
    FROM undodb._key_pairs(f);
    PERFORM undodb._clear_old_orphans(span, f, started);
  END IF;
END $$;
