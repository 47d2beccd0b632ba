-- Which tables are tracked. A partition or inheritance tree is tracked or excluded as a whole.

CREATE OR REPLACE FUNCTION undodb._user_tables() RETURNS SETOF pg_class
LANGUAGE sql STABLE AS $$
  SELECT c.* FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.relkind IN ('r', 'p', 'f', 'm') AND undodb._is_user_schema(n.nspname)
$$;

CREATE OR REPLACE FUNCTION undodb._exclusion(rel oid) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT table_id FROM undodb.exclusions WHERE origin = undodb._origin(rel) OR table_name = undodb._table_name(rel)
          ORDER BY origin = undodb._origin(rel) DESC LIMIT 1);
END $$;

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

-- Gives each table of a tree the triggers that the tree's shape calls for. Triggers that someone has
-- switched off stay off unless "repair" is set. Returns whether anything changed.
CREATE OR REPLACE FUNCTION undodb._cover(rel oid, repair boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  family oid[] := ARRAY(SELECT undodb._family(rel));
  mode text := (SELECT CASE WHEN bool_or(relkind = 'f') OR (count(*) > 1 AND NOT bool_or(relkind = 'p'))
                            THEN 'row' ELSE 'statement' END FROM pg_class WHERE oid = ANY (family));
  member record;
  changed boolean := false;
BEGIN
  FOR member IN
    SELECT oid, relkind FROM pg_class
    WHERE oid = ANY (family) AND undodb._why_untrackable(oid) IS NULL
      AND undodb._recording_mode(oid, CASE WHEN repair THEN '{A}' ELSE '{A,O,R,D}' END::"char"[]) IS DISTINCT FROM mode
    ORDER BY relispartition, oid
  LOOP
    IF mode = 'row' AND member.relkind = 'p' THEN
      PERFORM undodb._detach(member.oid);
    ELSE
      PERFORM undodb._attach(member.oid, mode,
                             coalesce(undodb._table_id(member.oid), undodb._exclusion(member.oid), gen_random_uuid()));
      DELETE FROM undodb.exclusions WHERE table_id = undodb._table_id(member.oid);
      changed := true;
    END IF;
  END LOOP;
  RETURN changed;
END $$;

-- Covers the table's tree if it is meant to be tracked.
CREATE OR REPLACE FUNCTION undodb._cover_if_wanted(rel oid, repair boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM undodb._with_ancestors(rel) WHERE undodb._table_id(relid) IS NOT NULL)
     OR coalesce(undodb._why_untrackable(rel), undodb._why_unwanted(rel)) IS NULL THEN
    RETURN undodb._cover(rel, repair);
  END IF;
  RETURN false;
END $$;

-- Exclusions and masks know a table by name and by OID. A rename spoils one and a restore the other, so
-- each is mended from its partner while that still holds.
CREATE OR REPLACE FUNCTION undodb._refresh_names(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  UPDATE undodb.exclusions SET table_name = undodb._table_name(rel), origin = undodb._origin(rel)
  WHERE table_id = undodb._exclusion(rel) AND (table_name, origin) <> (undodb._table_name(rel), undodb._origin(rel));
  INSERT INTO undodb.masks AS m
  SELECT DISTINCT old.table_id, a.attname, a.attnum, undodb._origin(rel)
  FROM undodb.masks old JOIN pg_attribute a ON a.attrelid = rel AND NOT a.attisdropped
   AND (a.attname = old.column_name OR (old.origin = undodb._origin(rel) AND a.attnum = old.column_number))
  WHERE old.table_id = undodb._table_id(rel) AND (a.attname <> old.column_name OR old.origin <> undodb._origin(rel))
  ON CONFLICT (table_id, column_name) DO UPDATE SET column_number = EXCLUDED.column_number, origin = EXCLUDED.origin;
END $$;

CREATE OR REPLACE FUNCTION undodb._cover_all() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  rel oid;
BEGIN
  FOR rel IN SELECT oid FROM undodb._user_tables() WHERE relkind IN ('r', 'p') ORDER BY oid LOOP
    IF NOT (SELECT relispartition FROM pg_class WHERE oid = rel) THEN
      PERFORM undodb._cover_if_wanted(rel, true);
    END IF;
    PERFORM undodb._refresh_names(rel);
    -- Stored now, the layout is committed before the first write, whose plan can then keep it.
    PERFORM undodb._layout(rel, table_id) FROM undodb._table_id(rel) table_id WHERE table_id IS NOT NULL;
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION undodb.track(tbl regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  obstacle text := undodb._why_untrackable(tbl);
BEGIN
  PERFORM undodb._require_operator('track a table');
  IF obstacle IS NOT NULL THEN
    PERFORM undodb._fail('42809', format('%s cannot be tracked: %s.', tbl, obstacle));
  END IF;
  PERFORM undodb._cover(tbl, true);
  PERFORM undodb._forget_planned_layouts();
END $$;

CREATE OR REPLACE FUNCTION undodb.untrack(tbl regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  member oid;
BEGIN
  PERFORM undodb._require_operator('untrack a table');
  IF NOT EXISTS (SELECT FROM undodb._user_tables() WHERE oid = tbl) THEN
    PERFORM undodb._fail('42809', format('%s is not one of the application''s tables. Name a table.', tbl));
  ELSIF (SELECT relispartition FROM pg_class WHERE oid = tbl) THEN
    PERFORM undodb._fail('42809', format('%s is a partition, and a tree is tracked as a whole. Name %s instead.',
                                         tbl, pg_partition_root(tbl)));
  END IF;
  FOR member IN SELECT undodb._family(tbl) LOOP
    -- The id is kept, so that old handles work again once the table is tracked again.
    INSERT INTO undodb.exclusions
    VALUES (coalesce(undodb._table_id(member), undodb._exclusion(member), gen_random_uuid()),
            undodb._table_name(member), undodb._origin(member))
    ON CONFLICT DO NOTHING;
    PERFORM undodb._detach(member);
    PERFORM undodb._revoke_writes(name, member) FROM undodb.roles
    WHERE kind = 'agent' AND NOT undodb._is_allowed_table(member);
  END LOOP;
  PERFORM undodb._forget_planned_layouts();
END $$;
