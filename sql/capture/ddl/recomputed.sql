-- ALTER COLUMN ... USING can give every value a new meaning, as dollars become cents, and the recorder sees none of it.
-- Older images of that column then no longer belong in the table.

CREATE OR REPLACE FUNCTION undodb._note_recomputed(rel oid, column_name text) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._add_table_event(relid, 'recomputed', column_name) FROM undodb._with_ancestors(rel)
  WHERE undodb._table_id(relid) IS NOT NULL
$$;

-- A plain cast is noted too, since older images can follow it.
CREATE OR REPLACE FUNCTION undodb._note_conversions(differences jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM CASE WHEN before ->> 'conversion' = 'computed' THEN undodb._note_recomputed(rel, after ->> 'own_name')
               ELSE undodb._add_table_event(rel, 'cast', after ->> 'own_name') END
  FROM jsonb_to_recordset(differences) d (before jsonb, after jsonb), CAST(after ->> 'object_oid' AS oid) rel
  WHERE before ->> 'conversion' IN ('computed', 'cast', 'kept') AND after ? 'table_id';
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
