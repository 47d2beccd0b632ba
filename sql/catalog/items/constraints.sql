-- The items of a table's constraints and indexes. A partition is made as a table of its own, with its own indexes, which
-- attaching it then joins to the parent's.

-- Postgres lets a table's columns change under an expression that builds one of its rows, which then parses differently.
CREATE OR REPLACE FUNCTION undodb._why_tied_to_a_row_type(tree text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF strpos(tree, ':row_typeid') = 0 THEN
    RETURN NULL;
  END IF;
  RETURN (SELECT format('it casts a row to the type of the table %s, whose columns may have changed', c.oid::regclass)
          FROM regexp_matches(tree, ':row_typeid ([0-9]+)', 'g') m
          JOIN pg_class c ON c.oid = (SELECT typrelid FROM pg_type WHERE oid = m[1]::oid) AND relkind IN ('r', 'p') LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION undodb._constraint_items(c pg_class, index_rank int) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT item FROM pg_constraint k, format('%I ON %s', conname, name) named, pg_get_constraintdef(k.oid) rule, LATERAL (
    -- A change of type makes a NOT NULL anew, which is no difference.
    SELECT undodb._item(
      'constraint', CASE contype WHEN 'n' THEN c.oid || '/' || conkey[1] ELSE k.oid::text END, named,
      CASE contype WHEN 'n' THEN 41 WHEN 'c' THEN 45 WHEN 'f' THEN 60 ELSE index_rank END,
      format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, rule),
      format('ALTER TABLE %s DROP CONSTRAINT %I', name, conname),
      jsonb_build_object(
        'oid', CASE WHEN contype <> 'f' THEN conindid::bigint END, 'is_link', contype = 'f',
        'is_parents', conparentid <> 0 OR (c.relispartition AND contype <> 'f' AND EXISTS (SELECT FROM pg_inherits WHERE inhrelid = conindid)),
        'is_inherited', coninhcount > 0 AND contype IN ('c', 'n'), 'is_local', CASE WHEN contype IN ('c', 'n') THEN conislocal END,
        -- Postgres copies a foreign key to each partition, and chooses the copy's name.
        'copy_of', CASE WHEN contype = 'f' AND conparentid <> 0 THEN rule END,
        'caveat', CASE WHEN contype = 'c' THEN undodb._why_tied_to_a_row_type(conbin::text)
                       WHEN c.relkind = 'p' AND contype <> 'f'
                       THEN (SELECT 'its index is invalid' FROM pg_index WHERE indexrelid = conindid AND NOT indisvalid) END,
        'writer', k.xmin, 'own_name', conname, 'rename', format('ALTER TABLE %s RENAME CONSTRAINT %I TO ', name, conname)))
    UNION ALL
    SELECT undodb._comment_items('pg_constraint', k.oid, 0, 'CONSTRAINT ' || named) || jsonb_build_object('oid', k.oid::bigint)
    OFFSET 0) items (item)
  -- A foreign key also has a row here for each partition of the table that it refers to.
  WHERE conrelid = c.oid AND contype <> 't'
    AND (conparentid = 0 OR (SELECT conrelid FROM pg_constraint WHERE oid = k.conparentid) <> c.oid);
END $$;

-- An index that backs a key is made by its constraint, so only its settings are items.
CREATE OR REPLACE FUNCTION undodb._index_items(c pg_class, index_rank int) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  i record;
  x pg_class;
  object text;
BEGIN
  FOR i IN
    SELECT relation, relation.xmin, indisvalid, indisclustered, indexprs IS NOT NULL AS has_expressions,
           EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND conindid = indexrelid AND contype IN ('p', 'u', 'x')) AS is_key
    FROM pg_index JOIN pg_class relation ON relation.oid = indexrelid WHERE indrelid = c.oid
  LOOP
    x := i.relation;
    object := 'INDEX ' || x.oid::regclass;
    IF NOT i.is_key THEN
      RETURN NEXT undodb._item(
        'index', x.oid::text, x.oid::regclass::text, index_rank,
        replace(pg_get_indexdef(x.oid), format(' ON ONLY %s USING ', name), format(' ON %s USING ', name)), 'DROP ' || object,
        jsonb_build_object('oid', x.oid::bigint, 'is_parents', x.relispartition, 'writer', i.xmin,
                           'caveat', CASE WHEN NOT i.indisvalid THEN 'it is invalid' END,
                           'own_name', x.relname, 'rename', format('ALTER %s RENAME TO ', object)));
    END IF;
    IF x.reloptions IS NOT NULL OR x.reltablespace <> 0 THEN
      RETURN QUERY SELECT item FROM undodb._storage_items(x, object, 75) item WHERE i.is_key OR item ->> 'kind' = 'tablespace of';
    END IF;
    IF i.has_expressions THEN
      RETURN QUERY
      SELECT undodb._item('statistics of', x.oid || '/' || attnum, object || ' column ' || attnum, 75,
                          format('ALTER %s ALTER %s SET STATISTICS %s', object, attnum, attstattarget),
                          format('ALTER %s ALTER %s SET STATISTICS -1', object, attnum))
      FROM pg_attribute WHERE attrelid = x.oid AND attstattarget >= 0;
    END IF;
    IF i.indisclustered THEN
      RETURN NEXT undodb._item('clustering of', c.oid::text, name, 75, format('ALTER TABLE %s CLUSTER ON %I', name, x.relname),
                               format('ALTER TABLE %s SET WITHOUT CLUSTER', name));
    END IF;
    RETURN QUERY SELECT undodb._comment_items('pg_class', x.oid, 0, object) || jsonb_build_object('oid', x.oid::bigint);
  END LOOP;
END $$;
