-- Reading a whole table, as its owner, around a schema change.

-- Lets the owner see all rows. Returns the command that takes that back.
CREATE OR REPLACE FUNCTION undodb._lift_row_security(rel oid) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  IF (SELECT relrowsecurity AND relforcerowsecurity FROM pg_class WHERE oid = rel) THEN
    PERFORM undodb._own_ddl(format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', rel::regclass));
    RETURN format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', rel::regclass);
  END IF;
  RETURN '';
END $$;

-- An aggregate over all the table's own rows "t".
CREATE OR REPLACE FUNCTION undodb._ask_table(rel oid, expression text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  resume text := undodb._lift_row_security(rel);
  answer text := (SELECT value
                  FROM undodb._as_owner(rel, format('SELECT 0::pg_catalog.int8, (%s)::pg_catalog.text FROM ONLY %s t',
                                                    expression, rel::regclass)));
BEGIN
  PERFORM undodb._own_ddl(resume);
  RETURN answer;
END $$;

CREATE OR REPLACE FUNCTION undodb._values_sql(rel oid, columns text[]) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT undodb._printed_sql(format('ROW(%s)', string_agg(format('t.%I', name), ', ' ORDER BY n)),
                             bool_or(undodb._names_objects(atttypid)))
  FROM unnest(columns) WITH ORDINALITY c (name, n) LEFT JOIN pg_attribute ON attrelid = rel AND attname = name
$$;

-- The number of rows, and a sum of the hashes of this text for each.
CREATE OR REPLACE FUNCTION undodb._hash_rows(rel oid, expression text) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE WHEN pg_relation_size(rel) = 0 THEN '0/' ELSE undodb._ask_table(rel, format(
    'pg_catalog.concat(pg_catalog.count(*), ''/'', pg_catalog.sum(pg_catalog.hashtextextended(%s, 0)))', expression)) END;
END $$;

CREATE OR REPLACE FUNCTION undodb._digest_rows(rel oid, columns text[]) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  RETURN undodb._hash_rows(rel, CASE WHEN pg_relation_size(rel) > 0 THEN undodb._values_sql(rel, columns) END);
END $$;

-- The columns by which a row is known again after others have changed: its key if that is spared, else all the rest.
CREATE OR REPLACE FUNCTION undodb._telling_columns(key_columns text[], spared text[]) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN key_columns <> '{}' AND key_columns <@ spared THEN key_columns ELSE spared END
$$;
