-- The least that a recorder of undodb's kind can do: statement triggers, one insert for each write, and one row with
-- a handle for each transaction. It has no safeguard: it trusts a setting, keeps no layout, holds a whole statement
-- in memory, and lets an error of its own fail the write.

CREATE TABLE bare_actions (
  handle uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  id bigint NOT NULL DEFAULT txid_current(),
  created_at timestamptz NOT NULL DEFAULT now(),
  db_user name NOT NULL DEFAULT session_user
);
CREATE TABLE bare_changes (action bigint NOT NULL DEFAULT txid_current(), before text[], after text[]);
CREATE INDEX ON bare_changes (action);

CREATE FUNCTION bare_record() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  started text := current_setting('bare.started', true);
BEGIN
  IF started IS DISTINCT FROM 'yes' THEN
    INSERT INTO public.bare_actions DEFAULT VALUES RETURNING set_config('bare.started', 'yes', true) INTO started;
  END IF;
  IF TG_OP = 'UPDATE' THEN
    INSERT INTO public.bare_changes (before, after)
    VALUES (ARRAY(SELECT textin(record_out(o.*)) FROM old_rows o), ARRAY(SELECT textin(record_out(n.*)) FROM new_rows n));
  ELSE
    INSERT INTO public.bare_changes (after) VALUES (ARRAY(SELECT textin(record_out(n.*)) FROM new_rows n));
  END IF;
  RETURN NULL;
END $$;

CREATE FUNCTION bare_track(tracked regclass, exempt name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format(
    'CREATE TRIGGER bare_insert AFTER INSERT ON %1$s REFERENCING NEW TABLE AS new_rows
       %2$s EXECUTE FUNCTION bare_record();
     CREATE TRIGGER bare_update AFTER UPDATE ON %1$s REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
       %2$s EXECUTE FUNCTION bare_record()',
    tracked, 'WHEN (session_user <> ' || quote_literal(exempt) || ')');
END $$;
