-- What a merge does with a column that was changed later: a conflict (plain), nothing (bookkeeping), or a subtraction
-- (counter).

-- The kinds that an operator has declared for the table, under the columns' names of today.
CREATE OR REPLACE FUNCTION undodb._declared_kinds(rel oid)
RETURNS TABLE (column_name text, kind undodb.column_kind, layout bigint, place int)
LANGUAGE plpgsql STABLE ROWS 3 AS $$
DECLARE
  wanted uuid := undodb._table_id(rel);
BEGIN
  RETURN QUERY
  SELECT p.new ->> 'name', k.kind, k.layout, k.place
  FROM undodb.column_kinds k JOIN undodb.layouts l ON l.id = k.layout AND l.table_id = wanted, undodb._column_pairs(l, rel) p
  WHERE p.old_position = k.place AND p.new IS NOT NULL;
END $$;

-- Such as updated_at, updatedAt, modified, last_update, date_modified or write_date.
CREATE OR REPLACE FUNCTION undodb._looks_like_bookkeeping(column_name text, base_type oid) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT base_type IN ('timestamptz'::regtype, 'timestamp'::regtype, 'date'::regtype)
     AND lower(replace(column_name, '_', '') COLLATE "C")
         ~ '^((row|record|date|time|gmt|last)*(updated?|modified|modification|changed)(at|on|date|time|timestamp|ts|utc)*|mtime|writedate)$'
$$;

-- A difference of floating-point numbers would not be exact.
CREATE OR REPLACE FUNCTION undodb._can_count(base_type oid) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT base_type IN ('smallint'::regtype, 'integer'::regtype, 'bigint'::regtype, 'numeric'::regtype)
$$;

-- Every column's kind. A table has the declarations of its parents, unless it has its own.
CREATE OR REPLACE FUNCTION undodb._column_kinds(rel oid)
RETURNS TABLE (number int2, column_name text, kind undodb.column_kind, is_declared boolean, is_generated boolean)
LANGUAGE plpgsql STABLE ROWS 10 AS $$
BEGIN
  RETURN QUERY
  WITH declared AS MATERIALIZED (
    SELECT DISTINCT ON (d.column_name) d.column_name, d.kind FROM undodb._with_ancestors(rel) a, undodb._declared_kinds(a.relid) d
    WHERE EXISTS (SELECT FROM undodb.column_kinds) ORDER BY d.column_name, a.distance, d.layout DESC)
  SELECT attnum, attname::text COLLATE "default",
         CASE WHEN d.kind <> 'counter' OR d.kind = 'counter' AND undodb._can_count(base) THEN d.kind
              WHEN undodb._looks_like_bookkeeping(attname, base) THEN 'bookkeeping' ELSE 'plain' END,
         d.kind IS NOT NULL, attgenerated <> ''
  FROM pg_attribute LEFT JOIN declared d ON d.column_name = attname::text COLLATE "default", undodb._base_type(atttypid) base
  WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped ORDER BY attnum;
END $$;
