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

-- Text that changes when one of the enums gains a label or has one renamed.
CREATE OR REPLACE FUNCTION undodb._enum_stamp(type_ids oid[]) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
  stamp text;
BEGIN
  SELECT array_agg(oid::text || ' ' || enumlabel ORDER BY oid) INTO stamp FROM pg_enum WHERE enumtypid = ANY (type_ids);
  RETURN coalesce(stamp, '');
END $$;

-- The same for any mutable types. Where the output settings are known, they are all enums.
CREATE OR REPLACE FUNCTION undodb._type_stamp(type_ids oid[], settings text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN settings IS NULL THEN undodb._type_shapes(type_ids)::text ELSE undodb._enum_stamp(type_ids) END
$$;

-- What a plan may keep about a table: {layout, mutable types, their stamp, output settings, signature}. NULL
-- if each write must ask anew.
CREATE OR REPLACE FUNCTION undodb._lasting_layout(row_type oid) RETURNS text[]
LANGUAGE plpgsql SET quote_all_identifiers = off AS $$
DECLARE
  rel oid := (SELECT typrelid FROM pg_type WHERE oid = row_type);
  types oid[] := undodb._column_types(rel);
  mutable oid[] := undodb._mutable_types(types);
  settings text := undodb._output_settings(types);
  -- Read before the signature, so that a type which changes in between fails the comparison.
  stamp text := undodb._type_stamp(mutable, settings);
  present text := undodb._signature(rel, undodb._table_id(rel));
BEGIN
  -- Every new session comes here, and planning the inner questions takes it milliseconds.
  IF undodb._keeps_one_snapshot() OR EXISTS (SELECT FROM pg_inherits WHERE inhparent = rel)
     OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = rel AND tgconstrrelid <> 0) THEN
    IF undodb._catalog_may_be_stale(rel) OR undodb._has_heirs(rel)
       OR EXISTS (SELECT FROM undodb._unrecorded_cascades(rel)) THEN
      RETURN NULL;
    END IF;
  END IF;
  -- A layout that this transaction stored could still be rolled back, and the plan would outlive it.
  RETURN ARRAY[(SELECT id::text FROM undodb.layouts WHERE signature = present AND age(xmin) > 0 LIMIT 1),
               mutable::text, stamp, settings, present];
END $$;

-- Declared immutable so that the planner calls it once and keeps the answer. That is sound because the
-- plan reads a transition table, and Postgres drops such a plan whenever the table's definition changes.
CREATE OR REPLACE FUNCTION undodb._planned_layout(typed_null anyelement) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN undodb._lasting_layout(pg_typeof(typed_null));
END $$;

-- No plan is dropped when an enum or a composite changes, so those are compared on each write.
CREATE OR REPLACE FUNCTION undodb._if_current(planned text[]) RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN planned[2] IS NULL OR undodb._type_stamp(planned[2]::oid[], planned[4]) = planned[3]
              THEN coalesce(planned[1]::bigint, undodb._stored_layout(planned[5])) END
$$;

-- The layout for a statement whose plan has none. Signatures and reasons hold names, so their quoting is pinned.
CREATE OR REPLACE FUNCTION undodb._unplanned_layout(rel oid, table_id uuid, op text) RETURNS bigint
LANGUAGE plpgsql SET quote_all_identifiers = off AS $$
BEGIN
  RETURN undodb._checked_layout(rel, table_id, op, true);
END $$;

-- Makes every session plan the recorder again, after a change that Postgres does not tie to those plans.
CREATE OR REPLACE FUNCTION undodb._forget_planned_layouts() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  ALTER FUNCTION undodb._planned_layout IMMUTABLE;
END $$;
