-- Erasing one row from the history.

CREATE OR REPLACE FUNCTION undodb._without_places(images text[], places bigint[]) RETURNS text[]
LANGUAGE sql IMMUTABLE STRICT AS $$
  SELECT ARRAY(SELECT image FROM unnest(images) WITH ORDINALITY kept (image, n) WHERE n <> ALL (places) ORDER BY n)
$$;

-- Erases the versions under one key. Returns their number, and the other keys that the row has had.
CREATE OR REPLACE FUNCTION undodb._erase_key(rel oid, printed_key jsonb, OUT erased bigint, OUT other_keys jsonb[])
LANGUAGE plpgsql AS $$
DECLARE
  displays jsonb := undodb._displays(ARRAY(SELECT l.id FROM undodb._layouts_holding(rel) l));
  -- Only a real key is followed through its changes: a shared value would lead on to other people's rows.
  is_key boolean := EXISTS (SELECT FROM undodb._keys(rel) WHERE printed_key ?& columns);
  erased_from bigint[];
  action_ids bigint[];
  value_ids uuid[];
BEGIN
  WITH places AS MATERIALIZED (SELECT * FROM undodb._row_places(rel, printed_key)),
  batches AS (SELECT action, id, op, array_agg(n) AS ns FROM places GROUP BY action, id, op),
  trimmed AS (
    UPDATE undodb.changes c
    SET before = undodb._without_places(c.before, p.ns), after = undodb._without_places(c.after, p.ns),
        rows = c.rows - cardinality(p.ns), large_values = NULL  -- a change that has any is of one row
    FROM batches p WHERE (c.action, c.id, c.op) = (p.action, p.id, p.op)
  ), trimmed_saved AS (
    UPDATE undodb.saved_rows s SET images = undodb._without_places(s.images, p.ns), rows = s.rows - cardinality(p.ns)
    FROM batches p WHERE (s.action, s.id, s.loss::text) = (p.action, p.id, p.op)
  ), cleared AS (  -- an erased action is never undone, so nothing needs these copies
    DELETE FROM undodb.remainders WHERE action IN (SELECT action FROM places)
  ), marked AS (
    UPDATE undodb.actions SET is_erased = true, undo_until = NULL WHERE id IN (SELECT action FROM places)
  )
  SELECT (SELECT count(*) FROM places), ARRAY(
    SELECT DISTINCT (
      SELECT jsonb_object_agg(c ->> 'name', undodb._unquote(field))
      FROM ROWS FROM (jsonb_array_elements(displays -> p.layout::text -> 'columns'), unnest(undodb._fields(image))) f (c, field)
      WHERE printed_key ? (c ->> 'name') HAVING bool_and(field <> ''))
    FROM places p, unnest(ARRAY[p.before, p.after]) image WHERE is_key AND p.op = 'update' AND image IS NOT NULL),
    ARRAY(SELECT DISTINCT action FROM places), array_agg(c.action), array_agg(value)
  INTO erased, other_keys, erased_from, action_ids, value_ids
  FROM batches p JOIN undodb.changes c USING (action, id, op), unnest(c.large_values) value;
  PERFORM undodb._release_values(action_ids, value_ids), undodb._note_erasure(rel, erased_from);
END $$;

-- How many actions hold images of the table in which the key's columns cannot be found.
CREATE OR REPLACE FUNCTION undodb._unsearchable(rel oid, printed_key jsonb) RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT count(DISTINCT action) FROM undodb.all_changes WHERE rows > 0 AND layout = ANY (ARRAY(
    SELECT l.id FROM undodb._layouts_holding(rel) l
    WHERE NOT ARRAY(SELECT jsonb_object_keys(printed_key)) <@ ARRAY(
      SELECT c ->> 'name' FROM jsonb_array_elements(undodb._display(l) -> 'columns') c)))
$$;

-- Erases a row from all that undodb stores. The actions that touched it can no longer be undone.
CREATE OR REPLACE FUNCTION undodb.forget(tbl regclass, row_key jsonb) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off /* pinned settings */ AS $$
DECLARE
  keys jsonb[];
  done int := 0;
  step record;
  total bigint := 0;
  missed bigint;
  names text[];
BEGIN
  PERFORM undodb._require_operator('erase history');
  -- One at a time, since erasing moves the images that another has just located. No writer needs this lock.
  LOCK TABLE undodb.scopes IN SHARE UPDATE EXCLUSIVE MODE;
  keys := ARRAY[CASE WHEN EXISTS (SELECT FROM pg_class WHERE oid = tbl) OR jsonb_typeof(row_key) IS DISTINCT FROM 'object'
                          OR NOT EXISTS (SELECT FROM undodb._layouts_holding(tbl))
                     THEN undodb._printed_key(tbl, row_key) ELSE (SELECT jsonb_object_agg(key, value) FROM jsonb_each_text(row_key)) END];
  WHILE done < cardinality(keys) LOOP
    done := done + 1;
    step := undodb._erase_key(tbl, keys[done]);
    total := total + step.erased;
    keys := keys || ARRAY(SELECT k FROM unnest(step.other_keys) k WHERE k <> ALL (keys));
  END LOOP;
  missed := undodb._unsearchable(tbl, keys[1]);
  IF missed > 0 THEN
    RAISE WARNING '% actions on % date from before it had these columns, and were not searched. Forget the row by a column that it had then.',
      missed, tbl;
  END IF;
  names := ARRAY(SELECT undodb._table_name(tree) FROM undodb._family(tbl) tree UNION SELECT table_name FROM undodb._layouts_holding(tbl));
  -- A request may hold the row's values in any form, so every request about the table loses its text.
  UPDATE undodb.approvals SET call = NULL, digest = NULL, preview = preview || '{"sample": []}', reason = NULL,
                              expires_at = least(expires_at, clock_timestamp())
  WHERE table_names && names;
  PERFORM undodb._erase_reasons(names);
  UPDATE undodb.task_calls c SET results = NULL
  WHERE c.results IS NOT NULL AND (c.action IS NULL OR EXISTS (SELECT FROM undodb.actions a WHERE a.handle = c.action AND a.is_erased));
  RETURN total;
END $$;

-- Stands for a table that no longer exists, in a call of forget. NULL unless the name means just one.
CREATE OR REPLACE FUNCTION undodb.dropped_table(name text) RETURNS regclass
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT (array_agg(relid ORDER BY id DESC))[1]::regclass FROM undodb.layouts l
  WHERE parse_ident(name) IN (parse_ident(table_name), (parse_ident(table_name))[2:]) AND NOT EXISTS (SELECT FROM pg_class WHERE oid = relid)
  HAVING count(DISTINCT table_name) = 1
$$;
