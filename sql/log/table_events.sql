-- When something happened to a table that neither its images nor the catalog can date. The events are:
--   gap          its writes may have gone unrecorded until then
--   not valid    a NOT VALID constraint was first seen
--   recomputed   a migration gave a column new values
--   missed       a transaction changed its rows, and the recorder could not keep them all
--   regrouped    rows joined or left it along with a partition or an inheritance child
--   erased       forget took out images that were written until then
--   upgraded     the history until then is of format 1, which lacks these events
--   purged       transactions that wrote until then are gone; kept for the whole database, under the nil id

CREATE OR REPLACE FUNCTION undodb._add_table_event(rel oid, what text, subject_name text DEFAULT '') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO undodb.table_events (table_id, event, subject, transaction)
  VALUES (undodb._table_id(rel), what, subject_name, undodb._transaction_handle())
  ON CONFLICT DO NOTHING;
END $$;

-- The last time, or NULL.
CREATE OR REPLACE FUNCTION undodb._last_table_event(rel oid, what text, subject_name text DEFAULT '') RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
  wanted uuid := undodb._table_id(rel);
BEGIN
  RETURN (SELECT max(moment) FROM undodb.table_events
          WHERE table_id = wanted AND event = what AND subject = subject_name COLLATE "default");
END $$;

CREATE OR REPLACE FUNCTION undodb._note_gap(rel oid) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._add_table_event(rel, 'gap')
$$;

-- The write goes through, although the history lacks some of what it did to the table.
CREATE OR REPLACE FUNCTION undodb._mark_missed(rel oid, reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._mark_irreversible(reason);
  PERFORM undodb._add_table_event(rel, 'missed') WHERE undodb._table_id(rel) IS NOT NULL;
END $$;

-- Whether the history holds every value that has been put in these columns since the actions wrote.
CREATE OR REPLACE FUNCTION undodb._is_recorded_since(span undodb.span, root oid, column_names text[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  first_change bigint;
  last_change bigint;
BEGIN
  SELECT min(id), max(id) INTO first_change, last_change FROM undodb._changes_in(span);
  RETURN undodb._is_recorded(root) AND NOT EXISTS (SELECT FROM undodb.roles WHERE kind = 'exempt') AND NOT EXISTS (
    SELECT FROM undodb._with_partitions(root) part
    WHERE undodb._is_agents_only(part) OR undodb._last_table_event(part, 'gap') > first_change OR NOT EXISTS (
      SELECT FROM undodb.layouts l WHERE l.table_id = (SELECT undodb._table_id(part)) AND CASE WHEN l.id < last_change THEN
        column_names <@ ARRAY(SELECT new ->> 'name' FROM undodb._column_pairs(l, part) WHERE old IS NOT NULL) END));
END $$;

CREATE OR REPLACE FUNCTION undodb._unvalidated_since(c pg_constraint) RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT undodb._last_table_event(c.conrelid, 'not valid', c.conname) WHERE NOT c.convalidated
$$;

CREATE OR REPLACE FUNCTION undodb._note_unvalidated(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._add_table_event(rel, 'not valid', c.conname) FROM pg_constraint c
  WHERE c.conrelid = rel AND CASE WHEN NOT c.convalidated THEN undodb._unvalidated_since(c) IS NULL END;
  -- No event trigger names the children that have got a copy.
  IF FOUND THEN
    PERFORM undodb._note_unvalidated(inhrelid) FROM pg_inherits WHERE inhparent = rel AND undodb._table_id(inhrelid) IS NOT NULL;
  END IF;
END $$;

-- A constraint that takes a dropped one's name may be stricter, so it does not take its age.
CREATE OR REPLACE FUNCTION undodb._after_constraint_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
  IF current_setting('undodb.own_ddl', true) IS DISTINCT FROM 'on' THEN
    DELETE FROM undodb.table_events USING pg_event_trigger_dropped_objects() d
    WHERE event = 'not valid' AND subject = d.address_names[3] AND table_id = CASE WHEN d.object_type = 'table constraint'
      THEN undodb._table_id(to_regclass(format('%I.%I', d.address_names[1], d.address_names[2]))) END;
  END IF;
EXCEPTION WHEN OTHERS THEN
  NULL;  -- the migration must not fail because undodb is there
END $$;
