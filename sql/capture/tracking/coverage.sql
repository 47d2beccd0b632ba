-- Which tables are meant to be tracked, and how. A partition or inheritance tree is tracked or excluded as a whole.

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
      WHEN NOT undodb._can_act_as_owner(rel) THEN format('it belongs to %s', c.relowner::regrole) || CASE
        WHEN undodb._is_providers(rel) THEN ', the provider''s role'
        WHEN (SELECT rolsuper FROM pg_roles WHERE oid = c.relowner) THEN ', a superuser; give it another owner, then run undodb install'
        ELSE format('; GRANT %s TO %s, then run undodb install', c.relowner::regrole, undodb._installer()::regrole) END
      WHEN NOT has_schema_privilege(undodb._installer(), n.oid, 'USAGE') THEN format(
        '%s may not use its schema; grant USAGE, then run undodb install', undodb._installer()::regrole)
      ELSE undodb._keeper_of_rows(rel) || ' keeps its rows where the recorder cannot see them'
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
      WHEN undodb._belongs_to_extension(rel) THEN 'it belongs to an extension; undodb track takes it on'
      ELSE (SELECT 'it would not take the recorder''s triggers: ' || error FROM undodb.passed_over WHERE origin = undodb._origin(rel))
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

-- Whether the table is in a partition tree whose root rightly has statement triggers. That takes no look at the
-- partitions, of which there may be thousands.
CREATE OR REPLACE FUNCTION undodb._has_settled_root(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  root oid := pg_partition_root(rel);
BEGIN
  RETURN root IS NOT NULL AND undodb._recording_mode(root, '{A,O,R,D}') IS NOT DISTINCT FROM 'statement'
     AND NOT EXISTS (SELECT FROM pg_foreign_table WHERE pg_partition_root(ftrelid) = root);
END $$;

-- How the table's tree is meant to be recorded: 'statement', 'row' or 'excluded'.
CREATE OR REPLACE FUNCTION undodb._tree_mode(rel oid, insist boolean DEFAULT false) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  family oid[];
BEGIN
  IF undodb._has_settled_root(rel) THEN
    RETURN 'statement';
  END IF;
  family := ARRAY(SELECT undodb._family(rel));
  IF NOT insist AND NOT undodb._is_wanted(family) THEN
    RETURN 'excluded';
  END IF;
  RETURN (SELECT CASE WHEN bool_or(relkind = 'f') OR (count(*) > 1 AND NOT bool_or(relkind = 'p')) THEN 'row' ELSE 'statement' END
          FROM pg_class WHERE oid = ANY (family));
END $$;

-- The first release gave a partitioned table no such triggers.
CREATE OR REPLACE FUNCTION undodb._lacks_move_watch(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN pg_relation_filenode(rel) IS NULL
     AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = rel AND tgfoid = 'undodb._watch_moves'::regproc);
END $$;

-- The mode that the table should change to, or NULL if its triggers fit. A parent has 'none' in a tree of row triggers.
-- Triggers that someone has switched off, and the other recorder's, count only for a repair.
CREATE OR REPLACE FUNCTION undodb._lacking_mode(rel oid, tree_mode text, repair boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  fitting text := (SELECT CASE WHEN tree_mode = 'row' AND relkind = 'p' THEN 'none' ELSE tree_mode END FROM pg_class WHERE oid = rel);
BEGIN
  RETURN CASE
    WHEN fitting IN ('none', 'excluded') AND undodb._table_id(rel) IS NULL THEN NULL
    WHEN undodb._recording_mode(rel, CASE WHEN repair THEN '{A}' ELSE '{A,O,R,D}' END::"char"[]) = fitting
         AND CASE WHEN repair THEN undodb._trigger_form(rel) = undodb._fitting_form(rel, fitting) AND NOT undodb._lacks_move_watch(rel)
                  ELSE NOT undodb._became_partition(rel) END THEN NULL
    WHEN undodb._why_untrackable(rel) IS NULL THEN fitting END;
END $$;

-- The table, and all that this transaction may have attached to it.
CREATE OR REPLACE FUNCTION undodb._with_new_partitions(rel oid) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF undodb._table_id(rel) IS NULL THEN
    RETURN ARRAY(SELECT undodb._with_partitions(rel));
  END IF;
  RETURN rel || ARRAY(SELECT undodb._with_partitions(inhrelid) FROM pg_inherits WHERE inhparent = rel AND age(xmin) <= 0);
END $$;

-- The tables of a tree whose triggers are not those that it calls for, parents first, each with the mode that it lacks.
CREATE OR REPLACE FUNCTION undodb._misfits(rel oid, repair boolean, insist boolean DEFAULT false)
RETURNS TABLE (relid oid, mode text) LANGUAGE plpgsql STABLE AS $$
DECLARE
  tree_mode text := undodb._tree_mode(rel, insist);
  members oid[] := CASE WHEN NOT repair AND undodb._has_settled_root(rel) THEN undodb._with_new_partitions(rel)
                        ELSE ARRAY(SELECT undodb._family(rel)) END;
BEGIN
  RETURN QUERY
  SELECT member, lacking FROM unnest(members) member, undodb._lacking_mode(member, tree_mode, repair) lacking
  WHERE lacking IS NOT NULL ORDER BY (SELECT relispartition FROM pg_class WHERE oid = member), member;
END $$;

CREATE OR REPLACE FUNCTION undodb._all_misfits() RETURNS TABLE (relid oid, mode text)
LANGUAGE sql STABLE AS $$
  SELECT * FROM (
    SELECT DISTINCT m.* FROM (SELECT oid FROM undodb._user_tables() t
                              WHERE relkind <> 'm' AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = t.oid) OFFSET 0) top,
                             undodb._misfits(top.oid, true) m) each_once
  ORDER BY (SELECT relispartition FROM pg_class WHERE oid = relid), relid
$$;
