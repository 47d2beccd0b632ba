-- The items of a table, a view or a materialized view. A foreign table cannot be brought back.

CREATE OR REPLACE FUNCTION undodb._options_sql(options text[], prefix text DEFAULT '', with_values boolean DEFAULT true)
RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
  RETURN (
    SELECT string_agg(concat(prefix, quote_ident(option_name),
                             CASE WHEN with_values THEN '=' || quote_literal(option_value) END), ', ')
    FROM pg_options_to_table(options)
    -- Some servers stamp each column with this. No command sets it, and pg_dump leaves it out too.
    WHERE option_name <> 'pg_attver');
END $$;

-- Storage options and tablespace, of a table or an index.
CREATE OR REPLACE FUNCTION undodb._storage_items(c pg_class, object text, rank int) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  toast_options text[];
BEGIN
  IF c.reltoastrelid <> 0 THEN
    toast_options := (SELECT reloptions FROM pg_class WHERE oid = c.reltoastrelid);
  END IF;
  IF coalesce(c.reloptions, toast_options) IS NOT NULL THEN
    RETURN QUERY
    SELECT undodb._item(prefix || 'options of', c.oid::text, object, rank,
                        format('ALTER %s SET (%s)', object, undodb._options_sql(options, prefix)),
                        format('ALTER %s RESET (%s)', object, undodb._options_sql(options, prefix, false)))
    FROM (VALUES ('', c.reloptions), ('toast.', toast_options)) o (prefix, options) WHERE options IS NOT NULL;
  END IF;
  IF c.reltablespace <> 0 THEN
    RETURN QUERY
    SELECT undodb._item('tablespace of', c.oid::text, object, rank, format('ALTER %s SET TABLESPACE %I', object, spcname),
                        format('ALTER %s SET TABLESPACE %I', object, (
                          SELECT usual.spcname FROM pg_database JOIN pg_tablespace usual ON usual.oid = dattablespace
                          WHERE datname = current_database())))
    FROM pg_tablespace WHERE oid = c.reltablespace;
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._table_items(c pg_class, main jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  head text := format('CREATE %sTABLE %s', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED ' END, name);
  parents text[];
  columns text;
  method text;
  tail text;
BEGIN
  SELECT ARRAY(SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
         (SELECT string_agg(undodb._column_definition(a), ', ' ORDER BY attnum) FROM pg_attribute a
          WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND (attislocal OR c.relispartition)),
         (SELECT quote_ident(amname) FROM pg_am WHERE oid = c.relam) INTO parents, columns, method;
  IF c.relispartition THEN
    RETURN NEXT undodb._item('partition', c.oid::text, name, 55,
                             format('ALTER TABLE %s ATTACH PARTITION %s %s', parents[1], name,
                                    pg_get_expr(c.relpartbound, c.oid)),
                             format('ALTER TABLE %s DETACH PARTITION %s', parents[1], name),
                             jsonb_build_object('is_link', true, 'parent', parents[1], 'caveat', (
                               SELECT 'it was being detached' FROM pg_inherits WHERE inhrelid = c.oid AND inhdetachpending)));
    parents := '{}';
  ELSIF parents <> '{}' THEN
    -- A constraint that is both the child's own and its parent's can be so only from the start.
    columns := concat_ws(', ', columns, (
      SELECT string_agg(format('CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)), ', ') FROM pg_constraint
      WHERE conrelid = c.oid AND conislocal AND coninhcount > 0));
  END IF;
  tail := concat(' INHERITS (' || nullif(array_to_string(parents, ', '), '') || ')',
                 ' PARTITION BY ' || pg_get_partkeydef(c.oid), ' USING ' || method);
  RETURN NEXT undodb._item(
    'table', c.oid::text, name, 30, CASE WHEN c.reloftype = 0 THEN format('%s (%s)%s', head, columns, tail) END,
    'DROP TABLE ' || name, main || jsonb_build_object(
      'definition', head || tail, 'holds_rows', c.relkind = 'r', 'is_child', parents <> '{}',
      'parents', parents, 'method', method,
      'persistence', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED' ELSE 'LOGGED' END, 'fixed', c.reloftype::regtype,
      'path', undodb._search_path(c.oid), 'file', c.relfilenode::bigint));
END $$;

-- A list of aliases, or a row that is cast to a table's type, means other columns once their order has changed. This
-- gives the present order for each table that the view's query names so: itself, in a join, or as a type.
CREATE OR REPLACE FUNCTION undodb._view_positions(view_id oid, query text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  aliased constant text := $re$ (?:"(?:[^"]|"")*"|\w+)\($re$;
  rule pg_rewrite := (SELECT r FROM pg_rewrite r WHERE ev_class = view_id AND rulename = '_RETURN');
  names_a_join boolean := query ~ ($re$\)$re$ || aliased) AND rule.ev_action::text ~ $re$:alias \{ALIAS [^}]*\} :eref \{ALIAS [^}]*\} :rtekind 2 $re$;
BEGIN
  RETURN (
    SELECT jsonb_object_agg(rel::regclass, undodb._column_order(rel)) FROM (
      SELECT refobjid FROM (SELECT DISTINCT refobjid FROM pg_depend
                            WHERE classid = 'pg_rewrite'::regclass AND objid = rule.oid AND refclassid = 'pg_class'::regclass) used
      WHERE names_a_join OR EXISTS (SELECT FROM unnest((string_to_array(query, refobjid::regclass::text))[2:]) rest WHERE rest ~ ('^' || aliased))
      UNION
      SELECT (SELECT typrelid FROM pg_type WHERE oid = m[1]::oid)
      FROM regexp_matches(rule.ev_action::text, ':(?:funcresulttype|row_typeid) ([0-9]{5,})', 'g') m) named (rel)
    WHERE (SELECT relkind FROM pg_class WHERE oid = rel) IN ('r', 'p'));
END $$;

CREATE OR REPLACE FUNCTION undodb._view_item(c pg_class, object text, main jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  query text := rtrim(pg_get_viewdef(c.oid), ';');
BEGIN
  main := main || jsonb_build_object('positions', undodb._view_positions(c.oid, query));
  IF c.relkind = 'v' THEN
    -- Replacing a view clears its options, so they go with it.
    query := concat(' WITH (' || undodb._options_sql(c.reloptions) || ')', ' AS ', query);
    RETURN undodb._item('view', c.oid::text, name, 65, 'CREATE ' || object || query, 'DROP ' || object,
                        main || jsonb_build_object('reset', 'CREATE OR REPLACE ' || object || query, 'shape', c.relnatts));
  END IF;
  RETURN undodb._item(
    'materialized view', c.oid::text, name, 66,
    format('CREATE %s AS %s WITH %s DATA', object, query, CASE WHEN NOT c.relispopulated THEN 'NO' END), 'DROP ' || object,
    main || jsonb_build_object(
      'reset', format('REFRESH %s WITH %s DATA', object, CASE WHEN NOT c.relispopulated THEN 'NO' END),
      'fixed', (SELECT amname FROM pg_am WHERE oid = c.relam),
      'caveat', CASE WHEN c.relispopulated THEN 'it would be filled anew' END));
END $$;

-- Row security and replica identity.
CREATE OR REPLACE FUNCTION undodb._switch_items(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT undodb._item(kind, c.oid::text, name, 80, format('ALTER TABLE ONLY %s %s', name, make),
                      format('ALTER TABLE ONLY %s %s', name, unmake))
  FROM (VALUES
    ('row security of', c.relrowsecurity, 'ENABLE ROW LEVEL SECURITY', 'DISABLE ROW LEVEL SECURITY'),
    ('forced row security of', c.relforcerowsecurity, 'FORCE ROW LEVEL SECURITY', 'NO FORCE ROW LEVEL SECURITY'),
    ('replica identity of', c.relkind IN ('r', 'p') AND c.relreplident <> 'd',
     'REPLICA IDENTITY ' || CASE c.relreplident WHEN 'f' THEN 'FULL' ELSE coalesce((
       SELECT 'USING INDEX ' || quote_ident(relname) FROM pg_index JOIN pg_class x ON x.oid = indexrelid
       WHERE indrelid = c.oid AND indisreplident), 'NOTHING') END,
     'REPLICA IDENTITY DEFAULT')
  ) flags (kind, is_set, make, unmake) WHERE is_set;
END $$;

CREATE OR REPLACE FUNCTION undodb._statistics_items(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT item FROM pg_statistic_ext s, format('%s.%I', stxnamespace::regnamespace, stxname) named, LATERAL (
    SELECT undodb._item(
      'statistics', s.oid::text, named, 75,
      concat(pg_get_statisticsobjdef(s.oid),
             format('; ALTER STATISTICS %s SET STATISTICS %s', named, coalesce(stxstattarget, -1))),
      'DROP STATISTICS ' || named,
      jsonb_build_object(
        'variant', concat_ws(' ', coalesce(stxstattarget, -1), stxowner::regrole), 'writer', s.xmin,
        'own_owner', pg_get_userbyid(stxowner), 'own_schema', (parse_ident(named))[1],
        'give', format('ALTER STATISTICS %s OWNER TO %s', named, stxowner::regrole),
        -- Its columns are printed in the table's order, which a restore can change.
        'definition', (SELECT string_agg(word, ' ' ORDER BY word)
                       FROM regexp_split_to_table(pg_get_statisticsobjdef(s.oid), ',? ') word)))
    UNION ALL
    SELECT undodb._comment_items('pg_statistic_ext', s.oid, 0, 'STATISTICS ' || named) OFFSET 0) items (item)
  WHERE stxrelid = c.oid;
END $$;

-- A row filter or a column list, which Postgres 14 lacks, is not brought back.
CREATE OR REPLACE FUNCTION undodb._publication_items(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT undodb._item('publication of', r.oid::text, format('%s in %I', name, pubname), 92,
                      CASE WHEN coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL
                           THEN format('ALTER PUBLICATION %I ADD TABLE ONLY %s', pubname, name) END,
                      format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, name), '{"by_installer": true}')
  FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = c.oid;
END $$;

-- With an "aspect", only its 'indexes', 'constraints', 'code', 'comment', 'columns' or 'privileges' are read.
CREATE OR REPLACE FUNCTION undodb._relation_items(c pg_class, aspect text) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  object text := CASE c.relkind WHEN 'v' THEN 'VIEW ' WHEN 'm' THEN 'MATERIALIZED VIEW ' WHEN 'S' THEN 'SEQUENCE '
                                WHEN 'f' THEN 'FOREIGN TABLE ' ELSE 'TABLE ' END || name;
  main jsonb := undodb._main_traits(object, c.relname, c.relnamespace);
  index_rank int := CASE c.relkind WHEN 'm' THEN 67 ELSE 54 END;
  holds record;
BEGIN
  IF c.relispartition THEN
    index_rank := index_rank - (SELECT max(distance) FROM undodb._with_ancestors(c.oid));
  END IF;
  IF aspect = 'indexes' THEN
    RETURN QUERY SELECT undodb._index_items(c, index_rank);
    IF c.relispartition THEN  -- a parent's index can adopt that of a key
      RETURN QUERY SELECT undodb._constraint_items(c, index_rank);
    END IF;
    RETURN;
  ELSIF aspect = 'constraints' THEN
    RETURN QUERY SELECT undodb._constraint_items(c, index_rank);
    RETURN;
  ELSIF aspect = 'code' THEN
    RETURN QUERY SELECT undodb._code_items(c);
    RETURN;
  ELSIF aspect = 'comment' THEN
    RETURN QUERY SELECT undodb._comment_items('pg_class', c.oid, 0, object);
    RETURN;
  ELSIF aspect = 'columns' THEN
    RETURN QUERY SELECT undodb._column_items(c) WHERE c.relkind <> 'S';
    RETURN;
  END IF;
  RETURN QUERY SELECT undodb._common_items('pg_class', c.oid, object,
                                           CASE c.relkind WHEN 'S' THEN object ELSE 'TABLE ' || name END,
                                           c.relowner, c.relacl, CASE c.relkind WHEN 'S' THEN 's' ELSE 'r' END::"char");
  -- One look spares the larger queries that would find nothing.
  SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attacl IS NOT NULL) AS column_privileges,
         EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid) AS constraints,
         EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgfoid <> ALL (undodb._recorders())
                 AND (NOT tgisinternal OR tgparentid <> 0 OR tgenabled <> 'O'))
           OR EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid) OR c.relhasrules AS code,
         EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = c.oid) AS statistics,
         EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = c.oid) AS publications INTO holds;
  IF holds.column_privileges THEN
    RETURN QUERY SELECT undodb._column_privileges_items(c);
  END IF;
  IF aspect = 'privileges' THEN
    RETURN;
  END IF;

  CASE c.relkind
    WHEN 'S' THEN
      RETURN QUERY SELECT undodb._sequence_items(c, main);
      RETURN;
    WHEN 'v', 'm' THEN
      RETURN NEXT undodb._view_item(c, object, main);
    WHEN 'f' THEN
      RETURN NEXT undodb._item('foreign table', c.oid::text, name, 30, NULL, 'DROP ' || object, main || jsonb_build_object(
        'fixed', concat(c.relispartition, (SELECT ftoptions FROM pg_foreign_table WHERE ftrelid = c.oid),
                        ARRAY(SELECT inhparent::regclass FROM pg_inherits WHERE inhrelid = c.oid),
                        ARRAY(SELECT (attname, atttypid::regtype, atttypmod, attfdwoptions)::text FROM pg_attribute
                              WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))));
    ELSE
      RETURN QUERY SELECT undodb._table_items(c, main);
  END CASE;
  RETURN QUERY SELECT undodb._column_items(c);
  IF c.relkind <> 'v' THEN
    RETURN QUERY SELECT undodb._storage_items(c, object, CASE c.relkind WHEN 'm' THEN 67 ELSE 33 END);
  END IF;
  IF holds.constraints THEN
    RETURN QUERY SELECT undodb._constraint_items(c, index_rank);
  END IF;
  IF c.relhasindex THEN
    RETURN QUERY SELECT undodb._index_items(c, index_rank);
  END IF;
  IF holds.code THEN
    RETURN QUERY SELECT undodb._code_items(c);
  END IF;
  IF c.relrowsecurity OR c.relforcerowsecurity OR c.relreplident <> 'd' THEN
    RETURN QUERY SELECT undodb._switch_items(c);
  END IF;
  IF holds.statistics THEN
    RETURN QUERY SELECT undodb._statistics_items(c);
  END IF;
  IF holds.publications THEN
    RETURN QUERY SELECT undodb._publication_items(c);
  END IF;
END $$;
