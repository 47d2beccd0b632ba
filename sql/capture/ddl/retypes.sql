-- Changes of a column's type. The statement's tokens say what to prepare for, and the values say what happened.
--
-- Beforehand each is {column, conversion, tables, cast, base, digests}, with the conversion
--   widening    to a type that holds every value, so nothing is read
--   cast        by Postgres's own cast
--   casts       by USING with nothing but casts
--   computed    by any other USING
-- Afterwards the column's item has the conversion
--   kept        every value can be had by converting it back, so no rows are saved
--   cast        values were lost
--   computed    values may have a new meaning, so the column's older images no longer belong in the table
--   uncomputed  an undo has taken that back

CREATE OR REPLACE FUNCTION undodb._number_types() RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT '{smallint,integer,bigint,numeric,real,double precision}'::text[]
$$;

-- SQL that converts a value to the type of a column's item. Few types have a cast to another, and all can be read from text.
CREATE OR REPLACE FUNCTION undodb._converted_sql(value text, base text, target jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT format(CASE WHEN ARRAY[base, target ->> 'base'] <@ undodb._number_types()
                          OR base = 'boolean' AND target ->> 'base' IN ('integer', 'text', 'character varying') THEN '(%s)::%s'
                     ELSE '(CASE WHEN pg_catalog.num_nulls(%s) = 0 THEN pg_catalog.concat(%1$s) END)::%2$s' END, value, target ->> 'cast')
$$;

-- Whether the type that these tokens name holds each value of the column, and prints it the same.
CREATE OR REPLACE FUNCTION undodb._is_widening(a pg_attribute, type_tokens text[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  ladder constant regtype[] := '{smallint,integer,bigint,numeric}';
  sizes int[];
  new_type regtype;
BEGIN
  SELECT array_agg(token::int) FILTER (WHERE is_size), to_regtype(string_agg(undodb._as_name(token), ' ') FILTER (WHERE NOT is_size))
  INTO sizes, new_type FROM unnest(type_tokens) token, LATERAL (SELECT token ~ '^[0-9]+$') t (is_size)
  WHERE token NOT IN ('(', ',', ')');
  RETURN CASE
    WHEN sizes IS NULL THEN array_position(ladder, a.atttypid::regtype) <= array_position(ladder, new_type)
                            OR ARRAY[a.atttypid::regtype, new_type] <@ '{text,varchar}' OR (new_type = a.atttypid AND a.atttypmod = -1
                                                                                            AND new_type NOT IN ('bpchar', 'bit'))
    WHEN new_type <> a.atttypid OR a.atttypmod = -1 THEN false
    WHEN new_type = 'varchar'::regtype THEN sizes[1] >= a.atttypmod - 4
    WHEN new_type = 'numeric'::regtype THEN sizes[1] >= (a.atttypmod - 4) >> 16 AND coalesce(sizes[2], 0) = (a.atttypmod - 4) & 65535
  END IS TRUE;
EXCEPTION WHEN OTHERS THEN
  RETURN false;  -- no built-in type's name
END $$;

-- "action" is ALTER column [SET DATA] TYPE type [COLLATE collation] [USING expression].
CREATE OR REPLACE FUNCTION undodb._planned_conversion(action text[], a pg_attribute) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  using_at int := coalesce(array_position(action, 'using'), cardinality(action) + 1);
  type_tokens text[] := action[CASE action[3] WHEN 'type' THEN 4 ELSE 6 END:least(using_at, array_position(action, 'collate')) - 1];
  bare_type text[] := array_remove(array_remove(type_tokens, '('), ')');
  expression text[] := array_replace(array_remove(array_remove(array_remove(action[using_at + 1:], '('), ')'), 'cast'), 'as', '::');
BEGIN
  IF expression <> '{}' AND undodb._as_name(expression[1]) <> a.attname THEN
    RETURN 'computed';
  ELSIF expression[2:] IN ('{}', '::'::text || bare_type) THEN
    RETURN CASE WHEN undodb._is_widening(a, type_tokens) THEN 'widening' ELSE 'cast' END;
  END IF;
  FOR n IN 2 .. cardinality(expression) LOOP
    IF NOT (expression[n] = '::' OR n > 2 AND (
              expression[n - 1] IN ('::', '.') OR expression[n] ~ '^[0-9]+$'
              OR expression[n] IN ('.', ',', '[', ']', 'varying', 'precision', 'with', 'without', 'time', 'zone'))) THEN
      RETURN 'computed';
    END IF;
  END LOOP;
  RETURN 'casts';
END $$;

-- "actions" are those of one ALTER TABLE on "rel", which also drops some columns.
CREATE OR REPLACE FUNCTION undodb._retypes(actions jsonb, rel oid, tables oid[], dropped name[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(jsonb_build_object(
             'column', attname, 'conversion', undodb._planned_conversion(undodb._text_array(action), a), 'tables', tables::bigint[],
             'cast', format_type(atttypid, atttypmod), 'base', format_type(undodb._base_type(atttypid), NULL),
             'unsteady', dropped || ARRAY(SELECT undodb._as_name(other ->> 1) FROM jsonb_array_elements(actions) other))), '[]')
    FROM jsonb_array_elements(actions) action JOIN pg_attribute a ON attrelid = rel AND attname = undodb._as_name(action ->> 1));
END $$;

-- A digest of each row's value beside the columns that tell the row.
CREATE OR REPLACE FUNCTION undodb._digest_column(rel oid, telling text[], value text) RETURNS text
LANGUAGE sql AS $$
  SELECT undodb._hash_rows(rel, undodb._printed_sql(format('ROW(%s)', array_to_string(
    ARRAY(SELECT format('t.%I', name) FROM unnest(telling) name) || value, ', ')), false))
$$;

-- Adds "digests": oid -> {telling, digest}, for the tables that could be saved.
CREATE OR REPLACE FUNCTION undodb._with_digests(retypes jsonb, saved jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT jsonb_agg(retype || jsonb_build_object('digests', (
      SELECT jsonb_object_agg(rel, jsonb_build_object(
               'telling', telling, 'digest', undodb._digest_column(rel, telling, format('t.%I', retype ->> 'column'))))
      FROM unnest(undodb._text_array(retype -> 'tables')::oid[]) rel, undodb._telling_columns(
        undodb._key_columns(rel), ARRAY(SELECT name FROM unnest(undodb._stored_columns(rel)) name WHERE NOT retype -> 'unsteady' ? name)) telling
      WHERE retype ->> 'conversion' IN ('cast', 'casts') AND NOT saved -> rel::text ? 'obstacle')))
    FROM jsonb_array_elements(retypes) retype);
EXCEPTION WHEN OTHERS THEN
  RETURN retypes;
END $$;

-- Whether each of the table's values, converted back, is what it was. The undo also converts it forward again, which
-- must give the present one. "after" is the column's item.
CREATE OR REPLACE FUNCTION undodb._has_kept_values(retype jsonb, rel oid, after jsonb) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  noted jsonb := retype -> 'digests' -> rel::text;
  present text := format('t.%I', retype ->> 'column');
  back text := undodb._converted_sql(present, after ->> 'base', retype);
BEGIN
  -- A value that fails the second test counts as NULL, and so spoils the digest.
  RETURN noted IS NOT NULL AND noted ->> 'digest' = undodb._digest_column(rel, undodb._text_array(noted -> 'telling'), format(
    'CASE WHEN pg_catalog.concat(%s) COLLATE "C" = pg_catalog.concat(%s) THEN %s END',
    undodb._converted_sql(back, retype ->> 'base', after), present, back));
EXCEPTION WHEN OTHERS THEN
  RETURN false;
END $$;

-- What became of the values of one column, over all the tables that have it. NULL if nothing did. "pairs" are its
-- {before, after} items, and "files" has each table's file from before the statement.
CREATE OR REPLACE FUNCTION undodb._conversion(retype jsonb, pairs jsonb, files jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  planned text := retype ->> 'conversion';
  old_base text := pairs -> 0 -> 'before' ->> 'base';
  new_base text := pairs -> 0 -> 'after' ->> 'base';
  holding oid[] := ARRAY(SELECT rel::oid FROM jsonb_array_elements(pairs) pair, jsonb_extract_path_text(pair, 'after', 'object_oid') rel
                         WHERE files ? rel);
  is_rewritten boolean := EXISTS (SELECT FROM unnest(holding) rel WHERE (files -> rel::text)::bigint <> pg_relation_filenode(rel)::bigint);
BEGIN
  RETURN CASE
    WHEN NOT is_rewritten AND NOT undodb._is_redefined(pairs -> 0 -> 'before', pairs -> 0 -> 'after') THEN NULL
    WHEN retype ? 'is_known' THEN planned
    WHEN undodb._types_agree(old_base, new_base) AND (NOT is_rewritten OR planned = 'widening') THEN 'kept'
    WHEN NOT EXISTS (SELECT FROM unnest(holding) rel WHERE NOT undodb._has_kept_values(retype, rel, pairs -> 0 -> 'after')) THEN 'kept'
    WHEN planned = 'cast' THEN 'cast'
    ELSE 'computed' END;
END $$;

-- Gives each retyped column its conversion. USING can give one new values and leave its definition as it was, so that
-- it is not yet among the differences. A column that no retype foresaw counts as computed.
CREATE OR REPLACE FUNCTION undodb._with_conversions(differences jsonb, retypes jsonb, earlier jsonb, later jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  files jsonb := undodb._files(earlier);
BEGIN
  RETURN (
    WITH columns AS (
      SELECT undodb._difference(before, after) AS pair, coalesce(retype, jsonb_build_object('key', before -> 'key')) AS retype
      FROM jsonb_array_elements(earlier) before JOIN jsonb_array_elements(later) after ON after ->> 'name' = before ->> 'name'
      LEFT JOIN LATERAL (SELECT r FROM jsonb_array_elements(retypes) r WHERE r -> 'column' = before -> 'own_name'
                         AND r -> 'tables' @> (before -> 'object_oid') ORDER BY r ->> 'conversion' = 'computed' DESC LIMIT 1) r (retype) ON true
      WHERE before @> '{"kind": "column", "is_derived": false, "is_generated": false}' AND after -> 'key' = before -> 'key'
        AND after @> '{"is_generated": false}' AND (retype IS NOT NULL OR undodb._is_redefined(before, after))
    ), converted AS MATERIALIZED (
      SELECT jsonb_set(pair, '{before,conversion}', to_jsonb(conversion)) AS pair
      FROM (SELECT jsonb_agg(pair), undodb._conversion(retype, jsonb_agg(pair), files) FROM columns GROUP BY retype) found (pairs, conversion),
           jsonb_array_elements(pairs) pair WHERE conversion IS NOT NULL)
    SELECT coalesce(jsonb_agg(d), '[]') FROM (
      SELECT d FROM jsonb_array_elements(differences) d
      WHERE NOT EXISTS (SELECT FROM converted WHERE pair -> 'before' -> 'key' = d -> 'before' -> 'key')
      UNION ALL
      SELECT pair FROM converted) all_of_them);
END $$;
