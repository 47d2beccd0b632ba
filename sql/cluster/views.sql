-- undodb.history, for the whole cluster. No condition on the view reaches the workers, so _history_of is the quick way.

CREATE OR REPLACE FUNCTION undodb._as_history(a undodb.actions, rows bigint) RETURNS undodb.history
LANGUAGE sql IMMUTABLE AS $$
  SELECT a.handle, a.transaction, a.task, a.actor, a.db_user, a.tier, a.statement, rows, a.created_at, a.undo_until, a.undoes,
         a.undone_by, a.approved_by, a.reasons,
         CASE WHEN a.undone_by IS NOT NULL THEN 'undone' WHEN a.left_by IS NOT NULL THEN 'partly_undone' ELSE 'in_effect' END,
         coalesce(a.role, a.db_user), a.end_user, a.application
$$;

CREATE OR REPLACE FUNCTION undodb._history_of(handles text[]) RETURNS SETOF undodb.history
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT h.* FROM undodb._cluster_actions(undodb._ids_under(handles)), undodb._as_history(action, rows) h
  WHERE h.handle = ANY (handles) OR h.transaction = ANY (handles)
$$;

CREATE OR REPLACE FUNCTION undodb._whole_history() RETURNS SETOF undodb.history
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT h.* FROM undodb._cluster_actions(NULL), undodb._as_history(action, rows) h
$$;

CREATE OR REPLACE VIEW undodb.history WITH (security_barrier) AS
SELECT * FROM undodb._whole_history() ORDER BY created_at DESC;
