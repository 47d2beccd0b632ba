-- A task's row images, from which its verifier works out the net effect.

-- An image with nothing in it that the caller may not see, and with long values cut. A hidden key is still told from
-- other keys, and of any other hidden value only this is said: whether it differs from the one in "earlier".
CREATE OR REPLACE FUNCTION undodb._comparable_image(image text, earlier text, display jsonb, room int, salt text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT undodb._from_fields(array_agg(CASE
           WHEN c ->> 'shown' <> 'plain' THEN CASE WHEN (c -> 'is_key')::boolean THEN encode(sha256(bytes || salt::bytea), 'hex')
                                                   WHEN field = old THEN 'old' ELSE 'new' END
           WHEN length(field) <= most AND kept = field THEN field
           ELSE format('"%s %s"', left(translate(kept, E'"\\', ''), most), left(encode(sha256(bytes), 'hex'), 16)) END ORDER BY n))
  FROM ROWS FROM (jsonb_array_elements(display -> 'columns'), unnest(undodb._fields(image)), unnest(undodb._fields(earlier)))
         WITH ORDINALITY cells (c, field, old, n),
       greatest(room / greatest(jsonb_array_length(display -> 'columns'), 1), 40) most,
       convert_to(field, getdatabaseencoding()) bytes,
       LATERAL (SELECT CASE WHEN undodb._can_send_any_text() THEN field ELSE regexp_replace(field, $re$[^\x01-\x7f]$re$, '?', 'g') END) sent (kept)
  HAVING image IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION undodb._can_send_any_text() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT pg_client_encoding() = 'UTF8' AND getdatabaseencoding() <> 'SQL_ASCII'
$$;

-- The action's rows, without those that an undo has taken back. Each of its tables then also gets a row with the op
-- "undone" and no images, so that one of which nothing is left is still known to have been compared. All the rows count
-- if the action changed the schema, or if it has no remainder of its own.
CREATE OR REPLACE FUNCTION undodb._lasting_rows(step undodb.actions) RETURNS TABLE (display jsonb, op text, before text, after text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
  layouts bigint[];
  displays jsonb;
BEGIN
  IF step.left_by IS NULL OR NOT undodb._has_own_remainder(step) OR EXISTS (SELECT FROM undodb.schema_changes WHERE action = step.id) THEN
    RETURN QUERY SELECT * FROM undodb._changed_rows(ARRAY[step.id], NULL, 0, false);
    RETURN;
  END IF;
  layouts := undodb._layouts_in(undodb._whole(ARRAY[step.id]));
  displays := undodb._displays(layouts);
  RETURN QUERY
  SELECT displays -> c.layout::text, c.op, r.old COLLATE "default", r.new COLLATE "default"
  FROM undodb._changes_in(undodb._remaining(ARRAY[step.handle])) c, unnest(c.before, c.after) WITH ORDINALITY r (old, new, n)
  ORDER BY c.id, r.n;
  RETURN QUERY SELECT displays -> layout::text, 'undone', NULL, NULL FROM unnest(layouts) layout;
END $$;

-- [{step, table, columns, ops, rows: [[position, before, after]]}], or none at all for a task of over 50,000 rows.
CREATE OR REPLACE FUNCTION undodb._task_images(steps undodb.actions[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  total bigint := undodb._row_count(ARRAY(SELECT id FROM unnest(steps)));
  room int := 8000000 / greatest(total, 1);
  salt text := gen_random_uuid();
BEGIN
  IF total > 50000 THEN
    RETURN '[]';
  END IF;
  RETURN to_jsonb(ARRAY(
    SELECT r.display || jsonb_build_object('step', step, 'ops', array_agg(DISTINCT r.op), 'rows', coalesce(jsonb_agg(
      CASE WHEN undodb._can_send_any_text() AND length(concat(r.before, r.after)) <= room
                AND NOT r.display @? '$.columns[*] ? (@.shown != "plain")'
           THEN jsonb_build_array(r.n, r.before, r.after)
           ELSE jsonb_build_array(r.n, undodb._comparable_image(r.before, r.before, r.display, room, salt),
                                  undodb._comparable_image(r.after, r.before, r.display, room, salt)) END)
      FILTER (WHERE r.op NOT IN ('alter', 'undone')), '[]'))
    FROM generate_subscripts(steps, 1) step,
         undodb._lasting_rows(steps[step]) WITH ORDINALITY r (display, op, before, after, n)
    GROUP BY step, r.display));
END $$;
