-- Which tables are tracked. A partition or inheritance tree is tracked or excluded as a whole.

-- Why the table cannot have the recorder's triggers, or NULL if it can.
CREATE OR REPLACE FUNCTION undodb._why_untrackable(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT CASE
      WHEN c.relkind = 'f' THEN 'it is a foreign table'
      WHEN c.relkind = 'm' THEN 'it is a materialized view'
      WHEN c.relkind NOT IN ('r', 'p') THEN 'it is not a table'
      WHEN c.relpersistence = 't' THEN 'it is a temporary table'
      WHEN NOT undodb._is_user_schema(n.nspname) THEN 'it is a system table'
      WHEN NOT undodb._can_act_as_owner(rel) THEN format(
        'it belongs to %s; GRANT %1$s TO %s, then run undodb install', c.relowner::regrole, undodb._installer()::regrole)
      WHEN NOT has_schema_privilege(undodb._installer(), n.oid, 'USAGE') THEN format(
        '%s may not use its schema; grant USAGE, then run undodb install', undodb._installer()::regrole)
    END
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = rel);
END $$;

-- Why the table is left alone unless someone tracks it by name, or NULL if it is not.
CREATE OR REPLACE FUNCTION undodb._why_unwanted(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT CASE
      WHEN EXISTS (SELECT FROM undodb._with_ancestors(rel) WHERE undodb._exclusion(relid) IS NOT NULL)
        THEN 'it is excluded; undodb track takes it back'
      WHEN NOT EXISTS (SELECT FROM undodb.scopes WHERE coalesce(schema_name, n.nspname) = n.nspname)
        THEN format('its schema is not covered; run undodb install --schema %s', n.nspname)
      WHEN EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = rel AND deptype = 'e')
        THEN 'it belongs to an extension; undodb track takes it on'
    END
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = rel);
END $$;

-- Whether a tree is meant to be tracked. An exclusion at its top decides; otherwise any one table does.
CREATE OR REPLACE FUNCTION undodb._is_wanted(family oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN NOT undodb._is_excluded(family) AND EXISTS (
    SELECT FROM unnest(family) member
    WHERE undodb._table_id(member) IS NOT NULL OR coalesce(undodb._why_untrackable(member), undodb._why_unwanted(member)) IS NULL);
END $$;

CREATE OR REPLACE FUNCTION undodb._is_excluded(family oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM undodb.exclusions) AND EXISTS (
    SELECT FROM unnest(family) top
    WHERE NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = top)
      AND undodb._table_id(top) IS NULL AND undodb._exclusion(top) IS NOT NULL);
END $$;

-- The tables of a tree whose triggers are not those that it calls for, each with the mode that it should have:
-- 'statement', 'row', 'none' or 'excluded'. Triggers that someone has switched off count only for a repair.
CREATE OR REPLACE FUNCTION undodb._misfits(rel oid, repair boolean, insist boolean DEFAULT false)
RETURNS TABLE (relid oid, mode text) LANGUAGE plpgsql STABLE AS $$
DECLARE
  family oid[] := ARRAY(SELECT undodb._family(rel));
  firing "char"[] := CASE WHEN repair THEN '{A}' ELSE '{A,O,R,D}' END;
  tree_mode text;
BEGIN
  IF insist OR undodb._is_wanted(family) THEN
    SELECT CASE WHEN bool_or(relkind = 'f') OR (count(*) > 1 AND NOT bool_or(relkind = 'p')) THEN 'row' ELSE 'statement' END
    INTO tree_mode FROM pg_class WHERE oid = ANY (family);
  ELSE
    tree_mode := 'excluded';
  END IF;
  RETURN QUERY
  SELECT c.oid, fitting
  FROM pg_class c, LATERAL (SELECT CASE WHEN tree_mode = 'row' AND c.relkind = 'p' THEN 'none' ELSE tree_mode END) f (fitting)
  WHERE c.oid = ANY (family) AND CASE
    WHEN fitting IN ('none', 'excluded') AND undodb._table_id(c.oid) IS NULL THEN false
    WHEN undodb._recording_mode(c.oid, firing) = fitting THEN false
    ELSE undodb._why_untrackable(c.oid) IS NULL END
  ORDER BY c.relispartition, c.oid;
END $$;

-- The id is kept, so that old handles work again once the table is tracked again.
CREATE OR REPLACE FUNCTION undodb._exclude(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO undodb.exclusions
  VALUES (coalesce(undodb._table_id(rel), undodb._exclusion(rel), gen_random_uuid()), undodb._table_name(rel), undodb._origin(rel))
  ON CONFLICT DO NOTHING;
  PERFORM undodb._detach(rel);
END $$;

CREATE OR REPLACE FUNCTION undodb._refit(rel oid, mode text, is_restored boolean DEFAULT false) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  known_id uuid := coalesce(undodb._table_id(rel), undodb._exclusion(rel));
  id uuid := coalesce(known_id, gen_random_uuid());
  had_gap boolean := known_id IS NOT NULL AND NOT is_restored AND undodb._recording_mode(rel, '{A}') IS NULL;
BEGIN
  IF mode = 'excluded' THEN
    PERFORM undodb._exclude(rel);
  ELSIF mode = 'none' THEN
    PERFORM undodb._detach(rel);
  ELSE
    PERFORM undodb._attach(rel, mode, id);
    DELETE FROM undodb.exclusions WHERE table_id = id;
    PERFORM undodb._refresh(rel);
    PERFORM undodb._note_gap(rel) WHERE had_gap;
  END IF;
END $$;

-- Gives the table's tree the triggers that it is meant to have. Returns whether anything changed.
CREATE OR REPLACE FUNCTION undodb._cover_if_wanted(rel oid, repair boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._refit(relid, mode) FROM undodb._misfits(rel, repair);
  RETURN FOUND;
END $$;

-- Brings what is stored about a table up to date. Exclusions and masks know it by name and by OID: a rename
-- spoils one and a restore the other, so each is mended from its partner while that still holds.
CREATE OR REPLACE FUNCTION undodb._refresh(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  id uuid := undodb._table_id(rel);
BEGIN
  IF id IS NULL THEN
    id := undodb._exclusion(rel);
    UPDATE undodb.exclusions SET table_name = undodb._table_name(rel), origin = undodb._origin(rel)
    WHERE table_id = id AND (table_name, origin) <> (undodb._table_name(rel), undodb._origin(rel));
  ELSE
    -- Stored now, the layout is committed before the first write, whose plan can then keep it.
    PERFORM undodb._layout(rel, id);
    PERFORM undodb._note_unvalidated(rel);
  END IF;
  IF id IS NOT NULL AND EXISTS (SELECT FROM undodb.masks) THEN
    PERFORM undodb._store_masks(rel, id, undodb._masked_names(rel));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._cover_all() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  tops oid[] := ARRAY(SELECT oid FROM undodb._user_tables() t
                      WHERE relkind <> 'm' AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = t.oid));
  misfits oid[];
  modes text[];
BEGIN
  SELECT array_agg(relid), array_agg(mode) INTO misfits, modes
  FROM (SELECT DISTINCT m.* FROM unnest(tops) top, undodb._misfits(top, true) m ORDER BY relid) each_once;
  PERFORM undodb._lock_for_triggers(misfits, 'SHARE ROW EXCLUSIVE');
  PERFORM undodb._refit(relid, mode) FROM unnest(misfits, modes) m (relid, mode);
  PERFORM undodb._refresh(oid) FROM (SELECT oid FROM undodb._user_tables() WHERE relkind IN ('r', 'p') EXCEPT SELECT unnest(misfits)) rest;
END $$;
