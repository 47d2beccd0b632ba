-- The parts inside a table: its columns, constraints, indexes, triggers and the like.
-- Each OFFSET 0 keeps the planner from flattening a lateral UNION, which it gets wrong.

CREATE OR REPLACE FUNCTION undodb._column_definition(a pg_attribute) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT format('%I %s', a.attname, undodb._type_sql(a)) || coalesce((
      SELECT format(' GENERATED ALWAYS AS (%s) %s', pg_get_expr(adbin, adrelid),
                    CASE a.attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END)
      FROM pg_attrdef WHERE adrelid = a.attrelid AND adnum = a.attnum AND a.attgenerated <> ''), ''));
END $$;

CREATE OR REPLACE FUNCTION undodb._default_sql(a pg_attribute) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef
    WHERE adrelid = a.attrelid AND adnum = a.attnum AND a.attgenerated = '');
END $$;

CREATE OR REPLACE FUNCTION undodb._options_sql(options text[], prefix text DEFAULT '', with_values boolean DEFAULT true)
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN (
    SELECT string_agg(concat(prefix, quote_ident(option_name),
                             CASE WHEN with_values THEN '=' || quote_literal(option_value) END), ', ')
    FROM pg_options_to_table(options)
    -- Some servers stamp each column with this. No command sets it, and pg_dump leaves it out too.
    WHERE option_name <> 'pg_attver');
END $$;

-- Storage options and tablespace, of a table or an index.
CREATE OR REPLACE FUNCTION undodb._storage_parts(c pg_class, object text, rank int) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT undodb._part(prefix || 'options of', c.oid::text, object, rank,
                      format('ALTER %s SET (%s)', object, undodb._options_sql(options, prefix)),
                      format('ALTER %s RESET (%s)', object, undodb._options_sql(options, prefix, false)))
  FROM (VALUES ('', c.reloptions),
               ('toast.', (SELECT reloptions FROM pg_class WHERE oid = c.reltoastrelid))) o (prefix, options)
  WHERE options IS NOT NULL
  UNION ALL
  SELECT undodb._part('tablespace of', c.oid::text, object, rank, format('ALTER %s SET TABLESPACE %I', object, spcname),
                      format('ALTER %s SET TABLESPACE %I', object, (
                        SELECT usual.spcname FROM pg_database JOIN pg_tablespace usual ON usual.oid = dattablespace
                        WHERE datname = current_database())))
  FROM pg_tablespace WHERE oid = c.reltablespace;
END $$;

