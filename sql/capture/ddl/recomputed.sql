-- ALTER COLUMN ... USING can give every value a new meaning, as dollars become cents, and the recorder sees none of it.
-- Older images of that column then no longer belong in the table.

-- The columns that a script gives anything but their own value under a cast, which is what migration tools write.
CREATE OR REPLACE FUNCTION undodb._recomputed_columns(script text) RETURNS SETOF text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  name constant text := $re$("(?:[^"]|"")+"|[[:alpha:]_][\w$]*)$re$;
  casts constant text := $re$(?:[\s)]*(?:::|\mas\M)[\w\s".]+(?:\([\d\s,]+\))?(?:\[\])?)*[\s)]*$re$;
  quoted constant text := $re$("[^"]*"|'[^']*')$re$;
BEGIN
  -- Comments go. Quotes are matched too, and kept, since what is inside one starts no comment.
  script := regexp_replace(script, quoted || $re$|--[^\n\r]*|$re$ || undodb._comment_pattern(script), $re$\1$re$, 'g');
  RETURN QUERY
  SELECT DISTINCT (parse_ident(retyped[1]))[1]
  FROM regexp_split_to_table(script, $re$\malter\s+(column\s+)?$re$, 'i') clause,
       regexp_match(clause, '^' || name || $re$\s+(?:set\s+data\s+)?type\M[^;]*\musing\M([^;]*)$re$, 'i') retyped,
       regexp_match(retyped[2], $re$^[\s(]*(?:cast\s*\([\s(]*)?$re$ || name || casts || $re$(?:,|\Z)$re$, 'i') source
  WHERE retyped IS NOT NULL AND parse_ident(source[1]) IS DISTINCT FROM parse_ident(retyped[1]);
END $$;

CREATE OR REPLACE FUNCTION undodb._before_rewrite() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  callers text;
BEGIN
  IF current_setting('undodb.own_ddl', true) IS DISTINCT FROM 'on' THEN
    -- A statement that a function runs, or that a DO block builds, shows only in the call stack.
    GET DIAGNOSTICS callers = PG_CONTEXT;
    PERFORM undodb._add_table_event(relid, 'recomputed', name)
    FROM undodb._with_ancestors(pg_event_trigger_table_rewrite_oid()), undodb._recomputed_columns(
      coalesce(substring(callers FROM $re$^[^\n]*?\nSQL statement "(.*?)"\nPL/pgSQL function $re$), current_query())) name
    WHERE undodb._table_id(relid) IS NOT NULL;
  END IF;
EXCEPTION WHEN OTHERS THEN
  NULL;  -- the migration must not fail because undodb is there
END $$;

-- The columns of the table that were recomputed after a moment, under their names of that time.
CREATE OR REPLACE FUNCTION undodb._recomputed_since(rel oid, since bigint) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  wanted uuid := undodb._table_id(rel);
BEGIN
  RETURN ARRAY(SELECT subject FROM undodb.table_events WHERE table_id = wanted AND event = 'recomputed' AND moment > since);
END $$;

-- Every name that a column has had in one incarnation of its table.
CREATE OR REPLACE FUNCTION undodb._names_held(wanted uuid, incarnation text, described jsonb) RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT c ->> 'name' FROM undodb.layouts l, jsonb_array_elements(l.columns) c
               WHERE l.table_id = wanted AND l.origin = incarnation AND c -> 'number' = described -> 'number')
         || (described ->> 'name')
$$;

-- Why the old values that the actions recorded under this layout would be out of place now, or NULL.
CREATE OR REPLACE FUNCTION undodb._why_outdated(span undodb.span, layout undodb.layouts, rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  names text[];
BEGIN
  IF undodb._recomputed_since(rel, layout.id) = '{}' THEN
    RETURN NULL;
  END IF;
  names := undodb._recomputed_since(rel, (SELECT min(c.id) FROM undodb._changes_in(span) c
                                          WHERE c.layout = _why_outdated.layout.id AND c.op <> 'insert'));
  RETURN (SELECT format('has a column, %I, whose values a migration has recomputed', new ->> 'name')
          FROM undodb._column_pairs(layout, rel)
          WHERE old IS NOT NULL AND new IS NOT NULL AND names && (
            undodb._names_held(layout.table_id, layout.origin, old) || undodb._names_held(layout.table_id, undodb._origin(rel), new))
          LIMIT 1);
END $$;

-- An undo has put back the values that these columns had at that moment.
CREATE OR REPLACE FUNCTION undodb._forget_recomputing(rel oid, column_names text[], since bigint) RETURNS void
LANGUAGE sql AS $$
  DELETE FROM undodb.table_events
  WHERE table_id = ANY (ARRAY(SELECT undodb._table_id(tree) FROM undodb._family(rel) tree))
    AND event = 'recomputed' AND subject = ANY (column_names) AND moment > since
$$;
