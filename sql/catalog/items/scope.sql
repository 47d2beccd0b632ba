-- Which objects a statement can change. A "root" is an object with a name of its own in a schema, or a schema,
-- written as {class, oid}. Indexes, constraints, columns and the like are parts of their table's root.

CREATE OR REPLACE FUNCTION undodb._root(class regclass, id oid) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN jsonb_build_object('class', class::oid::bigint, 'oid', id::bigint);
END $$;

CREATE OR REPLACE FUNCTION undodb._each_root(roots jsonb) RETURNS TABLE (class oid, id oid)
LANGUAGE sql IMMUTABLE ROWS 5 AS $$
  SELECT DISTINCT class, oid FROM jsonb_to_recordset(roots) r (class oid, oid oid)
$$;

-- The objects that have this name, with their owners. "schema_name" is NULL for a schema or an extension.
CREATE OR REPLACE FUNCTION undodb._objects_named(wanted name)
RETURNS TABLE (class oid, id oid, owner oid, namespace oid, schema_name name)
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT o.class, o.id, o.owner, n.oid, CASE WHEN is_in_schema THEN n.nspname END FROM (
    SELECT tableoid, oid, nspowner, oid, false FROM pg_namespace WHERE nspname = wanted
    UNION ALL
    SELECT tableoid, oid, relowner, relnamespace, true FROM pg_class WHERE relname = wanted
    UNION ALL
    SELECT tableoid, oid, typowner, typnamespace, true FROM pg_type WHERE typname = wanted
    UNION ALL
    SELECT tableoid, oid, proowner, pronamespace, true FROM pg_proc WHERE proname = wanted
    UNION ALL
    SELECT tableoid, oid, extowner, extnamespace, false FROM pg_extension WHERE extname = wanted
  ) o (class, id, owner, namespace, is_in_schema) JOIN pg_namespace n ON n.oid = o.namespace
  WHERE undodb._is_user_schema(n.nspname);
END $$;

-- Those that the words may mean, and that the caller could drop. With a class given, only a whole dotted name counts.
CREATE OR REPLACE FUNCTION undodb._objects_in(words text[], path name[], only_class regclass DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(DISTINCT undodb._root(class, id)), '[]') FROM (
      SELECT o.*, array_position(path, schema_name) AS place,
             min(array_position(path, schema_name)) OVER (PARTITION BY qualifier, name, class) AS nearest,
             qualifier, name
      FROM (SELECT DISTINCT CASE WHEN words[n - 1] = '.' THEN undodb._as_name(words[n - 2]) END, undodb._as_name(word)
            FROM unnest(words) WITH ORDINALITY w (word, n)
            WHERE word NOT IN ('.', ',', '(', ')')
              AND (only_class IS NULL OR words[n + 1] IS DISTINCT FROM '.')) named (qualifier, name),
           undodb._objects_named(name) o
      WHERE class = coalesce(only_class, class)) found
    WHERE CASE WHEN qualifier IS NOT NULL THEN schema_name = qualifier
               WHEN class = 'pg_class'::regclass THEN place = nearest AND NOT (only_class IS NOT NULL AND EXISTS (
                 SELECT FROM pg_class WHERE relname = name AND relnamespace = pg_my_temp_schema()))
               ELSE schema_name IS NULL OR place IS NOT NULL END
      AND (pg_has_role(session_user, owner, 'MEMBER')
           OR pg_has_role(session_user, (SELECT nspowner FROM pg_namespace WHERE oid = namespace), 'MEMBER')));
END $$;

-- The relations and functions in those of the objects that are schemas.
CREATE OR REPLACE FUNCTION undodb._schema_members(objects jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(undodb._root(classid, objid)), '[]')
    FROM undodb._each_root(objects) JOIN pg_depend ON refclassid = class AND refobjid = id
    WHERE class = 'pg_namespace'::regclass AND classid IN ('pg_class'::regclass, 'pg_proc'::regclass));
END $$;

-- All that dropping these objects takes with it. "column_number" is 0 for a whole object.
CREATE OR REPLACE FUNCTION undodb._doomed(objects jsonb, cascades boolean)
RETURNS TABLE (class oid, id oid, column_number int)
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  WITH RECURSIVE doomed (class, id, column_number) AS (
    SELECT r.class, r.id, 0 FROM undodb._each_root(objects) r
    UNION
    SELECT next.* FROM doomed, LATERAL (
      SELECT d.classid, d.objid, d.objsubid FROM pg_depend d
      WHERE d.refclassid = doomed.class AND d.refobjid = doomed.id AND doomed.column_number IN (0, d.refobjsubid)
        AND (cascades OR d.deptype <> 'n')
      UNION ALL
      -- A view goes with its rule, and a generated column with its expression.
      SELECT d.refclassid, d.refobjid, d.refobjsubid FROM pg_depend d
      WHERE d.classid = doomed.class AND d.objid = doomed.id AND d.objsubid = doomed.column_number AND d.deptype = 'i'
        AND cascades AND d.classid IN ('pg_rewrite'::regclass, 'pg_attrdef'::regclass, 'pg_class'::regclass)) next)
  SELECT * FROM doomed;
