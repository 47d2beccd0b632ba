-- Objects, and what goes with them. An object has a name of its own in a schema, or is a schema or an extension. Indexes,
-- constraints, columns and the like are items of their table. The default privileges that name no schema count as one object.

-- "schema_name" is NULL for an object that is in none.
CREATE OR REPLACE FUNCTION undodb._objects_named(wanted name) RETURNS TABLE (class oid, id oid, schema_name name)
LANGUAGE plpgsql STABLE ROWS 1 AS $$
BEGIN
  RETURN QUERY
  SELECT o.class, o.id, nspname FROM (
    SELECT tableoid, oid, relnamespace FROM pg_class WHERE relname = wanted
    UNION ALL
    SELECT tableoid, oid, typnamespace FROM pg_type WHERE typname = wanted
    UNION ALL
    SELECT tableoid, oid, pronamespace FROM pg_proc WHERE proname = wanted
    UNION ALL
    SELECT tableoid, oid, stxnamespace FROM pg_statistic_ext WHERE stxname = wanted
  ) o (class, id, namespace), LATERAL (SELECT nspname FROM pg_namespace WHERE oid = namespace OFFSET 0) n
  WHERE undodb._is_user_schema(nspname)
  UNION ALL
  SELECT tableoid, oid, NULL FROM pg_namespace WHERE nspname = wanted AND undodb._is_user_schema(wanted)
  UNION ALL
  SELECT tableoid, oid, NULL FROM pg_extension WHERE extname = wanted AND wanted NOT IN ('undodb', 'undodb_native')
  UNION ALL
  SELECT 'pg_default_acl'::regclass::oid, 0::oid, NULL WHERE wanted = 'default privileges';
END $$;

CREATE OR REPLACE FUNCTION undodb._is_extension_member(class oid, id oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype = 'e');
END $$;

-- The relations and functions in those of the objects that are schemas.
CREATE OR REPLACE FUNCTION undodb._schema_members(objects undodb.object[]) RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT (classid, objid)::undodb.object FROM unnest(objects) JOIN pg_depend ON refclassid = class AND refobjid = id
    WHERE class = 'pg_namespace'::regclass AND classid IN ('pg_class'::regclass, 'pg_proc'::regclass));
END $$;

-- All that dropping these objects takes with it. "column_number" is 0 for a whole object.
CREATE OR REPLACE FUNCTION undodb._doomed(objects undodb.object[], cascades boolean)
RETURNS TABLE (class oid, id oid, column_number int)
LANGUAGE plpgsql STABLE ROWS 20 AS $$
BEGIN
  RETURN QUERY
  WITH RECURSIVE doomed (class, id, column_number) AS (
    SELECT o.class, o.id, 0 FROM unnest(objects) o
    UNION
    SELECT next.* FROM doomed, LATERAL (
      SELECT d.classid, d.objid, d.objsubid FROM pg_depend d
      WHERE d.refclassid = doomed.class AND d.refobjid = doomed.id AND doomed.column_number IN (0, d.refobjsubid)
        AND (cascades OR d.deptype <> 'n')
      UNION ALL
      -- A view goes with its rule, a generated column with its expression, and an extension with any of its members.
      SELECT d.refclassid, d.refobjid, d.refobjsubid FROM pg_depend d
      WHERE d.classid = doomed.class AND d.objid = doomed.id AND d.objsubid = doomed.column_number AND cascades
        AND (d.deptype = 'e' OR d.deptype = 'i' AND d.classid IN ('pg_rewrite'::regclass, 'pg_attrdef'::regclass, 'pg_class'::regclass))
      OFFSET 0) next)
  SELECT * FROM doomed;
END $$;

-- The object that a catalog row is an item of. NULL for what is not described, such as an array type or a temporary table.
-- A row of a catalog that is not known here is an object of its own.
CREATE OR REPLACE FUNCTION undodb._object_of(class oid, id oid) RETURNS undodb.object
LANGUAGE plpgsql STABLE AS $$
DECLARE
  rel oid;
  c record;
