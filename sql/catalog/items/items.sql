-- An object as a list of catalog items, each with the SQL that makes and unmakes it. A schema change is the difference
-- between two such lists. Every item has:
--   key         what stays the same through a rename: its kind and OIDs
--   name        what stays the same through a restore, such as "index public.unpaid"
--   rank        items are made in rising order, and unmade in falling order
--   class, object_oid, schema, object, owner    the object that it belongs to
-- and may have:
--   make, unmake    one with no "make" cannot be brought back
--   reset           sets it back in place, if it is still there
--   shape           if this has changed, it cannot be reset, and is rebuilt with all that depends on it
--   definition      what is compared, if that is not "make"
--   variant         is compared too
--   fixed           no command can take back a change to this
--   caveat          how it would differ once made again, which makes its loss irreversible
--   writer          the transaction that wrote its catalog row
--   is_main         it stands for the object itself
--   is_inherited    Postgres makes and unmakes it along with its parent's
--   is_local        it would stay if its parent's went
--   is_parents      it goes with its parent's, but is made by itself
--   is_link         it ties the table to another, so it is unmade even if the table is about to go
--   is_derived      it comes and goes with a view's query
--   is_incidental   a later change to it is no reason to keep its object
--   is_fleeting     its object depends on a temporary one
--   reaches_down    unmaking it also unmakes its partitions'
--   positions       the columns, in order, of the tables whose columns "make" names by position
--   seal            what the installer runs once the owner has made it, in place of the LEAKPROOF in "make"
--   by_installer    the installer runs its SQL, in place of the object's owner
--
-- The ranks:
--    0 an unknown object          33 table and column settings    65 view
--    1 schema                     35 (the saved rows)             66 materialized view
--    5 owner                      40 default                      67 its storage and indexes
--   15 extension                  41 NOT NULL                     70 trigger, rule, policy, a view's default
--   16 its rows                   42 identity sequence            72 state of a trigger or rule
--   20 type                       43 a sequence's column          75 index settings, clustering, statistics
--   22 valid domain constraint    45 check, NOT VALID domain's    80 row security, replica identity
--   25 function                   54 key, index; one less for     85 comment, security label
--   28 sequence                      each level of partitions     90 privileges, and 91 a column's
--   30 table                      55 attachment of a partition    92 publication
--   32 column, and its values     60 foreign key                  95 default privileges
-- A sequence's position is set one rank after the sequence.
--
-- The small functions in this folder are PL/pgSQL, which keeps its plans: they run for every item of every statement.
-- Each OFFSET 0 keeps the planner from flattening a lateral UNION, which it gets wrong.

CREATE OR REPLACE FUNCTION undodb._item(kind text, key text, name text, rank int, make text, unmake text,
                                        extra jsonb DEFAULT '{}')
RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN jsonb_strip_nulls(jsonb_build_object('kind', kind, 'key', kind || ' ' || key, 'name', kind || ' ' || name,
                                              'rank', rank, 'make', make, 'unmake', unmake) || extra);
END $$;

