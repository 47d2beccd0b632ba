-- What the console shows beyond the public views.

CREATE OR REPLACE FUNCTION undodb._shown_pauses() RETURNS SETOF undodb.pauses
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT * FROM undodb.pauses WHERE undodb._caller_may_see(actor)
$$;

CREATE OR REPLACE FUNCTION undodb._shown_troubles() RETURNS text[]
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT ARRAY(SELECT handle FROM undodb._troubled_effects() WHERE undodb._caller_may_see(db_user))
$$;

-- Those of these tool calls that an undo would refuse, with the reason.
CREATE OR REPLACE FUNCTION undodb._final_calls(handles text[]) RETURNS TABLE (handle text, reason text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT c.handle, reason FROM undodb.tool_calls c, undodb._why_not_compensable(c) reason
  WHERE c.handle = ANY (handles) AND undodb._caller_may_see(c.db_user) AND NOT undodb._is_unsent(c) AND reason IS NOT NULL
$$;

-- What undodb.status() says of one table. NULL if it is recorded, or has been dropped.
CREATE OR REPLACE FUNCTION undodb._why_not_recorded(rel oid) RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT undodb._why_unprotected(oid) FROM pg_class WHERE oid = rel AND NOT undodb._is_recorded(oid)
$$;

-- The undos that last left some of these actions partly undone.
CREATE OR REPLACE FUNCTION undodb._partial_undos(handles text[]) RETURNS text[]
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT ARRAY(
    SELECT undo.handle
    FROM (SELECT left_by, max(created_at) AS since FROM undodb.reachable_actions
          WHERE handle = ANY (handles) AND left_by IS NOT NULL GROUP BY left_by) a,
         LATERAL (SELECT handle FROM undodb.reachable_actions WHERE id = a.left_by AND created_at >= a.since
                  ORDER BY created_at LIMIT 1) undo)
$$;
