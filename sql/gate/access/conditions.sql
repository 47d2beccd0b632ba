-- The rows that row security lets through, in a form in which two states can be compared: a list of alternatives,
-- each a list of conditions that must all hold. An alternative with another's conditions and more is no wider than it.

-- The operands of an expression as Postgres prints it, which has each AND and OR in parentheses of its own.
CREATE OR REPLACE FUNCTION undodb._operands(expression text, operator text) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
  WITH tokens AS (
    SELECT n, m[1] AS token, count(*) OVER () AS last,
           sum(CASE m[1] WHEN '(' THEN 1 WHEN ')' THEN -1 ELSE 0 END) OVER (ORDER BY n) AS depth
    FROM regexp_matches(expression, $re$'[^']*'|"[^"]*"| AND | OR |[^'"() ]+|.$re$, 'g') WITH ORDINALITY found (m, n)),
  marked AS (
    SELECT n, token, divides, count(*) FILTER (WHERE divides) OVER (ORDER BY n) AS operand
    FROM tokens, LATERAL (SELECT depth = 1 AND token = format(' %s ', operator)) known (divides)
    WHERE n > 1 AND n < last AND NOT EXISTS (SELECT FROM tokens WHERE depth = 0 AND n < last))
  SELECT ARRAY(SELECT string_agg(token, '' ORDER BY n) FROM marked WHERE NOT divides GROUP BY operand ORDER BY operand)
$$;

CREATE OR REPLACE FUNCTION undodb._alternatives(expression text) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  most constant int := 500;
  operands text[] := undodb._operands(expression, 'OR');
  operand text;
  so_far jsonb := '[[]]';
  more jsonb;
BEGIN
  IF cardinality(operands) > 1 THEN
    RETURN to_jsonb(ARRAY(SELECT jsonb_array_elements(undodb._alternatives(one)) FROM unnest(operands) one));
  END IF;
  operands := undodb._operands(expression, 'AND');
  IF cardinality(operands) < 2 THEN
    RETURN CASE expression WHEN 'true' THEN so_far WHEN 'false' THEN '[]' ELSE to_jsonb(ARRAY[ARRAY[expression]]) END;
  END IF;
  FOREACH operand IN ARRAY operands LOOP
    more := undodb._alternatives(operand);
    IF jsonb_array_length(so_far) * jsonb_array_length(more) > most THEN
      more := to_jsonb(ARRAY[ARRAY[operand]]);
    END IF;
    so_far := to_jsonb(ARRAY(SELECT a || b FROM jsonb_array_elements(so_far) a, jsonb_array_elements(more) b));
  END LOOP;
  RETURN so_far;
END $$;

-- Whether the role has the rights of one of these. Role 0 is PUBLIC.
CREATE OR REPLACE FUNCTION undodb._is_among(role_id oid, roles jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN roles @> '0' OR (role_id <> 0 AND EXISTS (
    SELECT FROM jsonb_array_elements_text(roles) one WHERE pg_has_role(role_id, one::oid, 'USAGE')));
END $$;

-- The condition that a table's policies set for a role, as an expression. The table is a snapshot's entry.
CREATE OR REPLACE FUNCTION undodb._row_filter(entry jsonb, role_id oid, privilege text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF NOT entry ? 'row_security' OR privilege = 'TRUNCATE'
     OR (entry ->> 'row_security' = 'on' AND undodb._is_among(role_id, jsonb_build_array(entry -> 'owner')))
     OR (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE oid = role_id) THEN
    RETURN 'true';
  END IF;
  RETURN (
    SELECT format('((false OR %s) AND %s)',
                  coalesce(string_agg(p.condition, ' OR ') FILTER (WHERE p.is_permissive), 'false'),
                  coalesce(string_agg(p.condition, ' AND ') FILTER (WHERE NOT p.is_permissive), 'true'))
    FROM jsonb_each(entry -> 'policies'), jsonb_to_record(value) p (command text, roles jsonb, is_permissive boolean, condition text)
    WHERE p.command IN ('*', CASE privilege WHEN 'SELECT' THEN 'r' WHEN 'UPDATE' THEN 'w' ELSE 'd' END)
      AND undodb._is_among(role_id, p.roles));
END $$;
