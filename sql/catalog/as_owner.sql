-- Every query on a user's table runs as the table's owner. Even planning one can run the owner's code,
-- through an index expression, and so can reading an image back, through a domain's check.

CREATE OR REPLACE FUNCTION undodb._run(statement text, path text, has_rows boolean, first text[], second text[])
RETURNS TABLE (id bigint, value text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM pg_catalog.set_config('search_path', path, true);
  IF has_rows THEN
    RETURN QUERY EXECUTE statement USING first, second;
  ELSE
    EXECUTE statement USING first, second;
  END IF;
END $$;

-- Held cursors and deferred triggers run at commit, with the rights of whoever commits. This text changes
-- when code has added either.
CREATE OR REPLACE FUNCTION undodb._left_for_commit() RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT concat(
      ARRAY(SELECT (name, creation_time, statement) FROM pg_cursors WHERE is_holdable ORDER BY name),
      ARRAY(SELECT (locked, counts) FROM undodb._write_locked_tables() locked, undodb._write_counts(locked) counts
            WHERE counts <> '{0,0,0}' AND EXISTS (
              SELECT FROM pg_trigger WHERE tgrelid = locked AND tgdeferrable AND tgenabled <> 'D' AND undodb._is_user_trigger(oid))
            ORDER BY locked)));
END $$;

-- A deferred exclusion constraint evaluates its expressions again at commit. This is the command that does so
-- now for the tables that were written, and ends in their counts, so it changes with every further write.
CREATE OR REPLACE FUNCTION undodb._recheck_indexes_sql() RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT format('SET CONSTRAINTS %s IMMEDIATE -- ',
                  string_agg(format('%s.%I', c.connamespace::regnamespace, c.conname), ', ' ORDER BY c.oid))
           || string_agg(counts::text, '' ORDER BY c.oid)
    FROM undodb._write_locked_tables() locked JOIN pg_constraint c ON c.conrelid = locked AND c.contype = 'x' AND c.condeferrable
    JOIN pg_index i ON i.indexrelid = c.conindid AND (i.indexprs IS NOT NULL OR i.indpred IS NOT NULL),
    undodb._write_counts(locked) counts WHERE counts <> '{0,0,0}');
END $$;

-- DISCARD TEMP asks for no rights, so any code could put tables of its own in place of the installer's.
CREATE OR REPLACE FUNCTION undodb._work_table_ids() RETURNS oid[]
LANGUAGE sql AS $$
  SELECT ARRAY[to_regclass('pg_temp.undodb_targets'), to_regclass('pg_temp.undodb_rows'),
               to_regclass('pg_temp.undodb_conflicts'), to_regclass('pg_temp.undodb_links'),
               to_regclass('pg_temp.undodb_values')]::oid[]
$$;

-- Raises if the owner's code has left anything behind that would run with the rights of its caller.
CREATE OR REPLACE FUNCTION undodb._require_no_trap(left_before text, work_tables oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  -- A plain SET outlasts the call, and would choose which operators run from here on.
  IF pg_catalog.current_setting('search_path') OPERATOR(pg_catalog.<>) 'pg_catalog, pg_temp' THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = 'a function of the table changed the search path';
  ELSIF undodb._left_for_commit() <> left_before THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = 'a function of the table left work to be run at commit';
  ELSIF undodb._work_table_ids() <> work_tables THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = 'a function of the table discarded the temporary tables';
  END IF;
END $$;

-- The statement may use "first" and "second" as $1 and $2.
-- A function that another role owns lives for this one call. Its owner gets no chance to alter it, no dump
-- can restore it with wider grants, and it never stands in the way of DROP ROLE.
CREATE OR REPLACE FUNCTION undodb._as_role(role_name name, statement text, has_rows boolean, path text,
                                           first text[] DEFAULT NULL, second text[] DEFAULT NULL)
RETURNS TABLE (id bigint, value text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = on AS $$
DECLARE
  runner text;
  left_before text;
  work_tables oid[];
  recheck text;
BEGIN
  IF role_name = current_user THEN
    RETURN QUERY SELECT * FROM undodb._run(statement, path, has_rows, first, second);
    RETURN;
  END IF;

  -- Only a superuser can give a role a function in a schema where that role may create nothing.
  runner := format('%s.undodb_%s', CASE WHEN (SELECT rolsuper FROM pg_roles WHERE rolname = current_user)
                                        THEN 'undodb' ELSE 'pg_temp' END, replace(gen_random_uuid()::text, '-', ''));
  PERFORM undodb._own_ddl(format('CREATE FUNCTION %s(statement text, path text, has_rows boolean, first text[], second text[])
                  RETURNS TABLE (id bigint, value text) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %L;
                  REVOKE ALL ON FUNCTION %1$s FROM PUBLIC;
                  ALTER FUNCTION %1$s OWNER TO %3$I',
                 runner,
                 (SELECT prosrc FROM pg_proc WHERE oid = 'undodb._run(text, text, boolean, text[], text[])'::regprocedure),
                 role_name));
  left_before := undodb._left_for_commit();
  work_tables := undodb._work_table_ids();
  recheck := undodb._recheck_indexes_sql();
  RETURN QUERY EXECUTE format('SELECT * FROM %s($1, $2, $3, $4, $5)', runner) USING statement, path, has_rows, first, second;
  PERFORM undodb._require_no_trap(left_before, work_tables);
  IF undodb._recheck_indexes_sql() <> coalesce(recheck, '') THEN
    recheck := undodb._recheck_indexes_sql();
    EXECUTE format('SELECT FROM %s($1, $2, false, NULL, NULL)', runner) USING recheck, path;
    PERFORM undodb._require_no_trap(left_before, work_tables);
    IF undodb._recheck_indexes_sql() <> recheck THEN
      RAISE SQLSTATE 'UDX01' USING MESSAGE = 'an index of the table left work to be run at commit';
    END IF;
  END IF;
  PERFORM undodb._own_ddl(format('DROP FUNCTION %s', runner));
END $$;

CREATE OR REPLACE FUNCTION undodb._as_owner(rel oid, statement text, has_rows boolean DEFAULT true, path text DEFAULT NULL,
                                            first text[] DEFAULT NULL, second text[] DEFAULT NULL)
RETURNS TABLE (id bigint, value text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF (SELECT c.relrowsecurity AND c.relforcerowsecurity AND NOT (o.rolsuper OR o.rolbypassrls)
      FROM pg_class c JOIN pg_roles o ON o.oid = c.relowner WHERE c.oid = rel) AND has_rows THEN
    RAISE insufficient_privilege USING MESSAGE = format('row security hides rows of %s from its owner', rel::regclass);
  ELSIF undodb._outsiders_partition(rel) IS NOT NULL THEN
    RAISE insufficient_privilege USING MESSAGE = format('a partition of %s has another owner', rel::regclass);
  END IF;
  RETURN QUERY SELECT * FROM undodb._as_role((SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = rel), statement, has_rows,
                                             coalesce(path, undodb._search_path(rel)), first, second);
END $$;

CREATE OR REPLACE FUNCTION undodb._can_act_as_owner(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT pg_has_role(undodb._installer(), relowner, 'USAGE') FROM pg_class WHERE oid = rel);
END $$;

-- undodb's own ALTER TABLE commands announce themselves, so that the event trigger does not recurse.
CREATE OR REPLACE FUNCTION undodb._own_ddl(command text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  outer_state text := coalesce(current_setting('undodb.own_ddl', true), '');
BEGIN
  PERFORM set_config('undodb.own_ddl', 'on', true);
  EXECUTE command;
  PERFORM set_config('undodb.own_ddl', outer_state, true);
END $$;
