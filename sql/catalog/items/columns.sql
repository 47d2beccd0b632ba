-- The items of a relation's columns.

CREATE OR REPLACE FUNCTION undodb._column_definition(a pg_attribute) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  definition text := format('%I %s%s', a.attname, format_type(a.atttypid, a.atttypmod),
                            undodb._collate_sql(a.attcollation, a.atttypid));
BEGIN
  IF a.attgenerated = '' THEN
    RETURN definition;
  END IF;
  RETURN (SELECT format('%s GENERATED ALWAYS AS (%s) %s', definition, pg_get_expr(adbin, adrelid),
                        CASE a.attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END)
          FROM pg_attrdef WHERE adrelid = a.attrelid AND adnum = a.attnum);
END $$;

CREATE OR REPLACE FUNCTION undodb._storage_word(code "char") RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE code WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' WHEN 'x' THEN 'EXTENDED' END
$$;

-- Those of its settings that are not the usual ones. "altering" is the start of a command that changes the column.
CREATE OR REPLACE FUNCTION undodb._column_setting_items(a pg_attribute, usual_storage "char", key text, named text,
                                                        altering text) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT undodb._item(setting || ' of', key, named, 33, format('%s SET %s', altering, value),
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

CREATE OR REPLACE FUNCTION undodb._column_items(c pg_class) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  is_table boolean := c.relkind IN ('r', 'p');
  found_one record;
  a pg_attribute;
  key text;
  named text;
  altering text;
  definition text;
  default_sql text;
BEGIN
  FOR found_one IN
    SELECT attribute, attribute.xmin, typstorage, typtype,
           EXISTS (SELECT FROM pg_description WHERE objoid = c.oid AND classoid = 'pg_class'::regclass AND objsubid > 0)
             OR EXISTS (SELECT FROM pg_seclabel WHERE objoid = c.oid) AS may_have_comment
    FROM pg_attribute attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
  LOOP
    a := found_one.attribute;
    key := c.oid || '/' || a.attnum;
    named := format('%s.%I', name, a.attname);
    altering := format('ALTER TABLE ONLY %s ALTER %I', name, a.attname);
    definition := undodb._column_definition(a);
    default_sql := NULL;
    IF a.atthasdef AND a.attgenerated = '' THEN
      default_sql := (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = c.oid AND adnum = a.attnum);
    END IF;
    RETURN NEXT undodb._item(
      'column', key, named, 32, CASE WHEN is_table THEN format('ALTER TABLE %s ADD %s', name, definition) END,
      format('ALTER TABLE %s DROP %I', name, a.attname), jsonb_build_object(
        'definition', definition, 'cast', format_type(a.atttypid, a.atttypmod), 'default', default_sql,
        'type', format_type(a.atttypid, a.atttypmod) || undodb._collate_sql(a.attcollation, a.atttypid),
        'base', format_type(CASE found_one.typtype WHEN 'd' THEN undodb._base_type(a.atttypid) ELSE a.atttypid END, NULL),
        'is_generated', a.attgenerated <> '', 'is_inherited', a.attinhcount > 0, 'is_local', a.attislocal,
        'is_derived', NOT is_table, 'writer', found_one.xmin, 'own_name', a.attname,
        'rename', format('ALTER TABLE %s RENAME %I TO ', name, a.attname)));
    IF default_sql IS NOT NULL THEN
      RETURN NEXT undodb._item('default of', key, named, CASE WHEN is_table THEN 40 ELSE 70 END,
                               altering || ' SET DEFAULT ' || default_sql, altering || ' DROP DEFAULT');
    END IF;
    -- From Postgres 18 it is a constraint.
    IF a.attnotnull AND current_setting('server_version_num')::int < 180000 THEN
      RETURN NEXT undodb._item('NOT NULL of', key, named, 41, format('ALTER TABLE %s ALTER %I SET NOT NULL', name, a.attname),
                               -- An inheritance child's is an item of its own.
                               format('ALTER TABLE %s%s ALTER %I DROP NOT NULL', CASE c.relkind WHEN 'r' THEN 'ONLY ' END, name, a.attname),
                               jsonb_build_object('is_parents', c.relispartition, 'reaches_down', CASE c.relkind WHEN 'p' THEN true END));
    END IF;
    IF c.relkind <> 'v' AND (a.attstattarget >= 0 OR a.attstorage <> found_one.typstorage OR a.attcompression <> ''
                             OR a.attoptions IS NOT NULL) THEN
      RETURN QUERY SELECT undodb._column_setting_items(a, found_one.typstorage, key, named, altering);
    END IF;
    IF found_one.may_have_comment THEN
      RETURN QUERY SELECT undodb._comment_items('pg_class', c.oid, a.attnum, 'COLUMN ' || named);
    END IF;
  END LOOP;
END $$;
