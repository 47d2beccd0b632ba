-- Takes one change back from a row that has moved on, column by column.

-- One rule for each of the table's columns. With "selected", only those columns are undone. If a column that row security
-- reads has moved on, the row may no longer be the caller's to write.
CREATE OR REPLACE FUNCTION undodb._rules(root oid, newer_columns int[], merging boolean, selected text[])
RETURNS undodb.column_rule[] LANGUAGE plpgsql STABLE AS $$
DECLARE
  guarded text[] := CASE WHEN (SELECT relrowsecurity FROM pg_class WHERE oid = root) AND undodb._row_security_applies(root)
                              AND NOT undodb._caller_is_operator() THEN undodb._policy_columns(root) END;
BEGIN
  RETURN ARRAY(
    SELECT CASE WHEN n = ANY (newer_columns) OR merging AND is_generated THEN 'kept'
                WHEN column_name <> ALL (selected) THEN CASE WHEN column_name = ANY (guarded) THEN 'guarded' ELSE 'kept' END
                WHEN column_name = ANY (guarded) THEN 'exact'
                WHEN merging THEN kind::text WHEN selected IS NULL THEN 'exact' ELSE 'plain' END
    FROM undodb._column_kinds(root) WITH ORDINALITY k (number, column_name, kind, is_declared, is_generated, n) ORDER BY n)::undodb.column_rule[];
END $$;

-- The field to write, or NULL for a conflict. An empty field is a NULL value.
CREATE OR REPLACE FUNCTION undodb._rebased_field(rule undodb.column_rule, removed text, added text, present text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE
    WHEN rule = 'kept' THEN present
    WHEN present = added THEN CASE rule WHEN 'guarded' THEN present ELSE removed END
    WHEN rule IN ('exact', 'guarded') THEN NULL
    WHEN removed = added OR rule = 'bookkeeping' THEN present
    WHEN rule = 'counter' AND (removed || ' ' || added || ' ' || present) COLLATE "C" ~ '^-?[0-9.]+ -?[0-9.]+ -?[0-9.]+$'
      THEN (present::numeric - added::numeric + removed::numeric)::text
  END
$$;

CREATE OR REPLACE FUNCTION undodb._split_at_commas(image text) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT string_to_array(left(right(image, -1), -1) COLLATE "C", ',')
$$;

-- The row to restore, given how it is at present, or NULL if a column that the undo must set has moved on.
CREATE OR REPLACE FUNCTION undodb._rebased(removed text, added text, present text, rules undodb.column_rule[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
  before_action text[] := undodb._split_at_commas(removed);
  after_action text[] := undodb._split_at_commas(added);
  result text[] := undodb._split_at_commas(present);
BEGIN
  -- With as many pieces as columns, no comma was inside a value. Counting is far cheaper than looking for one.
  IF ARRAY[cardinality(before_action), cardinality(after_action), cardinality(result)] <> array_fill(cardinality(rules), '{3}') THEN
    before_action := undodb._fields(removed);
    after_action := undodb._fields(added);
    result := undodb._fields(present);
  END IF;
  FOR i IN 1 .. cardinality(result) LOOP
    result[i] := undodb._rebased_field(rules[i], before_action[i], after_action[i], result[i]);
  END LOOP;
  RETURN CASE WHEN array_position(result, NULL) IS NULL THEN undodb._from_fields(result) END;
END $$;

-- The column to name in a conflict: one that even a merge could not settle, else any that has moved on.
-- "is_clash" says which. A row that was inserted has no "removed", and cannot be merged.
CREATE OR REPLACE FUNCTION undodb._moved_on(removed text, added text, present text, rules undodb.column_rule[])
RETURNS TABLE (place int, was text, became text, is_now text, is_clash boolean)
LANGUAGE sql IMMUTABLE AS $$
  SELECT n::int, b, a, p, removed IS NULL OR undodb._rebased_field(rule, b, a, p) IS NULL AS is_clash
  FROM unnest(undodb._fields(removed), undodb._fields(added), undodb._fields(present), rules) WITH ORDINALITY f (b, a, p, rule, n)
  WHERE a <> p ORDER BY rule = 'kept', is_clash DESC, rule = 'bookkeeping', n LIMIT 1
$$;

-- The rules, with "kept" for each column that a merge cannot settle.
CREATE OR REPLACE FUNCTION undodb._yielding(rules undodb.column_rule[], removed text, added text, present text)
RETURNS undodb.column_rule[] LANGUAGE sql IMMUTABLE AS $$
  SELECT array_agg(CASE WHEN rule IN ('plain', 'counter') AND undodb._rebased_field(rule, b, a, p) IS NULL THEN 'kept' ELSE rule END ORDER BY n)
  FROM unnest(undodb._fields(removed), undodb._fields(added), undodb._fields(present), rules) WITH ORDINALITY f (b, a, p, rule, n)
$$;

-- The same for the columns that a change's undo has in fact left. Bookkeeping stays with them. NULL if there are none.
CREATE OR REPLACE FUNCTION undodb._yielded(rules undodb.column_rule[], removed text, added text, present text, restored text)
RETURNS undodb.column_rule[] LANGUAGE sql IMMUTABLE STRICT AS $$
  SELECT array_agg(CASE WHEN is_left OR rule = 'bookkeeping' THEN 'kept' ELSE rule END ORDER BY n)
  FROM unnest(undodb._fields(removed), undodb._fields(added), undodb._fields(present), undodb._fields(restored), rules)
       WITH ORDINALITY f (b, a, p, r, rule, n), LATERAL (SELECT rule IN ('plain', 'counter') AND b <> a AND r = p AND r <> b) l (is_left)
  HAVING bool_or(is_left)
$$;
