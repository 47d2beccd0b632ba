-- Tracking a table by name, excluding it, and switching the event triggers.

CREATE OR REPLACE FUNCTION undodb._require_whole_tree(tbl regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  top regclass := (SELECT relid FROM undodb._with_ancestors(tbl) ORDER BY distance DESC LIMIT 1);
BEGIN
  IF top <> tbl THEN
    PERFORM undodb._fail('42809', format('%s is part of %s, and a tree is tracked as a whole. Name %2$s instead.', tbl, top));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._set_agents_only(family oid[], wanted boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  tracked oid[] := ARRAY(SELECT member FROM unnest(family) member WHERE undodb._table_id(member) IS NOT NULL);
  ids uuid[] := ARRAY(SELECT undodb._table_id(member) FROM unnest(tracked) member);
BEGIN
  IF wanted THEN
    INSERT INTO undodb.agents_only SELECT unnest(ids) ON CONFLICT DO NOTHING;
  ELSE
    DELETE FROM undodb.agents_only WHERE table_id = ANY (ids);
  END IF;
  IF FOUND THEN
    PERFORM undodb._reattach(tracked);
    PERFORM undodb._note_gap(member) FROM unnest(tracked) member WHERE NOT wanted;
  END IF;
END $$;

-- With "agents_only" the table records only agent roles, the gate, and transactions that call begin_action.
CREATE OR REPLACE FUNCTION undodb.track(tbl regclass, agents_only boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off /* pinned settings */ AS $$
DECLARE
  obstacle text := undodb._why_untrackable(tbl);
  family oid[] := ARRAY(SELECT undodb._family(tbl));
BEGIN
  PERFORM undodb._require_operator('track a table');
  PERFORM undodb._require_table(tbl);
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._fail('42809', format('%s cannot be tracked: %s.', tbl, obstacle));
  END IF;
  PERFORM undodb._require_whole_tree(tbl) WHERE track.agents_only OR undodb._is_agents_only(tbl);
  PERFORM undodb._lock_for_triggers(ARRAY(SELECT relid FROM undodb._misfits(tbl, true, true)), 'SHARE ROW EXCLUSIVE');
  PERFORM undodb._refit(relid, mode) FROM undodb._misfits(tbl, true, true);
  -- Above a foreign partition, a parent gets no triggers to take the place of its exclusion.
  DELETE FROM undodb.exclusions WHERE table_id IN (SELECT undodb._exclusion(member) FROM unnest(family) member);
  DELETE FROM undodb.passed_over WHERE origin IN (SELECT undodb._origin(member) FROM unnest(family) member);
  PERFORM undodb._set_agents_only(family, track.agents_only IS TRUE);
  PERFORM undodb._forget_planned_layouts();
END $$;

CREATE OR REPLACE FUNCTION undodb.track(tbl regclass) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb.track(tbl, false)
$$;

CREATE OR REPLACE FUNCTION undodb.untrack(tbl regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  family oid[] := ARRAY(SELECT undodb._family(tbl));
BEGIN
  PERFORM undodb._require_operator('untrack a table');
  PERFORM undodb._require_table(tbl);
  PERFORM undodb._require_whole_tree(tbl);
  PERFORM undodb._lock_for_triggers(ARRAY(SELECT m FROM unnest(family) m WHERE undodb._table_id(m) IS NOT NULL), 'ACCESS EXCLUSIVE');
  PERFORM undodb._exclude(member) FROM unnest(family) member;
  PERFORM undodb._close_doors(name) FROM undodb.roles WHERE kind = 'agent';
  PERFORM undodb._forget_planned_layouts();
END $$;

CREATE OR REPLACE FUNCTION undodb._event_triggers_are_wanted() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT NOT EXISTS (SELECT FROM undodb.settings WHERE name = 'event_triggers' AND value = 'off')
$$;

-- Some providers want no event triggers during a major upgrade. Once off, they stay off through later installs.
CREATE OR REPLACE FUNCTION undodb.set_event_triggers(wanted boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  trigger_name name;
BEGIN
  PERFORM undodb._begin_installers_work('switch the event triggers');
  IF wanted IS NULL THEN
    PERFORM undodb._fail('22023', 'Pass true to switch the event triggers on, or false to switch them off.');
  END IF;
  -- Those that CREATE EXTENSION made cannot be dropped while they are its members.
  FOR trigger_name IN
    SELECT e.evtname FROM pg_event_trigger e JOIN pg_depend d ON (d.classid, d.objid) = (e.tableoid, e.oid)
    WHERE d.deptype = 'e' AND d.refobjid = (SELECT oid FROM pg_extension WHERE extname = 'undodb')
  LOOP
    PERFORM undodb._own_ddl(format('ALTER EXTENSION undodb DROP EVENT TRIGGER %I', trigger_name));
  END LOOP;
  IF wanted THEN
    DELETE FROM undodb.settings WHERE name = 'event_triggers';
    PERFORM undodb._create_event_triggers();
    IF NOT undodb._follows_ddl() THEN
      PERFORM undodb._fail('42501', format('%s, who installed undodb, may not create event triggers. That takes a superuser, or the '
                                           'provider''s admin role. Give it those rights, then try again.', undodb._installer()::regrole));
    END IF;
    PERFORM undodb._cover_all();
  ELSE
    INSERT INTO undodb.settings VALUES ('event_triggers', 'off') ON CONFLICT DO NOTHING;
    PERFORM undodb._drop_event_triggers();
    PERFORM undodb._note_catalog();
  END IF;
END $$;