BEGIN
  CASE class::regclass::text
    WHEN 'pg_class' THEN
      SELECT relkind, reltype, relnamespace INTO c FROM pg_class WHERE oid = id;
      IF c.relkind = 'c' THEN
        RETURN undodb._object_of('pg_type'::regclass, c.reltype);
      ELSIF c.relkind IN ('i', 'I') THEN
        rel := (SELECT indrelid FROM pg_index WHERE indexrelid = id);
      ELSE
        RETURN CASE WHEN undodb._is_user_schema(c.relnamespace::regnamespace::name) THEN (class, id)::undodb.object END;
      END IF;
    WHEN 'pg_constraint' THEN
      RETURN (SELECT CASE WHEN conrelid <> 0 THEN undodb._object_of('pg_class'::regclass, conrelid)
                          ELSE undodb._object_of('pg_type'::regclass, contypid) END FROM pg_constraint WHERE oid = id);
    WHEN 'pg_attrdef' THEN rel := (SELECT adrelid FROM pg_attrdef WHERE oid = id);
    WHEN 'pg_trigger' THEN rel := (SELECT tgrelid FROM pg_trigger WHERE oid = id);
    WHEN 'pg_rewrite' THEN rel := (SELECT ev_class FROM pg_rewrite WHERE oid = id);
    WHEN 'pg_policy' THEN rel := (SELECT polrelid FROM pg_policy WHERE oid = id);
    WHEN 'pg_statistic_ext' THEN rel := (SELECT stxrelid FROM pg_statistic_ext WHERE oid = id);
    WHEN 'pg_publication_rel' THEN rel := (SELECT prrelid FROM pg_publication_rel WHERE oid = id);
    WHEN 'pg_amop', 'pg_amproc' THEN RETURN NULL;
    WHEN 'pg_default_acl' THEN
      RETURN coalesce((SELECT ('pg_namespace'::regclass, defaclnamespace)::undodb.object FROM pg_default_acl
                       WHERE oid = id AND defaclnamespace <> 0), (class, 0)::undodb.object);
    ELSE
      RETURN CASE WHEN NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype = 'i')
                  THEN (class, id)::undodb.object END;
  END CASE;
  RETURN undodb._object_of('pg_class'::regclass, rel);
END $$;

-- The objects of these catalog rows, with each table's own sequences, and its children if asked.
CREATE OR REPLACE FUNCTION undodb._scope(given undodb.object[], with_children boolean) RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE found (class, id) AS (
      SELECT o.class, o.id FROM unnest(given) g, undodb._object_of(g.class, g.id) o WHERE o.id IS NOT NULL
      UNION
      SELECT class, child FROM found, LATERAL (
        SELECT inhrelid FROM pg_inherits WHERE inhparent = id AND with_children
        UNION ALL
        SELECT objid FROM pg_depend
        WHERE refclassid = class AND refobjid = id AND refobjsubid > 0 AND classid = class AND deptype IN ('a', 'i')
          AND (SELECT relkind FROM pg_class WHERE oid = objid) = 'S' OFFSET 0) children (child)
      WHERE class = 'pg_class'::regclass)
    SELECT (class, id)::undodb.object FROM found);
END $$;

-- The objects that lose something if these are dropped. An extension stands for its members.
CREATE OR REPLACE FUNCTION undodb._with_dependants(objects undodb.object[]) RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT o FROM unnest(undodb._scope(ARRAY(SELECT (class, id)::undodb.object FROM undodb._doomed(objects, true)), false)) o
    WHERE NOT undodb._is_extension_member(o.class, o.id));
END $$;

-- The objects that depend on one of this session's temporary ones. They go with the session, and others print them differently.
CREATE OR REPLACE FUNCTION undodb._fleeting_objects() RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT undodb._object_of(d.class, d.id)
    FROM undodb._doomed(ARRAY[('pg_namespace'::regclass, pg_my_temp_schema())::undodb.object], true) d);
END $$;

CREATE OR REPLACE FUNCTION undodb._tables_among(objects undodb.object[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(SELECT id FROM unnest(objects)
               WHERE class = 'pg_class'::regclass AND (SELECT relkind FROM pg_class WHERE oid = id) IN ('r', 'p'));
END $$;

CREATE OR REPLACE FUNCTION undodb._as_objects(rels oid[]) RETURNS undodb.object[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT ('pg_class'::regclass, rel)::undodb.object FROM unnest(rels) rel WHERE rel IS NOT NULL)
$$;