END $$;

-- The root that an object is part of. NULL for what needs no describing, such as an array type or an
-- extension's member. An object of a class that is not known here is its own root.
CREATE OR REPLACE FUNCTION undodb._root_of(class oid, id oid) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  rel oid;
BEGIN
  IF EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype = 'e') THEN
    RETURN NULL;
  END IF;
  CASE class::regclass::text
    WHEN 'pg_class' THEN
      RETURN (SELECT CASE WHEN relkind IN ('i', 'I')
                            THEN (SELECT undodb._root_of(class, indrelid) FROM pg_index WHERE indexrelid = id)
                          WHEN relkind = 'c' THEN undodb._root_of('pg_type'::regclass, reltype)
                          WHEN relkind <> 't' AND relpersistence <> 't' AND relnamespace <> 'undodb'::regnamespace
                            THEN undodb._root(class, id) END FROM pg_class WHERE oid = id);
    WHEN 'pg_type' THEN
      RETURN (SELECT undodb._root(class, id) FROM pg_type WHERE oid = id
              AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype = 'i'));
    WHEN 'pg_constraint' THEN
      RETURN (SELECT CASE WHEN conrelid <> 0 THEN undodb._root_of('pg_class'::regclass, conrelid)
                          ELSE undodb._root_of('pg_type'::regclass, contypid) END FROM pg_constraint WHERE oid = id);
    WHEN 'pg_attrdef' THEN rel := (SELECT adrelid FROM pg_attrdef WHERE oid = id);
    WHEN 'pg_trigger' THEN rel := (SELECT tgrelid FROM pg_trigger WHERE oid = id);
    WHEN 'pg_rewrite' THEN rel := (SELECT ev_class FROM pg_rewrite WHERE oid = id);
    WHEN 'pg_policy' THEN rel := (SELECT polrelid FROM pg_policy WHERE oid = id);
    WHEN 'pg_statistic_ext' THEN rel := (SELECT stxrelid FROM pg_statistic_ext WHERE oid = id);
    WHEN 'pg_publication_rel' THEN rel := (SELECT prrelid FROM pg_publication_rel WHERE oid = id);
    WHEN 'pg_amop', 'pg_amproc' THEN RETURN NULL;
    WHEN 'pg_default_acl' THEN
      RETURN (SELECT undodb._root('pg_namespace', defaclnamespace) FROM pg_default_acl WHERE oid = id);
    ELSE
      RETURN CASE WHEN NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype = 'i')
                  THEN undodb._root(class, id) END;
  END CASE;
  RETURN undodb._root_of('pg_class'::regclass, rel);
END $$;

-- The roots of these objects. "depth" is 0 for them alone, 1 with a table's children, and 2 with all that depends on
-- them. A table always brings its own sequences.
CREATE OR REPLACE FUNCTION undodb._scope(objects jsonb, depth int) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    WITH RECURSIVE given (class, id) AS (
      SELECT (root ->> 'class')::oid, (root ->> 'oid')::oid
      FROM undodb._each_root(objects) o, undodb._root_of(o.class, o.id) root
      WHERE root IS NOT NULL
      UNION
      SELECT class, inhrelid FROM given JOIN pg_inherits ON inhparent = id
      WHERE depth > 0 AND class = 'pg_class'::regclass
    ), reached (class, id) AS (
      SELECT * FROM given
      UNION
      SELECT 'pg_class'::regclass::oid, sequence_id FROM given, undodb._owned_sequences(id)
      WHERE class = 'pg_class'::regclass
      UNION
      SELECT d.class, d.id FROM undodb._doomed(CASE WHEN depth = 2 THEN objects ELSE '[]' END, true) d)
    SELECT coalesce(jsonb_agg(DISTINCT root), '[]') FROM reached, undodb._root_of(class, id) root
    WHERE root IS NOT NULL);
END $$;

CREATE OR REPLACE FUNCTION undodb._as_name(word text) RETURNS name
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN word LIKE '"%' THEN substr(word, 2) ELSE word END::name
$$;
