-- Actions of several transactions have one net effect only if nothing came between them. Where another writer or a
-- migration did, they are taken back in parts, newest first, as a person would take them one by one.

-- The actions divided by transaction. Of two transactions that wrote one row, the first had ended before the second wrote.
CREATE OR REPLACE FUNCTION undodb._halves(ids bigint[], OUT older bigint[], OUT newer bigint[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
  SELECT array_agg(id) FILTER (WHERE half = 1), array_agg(id) FILTER (WHERE half = 2) INTO older, newer
  FROM (SELECT array_agg(a.id) AS members, ntile(2) OVER (ORDER BY max(latest)) AS half
        FROM undodb.actions a, LATERAL (SELECT max(c.id) FROM undodb.changes c WHERE c.action = a.id) c (latest)
        WHERE a.id IN (SELECT unnest(ids)) GROUP BY a.transaction) transactions, unnest(members) id;
END $$;

-- Under 'fail' another writer's change is a conflict either way, so only a migration is a reason to divide.
CREATE OR REPLACE FUNCTION undodb._may_succeed_in_parts(ids bigint[], on_conflict text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_in(ids);
BEGIN
  RETURN cardinality(ids) > 1 AND (on_conflict <> 'fail' OR EXISTS (
    SELECT FROM undodb.layouts WHERE id = ANY (layout_ids) GROUP BY table_id HAVING count(DISTINCT columns) > 1));
END $$;

CREATE OR REPLACE FUNCTION undodb._reverse_in_parts(ids bigint[], handles text[], undo_id bigint, on_conflict text,
                                                    lock_mode text) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  -- Each part's work tables hold locks until the transaction ends, and the application needs the lock table too.
  most_parts constant int := 64;
  parts int := 1;
  waiting text[] := ARRAY[ids::text];
  part bigint[];
  halves record;
  skipped jsonb := '[]';
BEGIN
  WHILE waiting <> '{}' LOOP
    part := waiting[1]::bigint[];
    waiting := waiting[2:];
    BEGIN
      IF parts > 1 THEN
        handles := ARRAY(SELECT handle FROM undodb.actions WHERE id IN (SELECT unnest(part)));
        PERFORM undodb._flip_changes(ARRAY[undo_id]);  -- each part is checked against its own writes alone
      END IF;
      skipped := skipped || undodb._reverse_with_steps(part, handles, undo_id, on_conflict, lock_mode);
    EXCEPTION WHEN SQLSTATE 'UD001' THEN
      IF parts = most_parts OR NOT undodb._may_succeed_in_parts(part, on_conflict) THEN
        RAISE;
      END IF;
      halves := undodb._halves(part);
      IF halves.newer IS NULL THEN
        RAISE;
      END IF;
      waiting := ARRAY[halves.newer::text, halves.older::text] || waiting;
      parts := parts + 1;
    END;
  END LOOP;
  IF parts > 1 THEN
    PERFORM undodb._flip_changes(ARRAY[~undo_id]);
  END IF;
  RETURN skipped;
END $$;
