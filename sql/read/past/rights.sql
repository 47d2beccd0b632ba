-- What one role, the reader, may see of a table's old rows.

CREATE OR REPLACE FUNCTION undodb._require_reader(rel oid, reader name) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
  tbl pg_class := (SELECT c FROM pg_class c WHERE oid = rel);
BEGIN
  IF NOT (has_schema_privilege(reader, tbl.relnamespace, 'USAGE') AND has_any_column_privilege(reader, rel, 'SELECT')) THEN
    PERFORM undodb._fail('42501', format('%I may not select from %s. Ask its owner for that privilege.', reader, rel::regclass));
  END IF;
  -- Any other reader runs the owner's code in a plain SELECT too, as soon as the owner adds a policy.
  IF (SELECT rolsuper OR rolbypassrls OR pg_has_role(oid, tbl.relowner, 'USAGE') FROM pg_roles WHERE rolname = reader)
     AND NOT pg_has_role(tbl.relowner, reader, 'USAGE') AND undodb._reading_runs_code(rel, reader) THEN
    PERFORM undodb._fail('UD005', format(
      'Reading old rows of %s calls a function in a domain''s check or a partition key, which must not run with the rights of %I. '
      'Connect as %s, who owns the table.', rel::regclass, reader, tbl.relowner::regrole));
  END IF;
END $$;

-- Whether turning an image into a row evaluates an expression that a role with fewer rights wrote, and that could act.
-- Immutable functions of Postgres and of its extensions cannot, nor can now() and its like.
CREATE OR REPLACE FUNCTION undodb._reading_runs_code(rel oid, reader name) RETURNS boolean
LANGUAGE sql STABLE AS $$
  WITH expressions (tree, author) AS (
    SELECT c.conbin::text, t.typowner FROM undodb._nested_types(undodb._column_types(rel)) nested
    JOIN pg_type t ON t.oid = nested JOIN pg_constraint c ON c.contypid = t.oid
    UNION ALL
    SELECT p.partexprs::text, c.relowner FROM undodb._with_ancestors(rel) a
    JOIN pg_partitioned_table p ON p.partrelid = a.relid JOIN pg_class c ON c.oid = a.relid WHERE a.distance > 0)
  SELECT EXISTS (
    SELECT FROM expressions, regexp_matches(tree, ':(funcid|opfuncid|resulttype) ([0-9]+)', 'g') m
    WHERE NOT pg_has_role(author, reader, 'USAGE') AND CASE m[1]
      WHEN 'resulttype' THEN EXISTS (SELECT FROM undodb._nested_types(ARRAY[m[2]::oid]) nested JOIN pg_constraint ON contypid = nested)
      ELSE NOT EXISTS (
        SELECT FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
        WHERE p.oid = m[2]::oid AND (p.oid < 16384 OR l.lanname IN ('c', 'internal'))
          AND (p.provolatile = 'i' OR p.provolatile = 's' AND p.pronargs = 0)) END)
$$;

-- The condition that row security puts on the reader's SELECT.
CREATE OR REPLACE FUNCTION undodb._row_security_sql(rel oid, reader name) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN NOT undodb._row_security_applies(rel, reader) THEN 'true' ELSE
    concat_ws(' AND ', '(' || coalesce(string_agg(condition, ' OR ') FILTER (WHERE polpermissive), 'false') || ')',
              string_agg(condition, ' AND ') FILTER (WHERE NOT polpermissive)) END
  FROM (SELECT polpermissive, '(' || pg_get_expr(polqual, polrelid) || ')' FROM pg_policy
        WHERE polrelid = rel AND polcmd IN ('r', '*')
          AND EXISTS (SELECT FROM unnest(polroles) r WHERE CASE WHEN r = 0 THEN true ELSE pg_has_role(reader, r, 'USAGE') END)
       ) policies (polpermissive, condition)
$$;

-- A policy's functions may need the owner's search path. A schema where the reader could put an operator of its own in
-- the policy's way is left out.
CREATE OR REPLACE FUNCTION undodb._policy_path(rel oid, reader name) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  is_owner boolean := (SELECT pg_has_role(reader, relowner, 'USAGE') FROM pg_class WHERE oid = rel);
BEGIN
  RETURN concat_ws(', ', 'pg_catalog', (
    SELECT string_agg(quote_ident(nspname), ', ' ORDER BY n)
    FROM regexp_matches(undodb._search_path(rel), $re$"(?:[^"]|"")*"|[^\s,]+$re$, 'g') WITH ORDINALITY entries (entry, n)
    JOIN pg_namespace s ON entry[1] IN (quote_ident(nspname), '"' || replace(nspname, '"', '""') || '"')
    WHERE undodb._is_user_schema(nspname) AND (is_owner OR NOT has_schema_privilege(reader, s.oid, 'CREATE'))), 'pg_temp');
END $$;

-- Today's columns, and for each that is not shown, SQL for what stands in its place: *** for masked text, or else NULL.
CREATE OR REPLACE FUNCTION undodb._past_columns(past undodb.past, reader name)
RETURNS TABLE (number int2, name name, stand_in text, virtual text, type_id oid)
LANGUAGE sql STABLE AS $$
  SELECT a.attnum, a.attname, CASE
           WHEN is_readable AND a.attname <> ALL (masked) THEN NULL
           WHEN is_readable AND a.atttypid IN ('text'::regtype, 'varchar'::regtype, 'bpchar'::regtype)
             THEN format('''***''::%s', CASE a.atttypid WHEN 'text'::regtype THEN 'pg_catalog.text' ELSE format_type(a.atttypid, a.atttypmod) END)
           ELSE format('(NULL::%s).%I', undodb._table_name(past.rel), a.attname) END,
         (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE (adrelid, adnum) = (a.attrelid, a.attnum) AND a.attgenerated = 'v'),
         a.atttypid
  FROM undodb._masked_names(past.rel) masked, pg_attribute a,
       LATERAL (SELECT a.attname = ANY (past.columns) AND has_column_privilege(reader, past.rel, a.attnum, 'SELECT')) r (is_readable)
  WHERE a.attrelid = past.rel AND a.attnum > 0 AND NOT a.attisdropped
$$;
