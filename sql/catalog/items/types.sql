-- The items of an enum, a composite type or a domain. A range or base type cannot be brought back.

CREATE OR REPLACE FUNCTION undodb._collate_sql(collation_id oid, type_id oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF collation_id = 0 OR (collation_id = 100 AND type_id IN ('text'::regtype, 'varchar'::regtype)) THEN  -- the default
    RETURN '';
  END IF;
  RETURN (SELECT CASE WHEN collation_id <> typcollation THEN ' COLLATE ' || collation_id::regcollation ELSE '' END
          FROM pg_type WHERE oid = type_id);
END $$;

CREATE OR REPLACE FUNCTION undodb._domain_traits(t pg_type, object text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  default_sql text := 'DEFAULT ' || pg_get_expr(t.typdefaultbin, 0);
  -- From Postgres 17 it has a name.
  not_null text := (SELECT format('CONSTRAINT %I NOT NULL', conname) FROM pg_constraint WHERE contypid = t.oid AND contype = 'n');
BEGIN
  RETURN jsonb_build_object(
    'make', concat('CREATE ', object, ' AS ', format_type(t.typbasetype, t.typtypmod),
                   undodb._collate_sql(t.typcollation, t.typbasetype), ' ' || default_sql,
                   CASE WHEN t.typnotnull THEN ' ' || coalesce(not_null, 'NOT NULL') END),
    'reset', concat(format('ALTER %s DROP NOT NULL; ALTER %1$s %s', object, coalesce('SET ' || default_sql, 'DROP DEFAULT')),
                    CASE WHEN t.typnotnull THEN format('; ALTER %s %s', object, coalesce('ADD ' || not_null, 'SET NOT NULL')) END));
END $$;

CREATE OR REPLACE FUNCTION undodb._type_traits(t pg_type, object text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  labels text[];
  members text;
BEGIN
  CASE t.typtype
    WHEN 'd' THEN
      RETURN undodb._domain_traits(t, object);
    WHEN 'e' THEN
      labels := ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder);
      members := (SELECT string_agg(quote_literal(label), ', ') FROM unnest(labels) label);
      RETURN jsonb_build_object('make', format('CREATE %s AS ENUM (%s)', object, members), 'labels', labels,
                                'shape', cardinality(labels));
    WHEN 'c' THEN
      members := (SELECT string_agg(undodb._column_definition(a), ', ' ORDER BY attnum)
                  FROM pg_attribute a WHERE attrelid = t.typrelid AND NOT attisdropped);
      RETURN jsonb_build_object('make', format('CREATE %s AS (%s)', object, members), 'shape', coalesce(members, ''));
    ELSE
      RETURN jsonb_build_object('fixed', concat_ws(' ', t.typisdefined, t.typstorage, t.typreceive, t.typsend, t.typmodin,
                                                   t.typmodout, t.typanalyze, t.typsubscript));
  END CASE;
END $$;

CREATE OR REPLACE FUNCTION undodb._type_items(t pg_type) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := t.oid::regtype;
  object text := CASE t.typtype WHEN 'd' THEN 'DOMAIN ' ELSE 'TYPE ' END || name;
BEGIN
  RETURN NEXT undodb._item('type', t.oid::text, name, 20, NULL, 'DROP ' || object,
                           undodb._main_traits(object, t.typname, t.typnamespace) || undodb._type_traits(t, object));
  RETURN QUERY SELECT undodb._common_items('pg_type', t.oid, object, object, t.typowner, t.typacl, 'T');
  RETURN QUERY
  SELECT item FROM pg_constraint c, format('%I ON %s', conname, object) named, LATERAL (
    -- Rows that a NOT VALID constraint would reject are loaded before it.
    SELECT undodb._item('constraint', c.oid::text, named, CASE WHEN convalidated THEN 22 ELSE 45 END,
                        format('ALTER %s ADD CONSTRAINT %I %s', object, conname, pg_get_constraintdef(c.oid)),
                        format('ALTER %s DROP CONSTRAINT %I', object, conname),
                        jsonb_build_object('own_name', conname, 'writer', c.xmin,
                                           'rename', format('ALTER %s RENAME CONSTRAINT %I TO ', object, conname)))
    UNION ALL
    SELECT undodb._comment_items('pg_constraint', c.oid, 0, 'CONSTRAINT ' || named) OFFSET 0) items (item)
  WHERE contypid = t.oid AND contype = 'c';
  RETURN QUERY SELECT undodb._comment_items('pg_class', t.typrelid, attnum, format('COLUMN %s.%I', name, attname))
  FROM pg_attribute WHERE attrelid = t.typrelid;
END $$;