-- The column itself.
CREATE OR REPLACE FUNCTION undodb._column_part(a pg_attribute, key text, named text, is_table boolean,
                                               default_sql text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := a.attrelid::regclass;
  definition text := undodb._column_definition(a);
BEGIN
  RETURN undodb._part(
    'column', key, named, 32, CASE WHEN is_table THEN format('ALTER TABLE %s ADD %s', name, definition) END,
    format('ALTER TABLE %s DROP %I', name, a.attname),
    jsonb_build_object(
      'gist', definition, 'type', undodb._type_sql(a), 'cast', format_type(a.atttypid, a.atttypmod),
      'base', format_type(undodb._base_type(a.atttypid), NULL), 'is_generated', a.attgenerated <> '',
      'is_inherited', a.attinhcount > 0, 'is_derived', NOT is_table, 'default', default_sql)
    || undodb._renamable(format('ALTER TABLE %s RENAME %I TO ', name, a.attname), a.attname));
END $$;

CREATE OR REPLACE FUNCTION undodb._storage_word(code "char") RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE code WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' WHEN 'x' THEN 'EXTENDED' END
$$;

-- Those of its settings that are not the usual ones. "altering" is the start of a command that changes the column.
CREATE OR REPLACE FUNCTION undodb._column_setting_parts(a pg_attribute, usual_storage "char", key text, named text,
                                                        altering text) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT undodb._part(setting || ' of', key, named, 33, format('%s SET %s', altering, value),
                      format('%s %s', altering, usual))
  FROM (VALUES
    ('statistics', 'STATISTICS ' || nullif(a.attstattarget, -1), 'SET STATISTICS -1'),
    ('storage', 'STORAGE ' || undodb._storage_word(nullif(a.attstorage, usual_storage)),
     'SET STORAGE ' || undodb._storage_word(usual_storage)),
    ('compression', CASE a.attcompression WHEN 'p' THEN 'COMPRESSION pglz' WHEN 'l' THEN 'COMPRESSION lz4' END,
     'SET COMPRESSION default'),
    ('options', '(' || undodb._options_sql(a.attoptions) || ')',
     'RESET (' || undodb._options_sql(a.attoptions, '', false) || ')')
  ) settings (setting, value, usual) WHERE value IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION undodb._column_parts(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  is_table boolean := c.relkind IN ('r', 'p');
BEGIN
  RETURN QUERY
  SELECT part FROM pg_attribute a JOIN pg_type t ON t.oid = atttypid,
       undodb._default_sql(a) default_sql,
       format('%s/%s', c.oid, attnum) key, format('%s.%I', name, attname) named,
       format('ALTER TABLE ONLY %s ALTER %I', name, attname) altering, LATERAL (
    SELECT undodb._column_part(a, key, named, is_table, default_sql)
    UNION ALL
    SELECT undodb._part('default of', key, named, CASE WHEN is_table THEN 40 ELSE 70 END,
                        altering || ' SET DEFAULT ' || default_sql, altering || ' DROP DEFAULT')
    WHERE default_sql IS NOT NULL
    UNION ALL
    -- From Postgres 18 it is a constraint.
    SELECT undodb._part('NOT NULL of', key, named, 41, format('ALTER TABLE %s ALTER %I SET NOT NULL', name, attname),
                        format('ALTER TABLE %s ALTER %I DROP NOT NULL', name, attname),
                        jsonb_build_object('is_parents', c.relispartition))
    WHERE attnotnull AND current_setting('server_version_num')::int < 180000
    UNION ALL
    SELECT undodb._column_setting_parts(a, t.typstorage, key, named, altering) WHERE c.relkind <> 'v'
    UNION ALL
    SELECT undodb._part('privileges on column', key, named, 91,
                        undodb._grants_sql(
                          attacl, 'GRANT %s ' || replace(format('(%I) ON %s', attname, name), '%', '%%') || ' TO %s'),
                        format('REVOKE ALL (%I) ON %s FROM %s', attname, name, undodb._grantees(attacl)),
                        jsonb_build_object('gist', undodb._acl_gist(attacl), 'is_incidental', true,
                                           'caveat', undodb._acl_caveat(attacl, c.relowner)))
    WHERE attacl <> '{}'
    UNION ALL
    SELECT undodb._comment_part('pg_class', c.oid, attnum, 'COLUMN ' || named) OFFSET 0) parts (part)
  WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum;
END $$;

-- A partition is made as a table of its own, with its own indexes, which attaching it then joins to the parent's.
CREATE OR REPLACE FUNCTION undodb._constraint_parts(c pg_class, index_rank int) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT part FROM pg_constraint k, format('%I ON %s', conname, name) named, LATERAL (
    -- A change of type makes a NOT NULL anew, which is no difference.
    SELECT undodb._part('constraint', CASE contype WHEN 'n' THEN c.oid || '/' || conkey[1] ELSE k.oid::text END, named,
                        CASE contype WHEN 'n' THEN 41 WHEN 'c' THEN 45 WHEN 'f' THEN 60 ELSE index_rank END,
                        format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(k.oid)),
                        format('ALTER TABLE %s DROP CONSTRAINT %I', name, conname),
                        jsonb_build_object('oid', CASE WHEN contype <> 'f' THEN conindid::bigint END,
                                           'is_link', contype = 'f', 'is_parents', conparentid <> 0,
                                           'is_inherited', coninhcount > 0 AND contype IN ('c', 'n'))
                        || undodb._renamable(format('ALTER TABLE %s RENAME CONSTRAINT %I TO ', name, conname), conname))
    UNION ALL
    SELECT undodb._comment_part('pg_constraint', k.oid, 0, 'CONSTRAINT ' || named)
           || jsonb_build_object('oid', k.oid::bigint) OFFSET 0) parts (part)
  WHERE conrelid = c.oid AND contype <> 't' AND (contype <> 'f' OR conparentid = 0);
END $$;

-- An index that backs a key is made by its constraint, so only its settings are parts.
CREATE OR REPLACE FUNCTION undodb._index_parts(c pg_class, index_rank int) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT part FROM pg_index i JOIN pg_class x ON x.oid = indexrelid, format('INDEX %s', x.oid::regclass) object,
       LATERAL (SELECT EXISTS (SELECT FROM pg_constraint
                               WHERE conrelid = c.oid AND conindid = x.oid AND contype IN ('p', 'u', 'x'))) k (is_key),
       LATERAL (
    SELECT undodb._part('index', x.oid::text, x.oid::regclass::text, index_rank,
                        replace(pg_get_indexdef(x.oid), format(' ON ONLY %s USING ', name),
                                format(' ON %s USING ', name)),
                        'DROP ' || object,
                        jsonb_build_object(
                          'oid', x.oid::bigint, 'is_parents', x.relispartition,
                          'caveat', CASE WHEN NOT indisvalid THEN 'it is invalid' END)
                        || undodb._renamable(format('ALTER %s RENAME TO ', object), x.relname)) WHERE NOT is_key
    UNION ALL
    SELECT stored FROM undodb._storage_parts(x, object, 75) stored WHERE is_key OR stored ->> 'kind' = 'tablespace of'
    UNION ALL
    SELECT undodb._part('statistics of', x.oid || '/' || attnum, object || ' column ' || attnum, 75,
                        format('ALTER %s ALTER %s SET STATISTICS %s', object, attnum, attstattarget),
                        format('ALTER %s ALTER %s SET STATISTICS -1', object, attnum))
    FROM pg_attribute WHERE attrelid = x.oid AND attstattarget >= 0
    UNION ALL
    SELECT undodb._part('clustering of', c.oid::text, name, 75, format('ALTER TABLE %s CLUSTER ON %I', name, x.relname),
                        format('ALTER TABLE %s SET WITHOUT CLUSTER', name)) WHERE indisclustered
    UNION ALL
    SELECT undodb._comment_part('pg_class', x.oid, 0, object) || jsonb_build_object('oid', x.oid::bigint)
    OFFSET 0) parts (part)
  WHERE indrelid = c.oid;
END $$;

CREATE OR REPLACE FUNCTION undodb._firing_sql(name text, kind text, own_name name, state "char") RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN format('ALTER TABLE ONLY %s %s %s %I', name,
                CASE state WHEN 'D' THEN 'DISABLE' WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA'
                           ELSE 'ENABLE' END,
                kind, own_name);
END $$;

CREATE OR REPLACE FUNCTION undodb._policy_sql(p pg_policy) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN concat(
    format('CREATE POLICY %I ON %s AS %s FOR %s TO %s', p.polname, p.polrelid::regclass,
           CASE WHEN p.polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
           CASE p.polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE'
                         ELSE 'ALL' END,
           (SELECT string_agg(undodb._grantee(r), ', ') FROM unnest(p.polroles) r)),
    ' USING (' || pg_get_expr(p.polqual, p.polrelid) || ')',
    ' WITH CHECK (' || pg_get_expr(p.polwithcheck, p.polrelid) || ')');
END $$;

-- Triggers, rules and policies.
CREATE OR REPLACE FUNCTION undodb._code_parts(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT part FROM (
    SELECT 'TRIGGER', tableoid, oid, tgname, tgenabled, CASE WHEN tgparentid = 0 THEN pg_get_triggerdef(oid) END
    FROM pg_trigger WHERE tgrelid = c.oid AND undodb._is_user_trigger(oid)
    UNION ALL
    SELECT 'RULE', tableoid, oid, rulename, ev_enabled, pg_get_ruledef(oid) FROM pg_rewrite
    WHERE ev_class = c.oid AND rulename <> '_RETURN'
    UNION ALL
    SELECT 'POLICY', tableoid, oid, polname, 'O', undodb._policy_sql(p) FROM pg_policy p WHERE polrelid = c.oid
  ) code (kind, class, id, own_name, state, definition), format('%I ON %s', own_name, name) named, LATERAL (
    SELECT undodb._part(lower(kind), id::text, named, 70, definition, format('DROP %s %s', kind, named),
                        undodb._renamable(format('ALTER %s %s RENAME TO ', kind, named), own_name))
    WHERE definition IS NOT NULL
    UNION ALL
    SELECT undodb._part('state of ' || lower(kind), id::text, named, 72,
                        undodb._firing_sql(name, kind, own_name, state),
                        undodb._firing_sql(name, kind, own_name, 'O')) WHERE state <> 'O'
    UNION ALL
    SELECT undodb._comment_part(class, id, 0, kind || ' ' || named) OFFSET 0) parts (part);
END $$;

-- Row security and replica identity.
CREATE OR REPLACE FUNCTION undodb._switch_parts(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT undodb._part(kind, c.oid::text, name, 80, format('ALTER TABLE ONLY %s %s', name, make),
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

CREATE OR REPLACE FUNCTION undodb._statistics_parts(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT part FROM pg_statistic_ext s, format('%s.%I', stxnamespace::regnamespace, stxname) named, LATERAL (
    SELECT undodb._part(
      'statistics', s.oid::text, named, 75,
      concat(pg_get_statisticsobjdef(s.oid),
             format('; ALTER STATISTICS %s SET STATISTICS %s', named, coalesce(stxstattarget, -1))),
      'DROP STATISTICS ' || named,
      jsonb_build_object(
        'caveat', CASE WHEN stxowner <> c.relowner THEN 'it would pass to the table''s owner' END,
        -- Its columns are printed in the table's order, which a restore can change.
        'gist', (SELECT string_agg(word, ' ' ORDER BY word)
                 FROM regexp_split_to_table(pg_get_statisticsobjdef(s.oid), ',? ') word)))
    UNION ALL
    SELECT undodb._comment_part('pg_statistic_ext', s.oid, 0, 'STATISTICS ' || named) OFFSET 0) parts (part)
  WHERE stxrelid = c.oid;
END $$;

-- A row filter or a column list, which Postgres 14 lacks, is not brought back.
CREATE OR REPLACE FUNCTION undodb._publication_parts(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
BEGIN
  RETURN QUERY
  SELECT undodb._part('publication of', r.oid::text, format('%s in %I', name, pubname), 92,
                      CASE WHEN coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL
                           THEN format('ALTER PUBLICATION %I ADD TABLE ONLY %s', pubname, name) END,
                      format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, name), '{"by_installer": true}')
  FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = c.oid;
END $$;
