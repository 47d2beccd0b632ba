-- The shape of a table at the time of a write, and how the recorder learns it without reading the catalog.

-- The types, and all that they are built from.
CREATE OR REPLACE FUNCTION undodb._nested_types(type_ids oid[]) RETURNS SETOF oid
LANGUAGE plpgsql STABLE ROWS 3 AS $$
BEGIN
  RETURN QUERY
  WITH RECURSIVE nested (type_id) AS (
    SELECT unnest(type_ids)
    UNION
    SELECT part FROM nested JOIN pg_type t ON t.oid = nested.type_id, LATERAL (
      VALUES (t.typelem), (t.typbasetype)
      UNION ALL
      SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
      UNION ALL
      SELECT rngsubtype FROM pg_range WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, rngmultitypid)) parts (part)
    WHERE part <> 0
  )
  SELECT type_id FROM nested;
END $$;

-- The enums and composites among them: the types whose text form can change while the table does not.
CREATE OR REPLACE FUNCTION undodb._mutable_types(type_ids oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF 16384 > ALL (type_ids) THEN  -- all are built in
    RETURN NULL;
  END IF;
  RETURN (SELECT array_agg(t.oid ORDER BY t.typname, t.typnamespace::regnamespace::text)
          FROM undodb._nested_types(type_ids) nested JOIN pg_type t ON t.oid = nested WHERE t.typtype IN ('e', 'c'));
END $$;

CREATE OR REPLACE FUNCTION undodb._column_types(rel oid) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped);
END $$;

-- For each type, an enum's labels or a composite's attributes, as [number, name] in order.
CREATE OR REPLACE FUNCTION undodb._type_shapes(type_ids oid[]) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET quote_all_identifiers = off AS $$
BEGIN
  RETURN (
    SELECT jsonb_agg(CASE WHEN t.typtype = 'e'
      THEN jsonb_build_object('labels', ARRAY(
        SELECT jsonb_build_array(e.oid, e.enumlabel) FROM pg_enum e WHERE e.enumtypid = t.oid ORDER BY e.enumsortorder))
      ELSE jsonb_build_object('attributes', ARRAY(
        SELECT jsonb_build_array(a.attnum, a.attname || ' ' || format_type(a.atttypid, a.atttypmod)) FROM pg_attribute a
        WHERE a.attrelid = t.typrelid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum)) END ORDER BY wanted.n)
    FROM unnest(type_ids) WITH ORDINALITY wanted (type_id, n) JOIN pg_type t ON t.oid = wanted.type_id
    WHERE t.oid = ANY (type_ids));  -- or the join reads all of pg_type
END $$;

CREATE OR REPLACE FUNCTION undodb._columns(rel oid) RETURNS jsonb
LANGUAGE plpgsql STABLE SET quote_all_identifiers = off AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(jsonb_strip_nulls(jsonb_build_object(
             'number', attnum, 'name', attname, 'type', format_type(atttypid, atttypmod), 'type_oid', atttypid,
             'base', format_type(undodb._base_type(atttypid), NULL), 'generated', nullif(attgenerated::text, ''),
             'shapes', undodb._type_shapes(undodb._mutable_types(ARRAY[atttypid])))) ORDER BY attnum), '[]')
    FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped);
END $$;

CREATE OR REPLACE FUNCTION undodb._signature(rel oid, table_id uuid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT encode(sha256(textsend(concat_ws('/', table_id, undodb._origin(rel), rel::regclass,
             array_agg((attnum, attname, atttypid, atttypmod, attgenerated) ORDER BY attnum),
             undodb._type_shapes(undodb._mutable_types(array_agg(atttypid)))))), 'hex')
    FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped);
END $$;

CREATE OR REPLACE FUNCTION undodb._present_layout(rel oid) RETURNS undodb.layouts
LANGUAGE sql STABLE AS $$
  SELECT NULL::bigint, NULL::text, undodb._table_id(rel), coalesce(undodb._table_name(rel), rel::regclass::text), rel,
         undodb._origin(rel), undodb._columns(rel), undodb._key_columns(rel)
$$;

CREATE OR REPLACE FUNCTION undodb._stored_layout(wanted text) RETURNS bigint
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
  RETURN (SELECT id FROM undodb.layouts WHERE signature = wanted LIMIT 1);
END $$;

-- The id of the table's present layout, which is stored now if it is new.
CREATE OR REPLACE FUNCTION undodb._layout(rel oid, table_id uuid) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
  present text := undodb._signature(rel, table_id);
  layout bigint := undodb._stored_layout(present);
BEGIN
  IF layout IS NULL THEN
    INSERT INTO undodb.layouts (signature, table_id, table_name, relid, origin, columns, key_columns)
    SELECT present, _layout.table_id, l.table_name, l.relid, l.origin, l.columns, l.key_columns FROM undodb._present_layout(rel) l
    RETURNING id INTO layout;
  END IF;
  RETURN layout;
END $$;

-- Where the named columns stand in a layout's images.
CREATE OR REPLACE FUNCTION undodb._places(layout undodb.layouts, columns text[]) RETURNS int[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT ARRAY(SELECT coalesce(place::int, 0) FROM unnest(columns) WITH ORDINALITY c (name, n)
               LEFT JOIN jsonb_array_elements(layout.columns) WITH ORDINALITY l (saved, place)
                 ON saved ->> 'name' = name ORDER BY n)
$$;
