-- Tracking a table by name, and excluding it.

CREATE OR REPLACE FUNCTION undodb.track(tbl regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off /* pinned settings */ AS $$
DECLARE
  obstacle text := undodb._why_untrackable(tbl);
BEGIN
  PERFORM undodb._require_operator('track a table');
  PERFORM undodb._require_table(tbl);
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._fail('42809', format('%s cannot be tracked: %s.', tbl, obstacle));
  END IF;
  PERFORM undodb._lock_for_triggers(ARRAY(SELECT relid FROM undodb._misfits(tbl, true, true)), 'SHARE ROW EXCLUSIVE');
  PERFORM undodb._refit(relid, mode) FROM undodb._misfits(tbl, true, true);
  -- Above a foreign partition, a parent gets no triggers to take the place of its exclusion.
  DELETE FROM undodb.exclusions WHERE table_id IN (SELECT undodb._exclusion(member) FROM undodb._family(tbl) member);
  PERFORM undodb._forget_planned_layouts();
END $$;

CREATE OR REPLACE FUNCTION undodb.untrack(tbl regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  family oid[] := ARRAY(SELECT undodb._family(tbl));
  top regclass := (SELECT relid FROM undodb._with_ancestors(tbl) ORDER BY distance DESC LIMIT 1);
BEGIN
  PERFORM undodb._require_operator('untrack a table');
  PERFORM undodb._require_table(tbl);
  IF top <> tbl THEN
    PERFORM undodb._fail('42809', format('%s is part of %s, and a tree is tracked as a whole. Name %2$s instead.', tbl, top));
  END IF;
  PERFORM undodb._lock_for_triggers(ARRAY(SELECT m FROM unnest(family) m WHERE undodb._table_id(m) IS NOT NULL), 'ACCESS EXCLUSIVE');
  PERFORM undodb._exclude(member) FROM unnest(family) member;
  PERFORM undodb._close_doors(name) FROM undodb.roles WHERE kind = 'agent';
  PERFORM undodb._forget_planned_layouts();
END $$;
