-- What a person needs in order to judge an action: how much of each table it touches, and a few of its rows.

-- The rows that a table had before a write with these counts: counted if it is small, else the planner's estimate.
CREATE OR REPLACE FUNCTION undodb._rows_before(rel oid, counts jsonb) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
  bytes numeric;
  estimate bigint;
BEGIN
  SELECT sum(pg_relation_size(oid)), sum(reltuples) FILTER (WHERE reltuples > 0) INTO bytes, estimate
  FROM undodb._with_partitions(rel) part JOIN pg_class ON oid = part WHERE relkind = 'r';
  IF undodb._row_security_applies(rel) THEN
    RETURN NULL;
  ELSIF bytes <= 64 * 1024 * 1024 AND undodb._can_act_as_owner(rel)
        AND NOT EXISTS (SELECT FROM undodb._with_partitions(rel) part JOIN pg_foreign_table ON ftrelid = part) THEN
    RETURN (SELECT id FROM undodb._as_owner(rel, 'SELECT pg_catalog.count(*), NULL::pg_catalog.text FROM '
                                            || undodb._table_source(rel)))
           - (counts -> 0)::bigint + (counts -> 2)::bigint;
  END IF;
  RETURN estimate;
EXCEPTION WHEN insufficient_privilege OR SQLSTATE 'UDX01' THEN
  RETURN estimate;
END $$;

CREATE OR REPLACE FUNCTION undodb._sizes(row_counts jsonb) RETURNS jsonb
LANGUAGE sql AS $$
  SELECT jsonb_object_agg(key, undodb._rows_before(rel, value)) FROM jsonb_each(row_counts), undodb._table_named(key) rel
  WHERE rel IS NOT NULL
$$;

-- Of a very long row, or one that a client could not parse, only the key is shown.
CREATE OR REPLACE FUNCTION undodb._brief_change(display jsonb, op text, before text, after text) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT to_jsonb(shown) || CASE WHEN length(concat($3, $4)) <= 20000 AND undodb._is_tame_json(to_json(shown)) THEN '{}'
                                 WHEN undodb._is_tame_json(to_json(shown.key)) IS NOT FALSE THEN '{"before": null, "after": null}'
                                 ELSE '{"key": null, "before": null, "after": null}' END::jsonb
  FROM undodb._shown_change($1, $2, $3, $4) shown
$$;

-- Up to three rows for each operation on each of the first few tables.
CREATE OR REPLACE FUNCTION undodb._first_rows(action_id bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN to_jsonb(ARRAY(
    WITH firsts AS MATERIALIZED (
      SELECT picked.id, undodb._display(l) AS display
      FROM (SELECT min(id) AS id, layout FROM undodb.all_changes WHERE action = action_id AND rows > 0 GROUP BY layout, op
            ORDER BY 1 LIMIT 8) picked
      JOIN undodb.layouts l ON l.id = picked.layout)
    SELECT undodb._brief_change(f.display, c.op, r.before, r.after)
    FROM firsts f JOIN undodb.all_changes c ON c.action = action_id AND c.id = f.id,
         unnest(c.before[1:3], c.after[1:3]) WITH ORDINALITY r (before, after, n)
    ORDER BY f.id, r.n));
END $$;

-- A row that the client's encoding cannot hold must not fail a call that never asked for it. An SQL_ASCII
-- database may hold bytes that no encoding can.
CREATE OR REPLACE FUNCTION undodb._sample(action_id bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  sample jsonb := undodb._first_rows(action_id);
BEGIN
  RETURN CASE WHEN pg_client_encoding() = 'UTF8' AND getdatabaseencoding() <> 'SQL_ASCII' THEN sample
              ELSE regexp_replace(sample::text, $re$[^\x01-\x7f]$re$, '?', 'g')::jsonb END;
END $$;
