-- Postgres prints some expressions in a form that parses to another tree, and is then printed differently. A cast that
-- changes nothing keeps the tree.

-- BETWEEN leaves "((a AND b) AND c)", which the parser would flatten.
CREATE OR REPLACE FUNCTION undodb._with_nesting_kept(definition text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  operators text[] := '{}';  -- of each open bracket, the innermost first
  closed text;
  piece text;
  kept text[];
BEGIN
  IF definition !~ $re$\)\) (AND|OR) $re$ THEN
    RETURN definition;
  END IF;
  FOR piece IN SELECT (regexp_matches(definition, $re$'[^']*'|"[^"]*"|[()]| (?:AND|OR) | ?[^'"() ]+|.$re$, 'g'))[1] LOOP
    IF piece IN (' AND ', ' OR ') AND operators[1] = '' THEN
      kept := kept || CASE WHEN closed = piece THEN '::boolean' END;
      operators[1] := piece;
    END IF;
    closed := CASE WHEN piece = ')' THEN operators[1] END;
    operators := CASE piece WHEN '(' THEN ''::text || operators WHEN ')' THEN operators[2:] ELSE operators END;
    kept := kept || piece;
  END LOOP;
  RETURN array_to_string(kept, '');
END $$;

-- The item's "make" or "reset", as its owner runs it. The second cast is for "x IN (...)" on a varchar.
CREATE OR REPLACE FUNCTION undodb._reparsable(item jsonb, field text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE
    WHEN item ? 'seal' THEN regexp_replace(item ->> field, $re$(\n LANGUAGE [^\n]*\n[ A-Z]*) LEAKPROOF$re$, $re$\1$re$)
    WHEN item ->> 'kind' IN ('function', 'comment on', 'security label on', 'rows of') THEN item ->> field
    ELSE replace(undodb._with_nesting_kept(item ->> field), '''::character varying])::text[]',
                 '''::character varying]::character varying[])::text[]') END
$$;
