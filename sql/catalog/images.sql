-- Row images as text. Nothing here calls a type's input function, so none of it can run a user's code.

-- An image's fields, still quoted. An empty field is a NULL.
CREATE OR REPLACE FUNCTION undodb._fields(image text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
  body text COLLATE "C" := substr(image, 2, length(image) - 2);
BEGIN
  IF body = '' THEN
    RETURN ARRAY[''];
  ELSIF strpos(body, '"') = 0 OR body !~ '^[^"]*(?:"[^"]*"[^"]*)*"[^"]*,' THEN  -- no comma is inside quotes
    RETURN string_to_array(body, ',');
  END IF;
  RETURN ARRAY(SELECT left(m[1], -1) FROM regexp_matches(body || ',', '(?:(?:"[^"]*")+|[^,"]*),', 'g') m);
END $$;

CREATE OR REPLACE FUNCTION undodb._from_fields(fields text[]) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT '(' || array_to_string(fields, ',', '') || ')'
$$;

CREATE OR REPLACE FUNCTION undodb._unquote(field text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN left(field, 1) = '"'
              THEN replace(replace(substr(field, 2, length(field) - 2), '""', '"'), E'\\\\', E'\\')
              ELSE nullif(field, '') END
$$;

-- Field i of the result is the image's field positions[i], or fill[i] where that position is 0.
CREATE OR REPLACE FUNCTION undodb._rearrange(image text, positions int[], fill text[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  fields text[] := undodb._fields(image);
BEGIN
  FOR i IN 1 .. cardinality(positions) LOOP
    IF positions[i] > 0 THEN
      fill[i] := fields[positions[i]];
    END IF;
  END LOOP;
  RETURN undodb._from_fields(fill);
END $$;

-- Names in reg* columns are printed as the recorder prints them, whatever the caller's search path.
CREATE OR REPLACE FUNCTION undodb._qualified_image(whole record) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN textin(record_out(whole));
END $$;

-- Whether the type is, or is built from, one such as regclass.
CREATE OR REPLACE FUNCTION undodb._names_objects(type_id oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF type_id < 10000 THEN  -- built in
    RETURN format_type(type_id, NULL) LIKE 'reg%';
  END IF;
  RETURN EXISTS (SELECT FROM undodb._nested_types(ARRAY[type_id]) part WHERE part < 10000 AND format_type(part, NULL) LIKE 'reg%');
END $$;

-- SQL for the image of a row expression. Fixing the search path costs more than the printing, so only names get that.
CREATE OR REPLACE FUNCTION undodb._printed_sql(whole text, names_objects boolean) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format(CASE WHEN names_objects THEN '(undodb._qualified_image(%s) COLLATE "C")'
                     ELSE '(pg_catalog.textin(pg_catalog.record_out(%s)) COLLATE "C")' END, whole)
$$;

-- SQL for the image of the row under this alias. The recorder sees no value in a virtual generated column,
-- so those are left blank; stored ones are too on request.
CREATE OR REPLACE FUNCTION undodb._image_sql(rel oid, alias text, blank_generated boolean DEFAULT false) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT undodb._printed_sql(
      CASE WHEN bool_or(is_blank)
           THEN format('ROW(%s)', string_agg(CASE WHEN is_blank THEN 'NULL' ELSE format('%s.%I', alias, attname) END,
                                             ', ' ORDER BY attnum))
           ELSE alias || '.*' END, bool_or(names_objects))
    FROM (SELECT attname, attnum, attgenerated = 'v' OR (blank_generated AND attgenerated <> '') AS is_blank,
                 undodb._names_objects(atttypid) AS names_objects
          FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped) columns);
END $$;

-- SQL that reads an image back as a row. The cast is faster, but the table's owner can redefine it.
CREATE OR REPLACE FUNCTION undodb._parse_sql(rel oid, image text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT format(CASE WHEN EXISTS (SELECT FROM pg_cast WHERE castsource = 'text'::regtype AND casttarget = reltype)
                       THEN '(SELECT j.r FROM pg_catalog.json_to_record(pg_catalog.json_build_object(''r'', %s)) j (r %s))'
                       ELSE '%s::%s' END, image, undodb._table_name(rel))
    FROM pg_class WHERE oid = rel);
END $$;
