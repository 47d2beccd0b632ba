-- Replaying the change of one huge row in a few times its size. The usual way copies both images at every call and
-- holds them while the recorder prints two more.
--
-- Here only the image to write, or to find the row by, is read, and the row is found by its key alone. That the row
-- was still as the action left it is proved afterwards, by the same check as for any replay.

-- Each image has a statement of its own, so that the two are never in memory together.
CREATE OR REPLACE FUNCTION undodb._is_huge(span undodb.span, action_id bigint, change_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
  least_bytes constant int := 1000000;
BEGIN
  IF (SELECT sum(rows) <> 1 OR count(*) <> 1 FROM undodb._changes_in(span) WHERE action = action_id AND id = change_id) THEN
    RETURN false;
  ELSIF (SELECT octet_length(before[1]) > least_bytes FROM undodb._changes_in(span) WHERE action = action_id AND id = change_id) THEN
    RETURN true;
  END IF;
  RETURN (SELECT octet_length(after[1]) > least_bytes FROM undodb._changes_in(span) WHERE action = action_id AND id = change_id);
END $$;

-- The cursor's one image, as a row of the first argument's type. All that the parsing took is freed when this returns.
CREATE OR REPLACE FUNCTION undodb._fetched_row(whole anyelement, source refcursor) RETURNS anyelement
LANGUAGE plpgsql AS $$
DECLARE
  image pg_catalog.text;
BEGIN
  FETCH source INTO image;
  CLOSE source;
  whole := image;
  RETURN whole;
END $$;

CREATE OR REPLACE FUNCTION undodb._replay_huge_row(span undodb.span, action_id bigint, change_id bigint, root oid, op text)
RETURNS boolean LANGUAGE plpgsql SET enable_hashjoin = off SET enable_mergejoin = off SET enable_material = off AS $$
DECLARE
  source refcursor;
  written bigint;
BEGIN
  OPEN source SCROLL FOR
  WITH wanted AS MATERIALIZED (
    SELECT CASE c.op WHEN 'insert' THEN c.after[1] ELSE c.before[1] END FROM undodb._changes_in(span) c
    WHERE c.action = action_id AND c.id = change_id)
  SELECT * FROM wanted;
  -- Read to its end now, since the table's owner may not read the history.
  MOVE LAST FROM source;
  MOVE ABSOLUTE 0 FROM source;
  PERFORM set_config('undodb.huge_row', 'on', true);
  SELECT id INTO written FROM undodb._as_owner(root, undodb._replay_statement(
    root, op, format('(SELECT undodb._fetched_row(NULL::%s, %L) AS b OFFSET 0) p', undodb._table_name(root), source), '(p.b)', 'true'));
  PERFORM set_config('undodb.huge_row', '', true);
  RETURN written = 1;
END $$;