CREATE OR REPLACE FUNCTION undodb._object_name(item jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT concat(quote_ident(item ->> 'schema') || '.', quote_ident(item ->> 'object'))
$$;

CREATE OR REPLACE FUNCTION undodb._definition(item jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT coalesce(item ->> 'definition', item ->> 'make', '')
$$;

-- An expression that is printed, parsed and printed again can have its casts and brackets in other places.
CREATE OR REPLACE FUNCTION undodb._normalized_definition(item jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT regexp_replace(undodb._definition(item), $re$::(character varying|text|bpchar)(\[\])?|[()]$re$, '', 'g')
$$;

-- "object" is how ALTER names it. Only an object in a schema has a "namespace".
CREATE OR REPLACE FUNCTION undodb._main_traits(object text, own_name name, namespace oid) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN jsonb_build_object('is_main', true, 'own_name', own_name, 'rename', format('ALTER %s RENAME TO ', object),
                            'namespace', namespace::bigint, 'move', format('ALTER %s SET SCHEMA ', object));
END $$;

CREATE OR REPLACE FUNCTION undodb._comment_items(class regclass, id oid, sub int, object text) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE ROWS 1 AS $$
BEGIN
  RETURN QUERY
  SELECT undodb._item('comment on', concat_ws('/', class, id, sub), object, 85,
                      format('COMMENT ON %s IS %L', object, description), format('COMMENT ON %s IS NULL', object),
                      jsonb_build_object('is_incidental', true, 'writer', xmin))
  FROM pg_description WHERE objoid = id AND classoid = class AND objsubid = sub
  UNION ALL
  SELECT undodb._item('security label on', concat_ws('/', class, id, sub, provider), object, 85,
                      format('SECURITY LABEL FOR %I ON %s IS %L', provider, object, label),
                      format('SECURITY LABEL FOR %I ON %s IS NULL', provider, object))
  FROM pg_seclabel WHERE objoid = id AND classoid = class AND objsubid = sub;
END $$;

-- The comment, owner and privileges of an object. "granted" is how GRANT names it.
CREATE OR REPLACE FUNCTION undodb._common_items(class regclass, id oid, object text, granted text, owner oid,
                                                acl aclitem[], acl_kind "char")
RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY SELECT undodb._comment_items(class, id, 0, object);
  RETURN NEXT undodb._item('owner of', class || '/' || id, object, 5,
                           format('ALTER %s OWNER TO %s', object, owner::regrole), NULL,
                           '{"is_incidental": true, "by_installer": true}');
  RETURN NEXT undodb._privileges_item(class || '/' || id, object, granted, owner, acl, acl_kind);
END $$;

-- With an "aspect", only that much of a relation: see _relation_items.
CREATE OR REPLACE FUNCTION undodb._items_of(class oid, id oid, aspect text) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  whose jsonb := jsonb_build_object('class', class::bigint, 'object_oid', id::bigint);
  c pg_class;
BEGIN
  CASE class::regclass::text
    WHEN 'pg_class' THEN
      SELECT * INTO c FROM pg_class WHERE oid = id;
      IF FOUND THEN
        whose := whose || jsonb_strip_nulls(jsonb_build_object(
          'schema', (parse_ident(c.relnamespace::regnamespace::text))[1], 'object', c.relname,
          'owner', pg_get_userbyid(c.relowner), 'table_id', CASE WHEN c.relhastriggers THEN undodb._table_id(id) END));
        RETURN QUERY SELECT item || whose FROM undodb._relation_items(c, aspect) item;
      END IF;
    WHEN 'pg_type' THEN
      RETURN QUERY
      SELECT item || whose || jsonb_build_object('schema', nspname, 'object', typname, 'owner', pg_get_userbyid(typowner))
      FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace, undodb._type_items(t) item WHERE t.oid = id;
    WHEN 'pg_proc' THEN
      RETURN QUERY
      SELECT item || whose || jsonb_build_object('schema', nspname, 'object', proname, 'owner', pg_get_userbyid(proowner))
      FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace, undodb._function_items(p) item WHERE p.oid = id;
    WHEN 'pg_namespace' THEN
      RETURN QUERY SELECT item || whose || jsonb_build_object('object', nspname, 'by_installer', true)
      FROM pg_namespace n, undodb._schema_items(n) item WHERE n.oid = id;
    WHEN 'pg_extension' THEN
      RETURN QUERY SELECT item || whose || jsonb_build_object('object', extname)
      FROM pg_extension e, undodb._extension_items(e) item WHERE e.oid = id;
    WHEN 'pg_default_acl' THEN
      RETURN QUERY SELECT item || whose || '{"object": "default privileges", "by_installer": true}'
      FROM undodb._default_privileges_items(0) item;
    ELSE
      RETURN QUERY SELECT undodb._item('the', class || '/' || id, description, 0, NULL, NULL, whose || '{"is_main": true}')
      FROM pg_describe_object(class, id, 0) description WHERE description IS NOT NULL;
  END CASE;
END $$;

-- Every name is printed with its schema, and every constant in one form.
CREATE OR REPLACE FUNCTION undodb._items(objects undodb.object[], aspect text DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on
SET plan_cache_mode = force_generic_plan SET jit = off /* pinned settings */ AS $$
DECLARE
  fleeting undodb.object[] := CASE WHEN pg_my_temp_schema() <> 0 THEN undodb._fleeting_objects() END;
BEGIN
  RETURN (SELECT coalesce(jsonb_agg(CASE WHEN (class, id)::undodb.object = ANY (fleeting) THEN item || '{"is_fleeting": true}' ELSE item END), '[]')
          FROM (SELECT DISTINCT id, class FROM unnest(objects) ORDER BY id, class) each_once,
               undodb._items_of(class, id, aspect) item);
END $$;

CREATE OR REPLACE FUNCTION undodb._items_by_name(items jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(item ->> 'name', item), '{}') FROM jsonb_array_elements(items) item);
END $$;

-- The objects that now have the names of these items' objects.
CREATE OR REPLACE FUNCTION undodb._namesakes(items jsonb[]) RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT (class, id)::undodb.object
    FROM (SELECT DISTINCT item ->> 'schema', item ->> 'object' FROM unnest(items) item) wanted (schema, name),
         undodb._objects_named(name::name)
    WHERE schema_name::text IS NOT DISTINCT FROM schema);
END $$;
