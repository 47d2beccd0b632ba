-- Which table is which, and whether it is recorded. The arguments of a table's triggers hold its id and its search
-- path, so both survive a rename and a restore, and vanish with the table.

-- The C recorder's trigger function, or 0 in a database that does not use it.
CREATE OR REPLACE FUNCTION undodb._native_recorder() RETURNS oid
LANGUAGE sql STABLE AS $$
  SELECT coalesce(to_regproc('undodb._record_natively')::oid, 0::oid)
$$;

CREATE OR REPLACE FUNCTION undodb._recorders() RETURNS oid[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY['undodb._record_insert'::regproc, 'undodb._record_update'::regproc, 'undodb._record_delete'::regproc,
               'undodb._record_row'::regproc, 'undodb._record_truncate'::regproc, 'undodb._watch_moves'::regproc,
               undodb._native_recorder()]::oid[]
$$;

CREATE OR REPLACE FUNCTION undodb._trigger_id(arguments bytea) RETURNS uuid
LANGUAGE sql IMMUTABLE AS $$
  SELECT encode(substr(arguments, 1, 36), 'escape')::uuid
$$;

CREATE OR REPLACE FUNCTION undodb._trigger_arguments(rel oid) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT tgargs FROM pg_trigger WHERE tgrelid = rel AND tgfoid = ANY (undodb._recorders()) LIMIT 1);
END $$;

-- NULL if the table is not tracked.
CREATE OR REPLACE FUNCTION undodb._table_id(rel oid) RETURNS uuid
LANGUAGE sql STABLE AS $$
  SELECT undodb._trigger_id(undodb._trigger_arguments(rel))
$$;

-- The path that this session started with. Reading pg_settings is far slower.
CREATE OR REPLACE FUNCTION undodb._starting_path() RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN pg_catalog.set_config('search_path', NULL, true);
END $$;

-- The path that a session of the table's owner would start with. The present session's counts only if it
-- could act as that owner anyway, since a client chooses its own when it connects.
CREATE OR REPLACE FUNCTION undodb._owners_path(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT concat_ws(', ', 'pg_catalog',
      (SELECT nullif(substr(entry, length('search_path=') + 1), '') FROM pg_db_role_setting, unnest(setconfig) entry
       WHERE setrole IN (relowner, 0) AND setdatabase IN ((SELECT oid FROM pg_database WHERE datname = current_database()), 0)
         AND starts_with(entry, 'search_path=')
       ORDER BY setrole DESC, setdatabase DESC LIMIT 1),
      CASE WHEN pg_has_role(session_user, relowner, 'MEMBER')
           THEN nullif(undodb._starting_path(), '') ELSE '"$user"' END,
      relnamespace::regnamespace, 'public', 'pg_temp')
    FROM pg_class WHERE oid = rel);
END $$;

-- The path under which the table's own functions run during an undo: the one stored with its triggers, if it has any.
CREATE OR REPLACE FUNCTION undodb._search_path(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  arguments bytea := undodb._trigger_arguments(rel);
BEGIN
  IF arguments IS NULL THEN
    RETURN undodb._owners_path(rel);
  END IF;
  RETURN convert_from(substr(arguments, 38, length(arguments) - 38), getdatabaseencoding());
END $$;

-- 'statement' or 'row' if a full set of triggers is there and firing, else NULL.
CREATE OR REPLACE FUNCTION undodb._recording_mode(rel oid, firing "char"[] DEFAULT '{A,O}') RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT CASE array_agg(split_part(tgname, '_', 2) ORDER BY tgname)
                   WHEN '{delete,insert,truncate,update}' THEN 'statement'
                   WHEN '{delete,insert,truncate,update,watch,watch}' THEN 'statement'
                   WHEN '{end,row,truncate}' THEN 'statement'
                   WHEN '{row,truncate}' THEN 'row' END
          FROM pg_trigger WHERE tgrelid = rel AND tgfoid = ANY (undodb._recorders()) AND tgenabled = ANY (firing));
END $$;

