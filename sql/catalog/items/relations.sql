-- The parts of tables, views and sequences.

CREATE OR REPLACE FUNCTION undodb._sequence_parts(c pg_class, main jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  options text;
  type_name text;
  holder record;
BEGIN
  SELECT format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s',
                seqincrement, seqmin, seqmax, seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END),
         seqtypid::regtype INTO options, type_name
  FROM pg_sequence WHERE seqrelid = c.oid;
  SELECT attrelid::regclass AS rel, attname, deptype,
         CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END AS generated INTO holder
  FROM pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
  WHERE classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = 'pg_class'::regclass
    AND deptype IN ('a', 'i');
  main := main || jsonb_build_object('reset', format('ALTER SEQUENCE %s AS %s %s', name, type_name, options),
                                     'follows_table', FOUND, 'restarted', c.relfilenode::bigint);
  IF holder.deptype = 'i' THEN
    RETURN NEXT undodb._part('sequence', c.oid::text, name, 42,
      format('ALTER TABLE %s ALTER %I ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)', holder.rel, holder.attname,
             holder.generated, name, options),
      format('ALTER TABLE %s ALTER %I DROP IDENTITY', holder.rel, holder.attname), main || jsonb_build_object(
        'reset', format('%s; ALTER TABLE %s ALTER %I SET GENERATED %s', main ->> 'reset', holder.rel, holder.attname,
                        holder.generated)));
    RETURN;
  END IF;
  RETURN NEXT undodb._part('sequence', c.oid::text, name, 28,
                           format('CREATE %sSEQUENCE %s AS %s %s', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED ' END,
                                  name, type_name, options),
                           'DROP SEQUENCE ' || name, main);
  IF holder.deptype = 'a' THEN
    RETURN NEXT undodb._part('column of sequence', c.oid::text, name, 43,
                             format('ALTER SEQUENCE %s OWNED BY %s.%I', name, holder.rel, holder.attname),
                             format('ALTER SEQUENCE %s OWNED BY NONE', name), '{"is_link": true}');
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._table_parts(c pg_class, main jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  parents text := (SELECT string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno) FROM pg_inherits
                   WHERE inhrelid = c.oid);
  head text := format('CREATE %sTABLE %s', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED ' END, name);
  tail text := concat(CASE WHEN NOT c.relispartition THEN ' INHERITS (' || parents || ')' END,
                      ' PARTITION BY ' || pg_get_partkeydef(c.oid),
                      (SELECT ' USING ' || quote_ident(amname) FROM pg_am WHERE oid = c.relam));
BEGIN
  RETURN NEXT undodb._part('table', c.oid::text, name, 30, CASE WHEN c.reloftype = 0 THEN format('%s (%s)%s', head, (
      SELECT string_agg(undodb._column_definition(a), ', ' ORDER BY attnum) FROM pg_attribute a
      WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND (attislocal OR c.relispartition)), tail) END,
    'DROP TABLE ' || name, main || jsonb_build_object(
      'gist', head || tail, 'holds_rows', c.relkind = 'r', 'is_child', parents IS NOT NULL AND NOT c.relispartition,
      'path', undodb._search_path(c.oid), 'file', c.relfilenode::bigint));
  IF c.relispartition THEN
    RETURN NEXT undodb._part('partition', c.oid::text, name, 55,
                             format('ALTER TABLE %s ATTACH PARTITION %s %s', parents, name,
                                    pg_get_expr(c.relpartbound, c.oid)),
                             format('ALTER TABLE %s DETACH PARTITION %s', parents, name), '{"is_link": true}');
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._relation_parts(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  kind text := CASE c.relkind WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'S' THEN 'SEQUENCE'
                              WHEN 'f' THEN 'FOREIGN TABLE' ELSE 'TABLE' END;
  object text := kind || ' ' || name;
  index_rank int := CASE c.relkind WHEN 'm' THEN 67
                                   ELSE 54 - (SELECT max(distance) FROM undodb._with_ancestors(c.oid)) END;
  query text := rtrim(pg_get_viewdef(c.oid), ';');
  main jsonb := jsonb_build_object('is_main', true, 'namespace', c.relnamespace::bigint,
                                   'move', format('ALTER %s SET SCHEMA ', object))
                || undodb._renamable(format('ALTER %s RENAME TO ', object), c.relname);
BEGIN
  RETURN QUERY SELECT undodb._common_parts('pg_class', c.oid, object,
                                           CASE c.relkind WHEN 'S' THEN object ELSE 'TABLE ' || name END,
                                           c.relowner, c.relacl, CASE c.relkind WHEN 'S' THEN 's' ELSE 'r' END::"char");
  CASE c.relkind
    WHEN 'S' THEN
      RETURN QUERY SELECT undodb._sequence_parts(c, main);
      RETURN;
    WHEN 'v' THEN
      -- Replacing a view clears its options, so they go with it.
      query := concat(' WITH (' || undodb._options_sql(c.reloptions) || ')', ' AS ', query);
      RETURN NEXT undodb._part('view', c.oid::text, name, 65, 'CREATE ' || object || query, 'DROP ' || object,
                               main || jsonb_build_object('reset', 'CREATE OR REPLACE ' || object || query));
    WHEN 'm' THEN
      RETURN NEXT undodb._part('materialized view', c.oid::text, name, 66,
                               format('CREATE %s AS %s WITH %s DATA', object, query,
                                      CASE WHEN NOT c.relispopulated THEN 'NO' END),
                               'DROP ' || object, main || jsonb_build_object(
                                 'caveat', CASE WHEN c.relispopulated THEN 'it would be filled anew' END));
    WHEN 'f' THEN
      RETURN NEXT undodb._part('foreign table', c.oid::text, name, 30, NULL, 'DROP ' || object, main);
    ELSE
      RETURN QUERY SELECT undodb._table_parts(c, main);
  END CASE;
  RETURN QUERY SELECT undodb._storage_parts(c, object, CASE c.relkind WHEN 'm' THEN 67 ELSE 33 END)
               WHERE c.relkind <> 'v';
  RETURN QUERY SELECT undodb._column_parts(c);
  RETURN QUERY SELECT undodb._constraint_parts(c, index_rank);
  RETURN QUERY SELECT undodb._index_parts(c, index_rank);
  RETURN QUERY SELECT undodb._code_parts(c);
  RETURN QUERY SELECT undodb._switch_parts(c);
  RETURN QUERY SELECT undodb._statistics_parts(c);
  RETURN QUERY SELECT undodb._publication_parts(c);
END $$;
