-- The policy and the listed roles, kept in the plans of the queries that every transaction runs, since looking them
-- up costs more than storing a row. Pauses are not kept, so that an emergency stop never waits for a lock.
--
-- The _planned functions are declared immutable so that the planner calls them once. They give NULL where each
-- transaction must ask anew. Name them in the query itself: from inside an inlined function, a change that commits
-- while the query is being planned would go unnoticed.

-- Volatile, so that it sees all that has committed, and not only what the statement being planned can see.
CREATE OR REPLACE FUNCTION undodb._lasting_policy(setting text) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._keeps_one_snapshot() THEN
    RETURN NULL;
  ELSIF setting IN ('agent', 'exempt') THEN
    RETURN ARRAY(SELECT name FROM undodb.roles WHERE kind = setting);
  END IF;
  RETURN (SELECT coalesce(min(value), undodb._policy_default(setting)) FROM undodb.settings WHERE name = setting);
END $$;

CREATE OR REPLACE FUNCTION undodb._planned_agents() RETURNS name[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN undodb._lasting_policy('agent');
END $$;

CREATE OR REPLACE FUNCTION undodb._planned_exempt() RETURNS name[]
LANGUAGE plpgsql IMMUTABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN undodb._lasting_policy('exempt');
END $$;

CREATE OR REPLACE FUNCTION undodb._exempt_roles() RETURNS name[]
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN ARRAY(SELECT name FROM undodb.roles WHERE kind = 'exempt');
END $$;

CREATE OR REPLACE FUNCTION undodb._planned_undo_window() RETURNS interval
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN undodb._lasting_policy('undo_window');
END $$;

CREATE OR REPLACE FUNCTION undodb._planned_max_rows() RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN undodb._lasting_policy('max_rows');
END $$;

CREATE OR REPLACE FUNCTION undodb._planned_end_user_setting() RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN undodb._lasting_policy('end_user_setting');
END $$;

-- Makes every session plan again whatever calls the functions that the trigger's arguments name.
CREATE OR REPLACE FUNCTION undodb._forget_plans() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  -- Without the lock, the second of two at once would fail on the function's catalog row.
  EXECUTE format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', TG_RELID::regclass);
  PERFORM undodb._own_ddl(format('ALTER FUNCTION undodb.%I IMMUTABLE', planned)) FROM unnest(TG_ARGV) planned;
  RETURN NULL;
END $$;

DO $$
DECLARE
  command text;
BEGIN
  FOR command IN
    SELECT format('CREATE TRIGGER forget_plans BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %1$s
                   EXECUTE FUNCTION undodb._forget_plans(%2$s);
                   ALTER TABLE %1$s ENABLE ALWAYS TRIGGER forget_plans', source, planned)
    FROM (VALUES ('undodb.roles'::regclass, '_planned_agents, _planned_exempt'),
                 ('undodb.settings', '_planned_undo_window, _planned_max_rows, _planned_end_user_setting')) kept (source, planned)
    WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = source AND tgname = 'forget_plans')
  LOOP
    EXECUTE command;
  END LOOP;
END $$;