-- How the triggers are made: 'sql', or the C recorder's 'native statements' or 'native rows'. The last gathers a
-- statement's rows one by one, and stores them when it ends.
CREATE OR REPLACE FUNCTION undodb._trigger_form(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF undodb._native_recorder() = 0 THEN
    RETURN 'sql';
  END IF;
  RETURN (SELECT CASE count(*) WHEN 0 THEN 'sql' WHEN 3 THEN 'native statements' ELSE 'native rows' END
          FROM pg_trigger WHERE tgrelid = rel AND tgfoid = undodb._native_recorder());
END $$;

-- Row triggers cannot tell whether a write came through the parent, which records it too. So they stand aside.
CREATE OR REPLACE FUNCTION undodb._became_partition(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN pg_partition_root(rel) IS NULL THEN false ELSE undodb._trigger_form(rel) = 'native rows' END
$$;

-- Whether every write to the table's rows meets the recorder, through whichever parent it comes.
CREATE OR REPLACE FUNCTION undodb._is_recorded(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN CASE undodb._recording_mode(rel)
    -- A partitioned parent's triggers would record the same rows again.
    WHEN 'row' THEN NOT EXISTS (
      SELECT FROM undodb._with_ancestors(rel) JOIN pg_class c ON c.oid = relid
      WHERE CASE WHEN c.relkind = 'p' THEN undodb._recording_mode(relid) = 'statement' END)
    WHEN 'statement' THEN NOT undodb._became_partition(rel) AND NOT EXISTS (
      SELECT FROM undodb._with_ancestors(rel)
      WHERE undodb._recording_mode(relid) IS DISTINCT FROM 'statement' OR undodb._has_lasting_children(relid))
    -- Above a foreign partition only the leaves have triggers.
    ELSE (SELECT relkind = 'p' FROM pg_class WHERE oid = rel) AND coalesce((
      SELECT bool_and(undodb._recording_mode(c.oid) IS NOT DISTINCT FROM 'row')
      FROM undodb._with_partitions(rel) part JOIN pg_class c ON c.oid = part WHERE c.relkind = 'r'), false)
  END;
END $$;

-- Whether the application's own writes to the table, or through one of its parents, are left unrecorded on purpose.
CREATE OR REPLACE FUNCTION undodb._is_agents_only(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM undodb.agents_only) THEN
    RETURN false;
  END IF;
  RETURN EXISTS (SELECT FROM undodb.agents_only WHERE table_id = ANY (ARRAY(
    SELECT undodb._table_id(relid) FROM undodb._with_ancestors(rel))));
END $$;

-- The table that an id names today, or NULL. The OID is tried first, which spares a scan and tells a table
-- from a copy that was restored beside it.
CREATE OR REPLACE FUNCTION undodb._find_table(table_id uuid, last_known oid DEFAULT NULL) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF undodb._table_id(last_known) = table_id THEN
    RETURN last_known;
  END IF;
  RETURN (SELECT min(tgrelid) FROM pg_trigger
          WHERE tgfoid = 'undodb._record_truncate'::regproc AND substr(tgargs, 1, 36) = table_id::text::bytea
          HAVING count(*) = 1);
END $$;

-- The table through which a partition's rows are undone: the highest one that records them.
CREATE OR REPLACE FUNCTION undodb._partition_root(rel oid) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = rel) THEN
    RETURN (SELECT oid FROM pg_class WHERE oid = rel);
  END IF;
  RETURN (SELECT a.relid FROM undodb._with_ancestors(rel) a JOIN pg_class c ON c.oid = a.relid
          WHERE a.distance = 0 OR (c.relkind = 'p' AND undodb._table_id(a.relid) IS NOT NULL)
          ORDER BY a.distance DESC LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION undodb._exclusion(rel oid) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM undodb.exclusions) THEN
    RETURN NULL;
  END IF;
  RETURN coalesce((SELECT table_id FROM undodb.exclusions WHERE origin = (SELECT undodb._origin(rel)) LIMIT 1),
                  (SELECT table_id FROM undodb.exclusions WHERE table_name = (SELECT undodb._table_name(rel)) LIMIT 1));
END $$;

CREATE OR REPLACE FUNCTION undodb._user_tables() RETURNS SETOF pg_class
LANGUAGE sql STABLE AS $$
  SELECT c.* FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.relkind IN ('r', 'p', 'f', 'm') AND undodb._is_user_schema(n.nspname)
$$;

CREATE OR REPLACE FUNCTION undodb._require_table(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM undodb._user_tables() WHERE oid = rel) THEN
    PERFORM undodb._fail('42809', format('%s is not one of the application''s tables. Name a table.', coalesce(rel::regclass::text, 'NULL')));
  END IF;
END $$;

-- A transition table shows an inheritance child's rows cut down to the parent's columns.
CREATE OR REPLACE FUNCTION undodb._has_children(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_class WHERE oid = rel AND relkind = 'r') AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = rel)
$$;

-- A temporary child is never tracked, and must not keep its parent's own rows from being undone.
CREATE OR REPLACE FUNCTION undodb._has_lasting_children(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_class WHERE oid = rel AND relkind = 'r') AND EXISTS (
    SELECT FROM pg_inherits WHERE inhparent = rel AND (SELECT relpersistence <> 't' FROM pg_class WHERE oid = inhrelid))
$$;
