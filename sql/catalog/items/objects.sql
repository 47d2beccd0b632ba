-- The parts of schemas, types, functions and extensions. One with no "make" cannot be brought back.

CREATE OR REPLACE FUNCTION undodb._schema_parts(n pg_namespace) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  object text := format('SCHEMA %I', n.nspname);
BEGIN
  RETURN NEXT undodb._part('schema', n.oid::text, quote_ident(n.nspname), 1, 'CREATE ' || object, 'DROP ' || object,
                           '{"is_main": true}' || undodb._renamable(format('ALTER %s RENAME TO ', object), n.nspname));
  RETURN QUERY SELECT undodb._common_parts('pg_namespace', n.oid, object, object, n.nspowner, n.nspacl, 'n');
  RETURN QUERY
  SELECT undodb._part('default privileges', d.oid::text,
                      format('of %s on %s in %s', defaclrole::regrole, objects, object), 95,
                      undodb._grants_sql(defaclacl,
                                         replace(command, '%', '%%') || ' GRANT %s ON ' || objects || ' TO %s'),
                      format('%s REVOKE ALL ON %s FROM %s', command, objects, undodb._grantees(defaclacl)),
                      jsonb_build_object('gist', undodb._acl_gist(defaclacl)))
  FROM pg_default_acl d, format('ALTER DEFAULT PRIVILEGES FOR ROLE %s IN %s', defaclrole::regrole, object) command,
       LATERAL (SELECT CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS'
                                          ELSE 'TYPES' END) o (objects)
  WHERE defaclnamespace = n.oid;
END $$;

CREATE OR REPLACE FUNCTION undodb._collate_sql(collation_id oid, type_id oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT CASE WHEN collation_id <> typcollation THEN ' COLLATE ' || collation_id::regcollation ELSE '' END
    FROM pg_type WHERE oid = type_id);
END $$;

CREATE OR REPLACE FUNCTION undodb._type_sql(a pg_attribute) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN format_type(a.atttypid, a.atttypmod) || undodb._collate_sql(a.attcollation, a.atttypid);
END $$;

CREATE OR REPLACE FUNCTION undodb._type_parts(t pg_type) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := t.oid::regtype;
  object text := CASE t.typtype WHEN 'd' THEN 'DOMAIN ' ELSE 'TYPE ' END || name;
BEGIN
  RETURN NEXT undodb._part('type', t.oid::text, name, 20, 'CREATE ' || object || ' AS ' || CASE t.typtype
    WHEN 'e' THEN format('ENUM (%s)', (SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder)
                                       FROM pg_enum WHERE enumtypid = t.oid))
    WHEN 'c' THEN format('(%s)', (SELECT string_agg(format('%I %s', attname, undodb._type_sql(a)), ', ' ORDER BY attnum)
                                  FROM pg_attribute a WHERE attrelid = t.typrelid AND NOT attisdropped))
    WHEN 'd' THEN concat(format_type(t.typbasetype, t.typtypmod), undodb._collate_sql(t.typcollation, t.typbasetype),
                         ' DEFAULT ' || pg_get_expr(t.typdefaultbin, 0), CASE WHEN t.typnotnull THEN coalesce(
                           (SELECT format(' CONSTRAINT %I', conname) FROM pg_constraint
                            WHERE contypid = t.oid AND contype = 'n'), '')
                           || ' NOT NULL' END)
    END, 'DROP ' || object, '{"is_main": true}' || undodb._renamable(format('ALTER %s RENAME TO ', object), t.typname));
  RETURN QUERY SELECT undodb._common_parts('pg_type', t.oid, object, object, t.typowner, t.typacl, 'T');
  RETURN QUERY
  SELECT part FROM pg_constraint c, format('%I ON %s', conname, object) named, LATERAL (
    -- Rows that a NOT VALID constraint would reject are loaded before it.
    SELECT undodb._part('constraint', c.oid::text, named, CASE WHEN convalidated THEN 22 ELSE 45 END,
                        format('ALTER %s ADD CONSTRAINT %I %s', object, conname, pg_get_constraintdef(c.oid)),
                        format('ALTER %s DROP CONSTRAINT %I', object, conname))
    UNION ALL
    SELECT undodb._comment_part('pg_constraint', c.oid, 0, 'CONSTRAINT ' || named) OFFSET 0) parts (part)
  WHERE contypid = t.oid AND contype = 'c';
  RETURN QUERY SELECT undodb._comment_part('pg_class', t.typrelid, attnum, format('COLUMN %s.%I', name, attname))
  FROM pg_attribute WHERE attrelid = t.typrelid;
END $$;

CREATE OR REPLACE FUNCTION undodb._function_parts(p pg_proc) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  object text := 'ROUTINE ' || p.oid::regprocedure;
  definition text := CASE WHEN p.prokind <> 'a' THEN pg_get_functiondef(p.oid) END;
BEGIN
  RETURN NEXT undodb._part('function', p.oid::text, p.oid::regprocedure::text, 25,
                           regexp_replace(definition, '^CREATE OR REPLACE', 'CREATE'),
                           'DROP ' || object, jsonb_build_object('is_main', true, 'reset', definition)
                                              || undodb._renamable(format('ALTER %s RENAME TO ', object), p.proname));
  RETURN QUERY SELECT undodb._common_parts('pg_proc', p.oid, object, object, p.proowner, p.proacl, 'f');
END $$;

-- Its members come back with it, but the rows that a user put in its tables would not.
CREATE OR REPLACE FUNCTION undodb._extension_parts(e pg_extension) RETURNS SETOF jsonb
LANGUAGE sql STABLE AS $$
  SELECT undodb._part('extension', e.oid::text, quote_ident(e.extname), 15,
                      CASE WHEN e.extconfig IS NULL THEN format('CREATE EXTENSION %I SCHEMA %s VERSION %L', e.extname,
                                                                e.extnamespace::regnamespace, e.extversion) END,
                      format('DROP EXTENSION %I', e.extname), '{"is_main": true}')
$$;
