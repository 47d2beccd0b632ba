-- The public views. Each caller sees their own rows, and an operator sees all.

-- Newest first. The barrier hides the index from a caller's ORDER BY, but not the order that rows come in.
CREATE OR REPLACE VIEW undodb.history WITH (security_barrier) AS
SELECT a.handle, a.transaction, a.task, a.actor, a.db_user, a.tier, a.statement,
       (SELECT coalesce(sum(c.rows), 0) FROM undodb.all_changes c WHERE c.action = a.id) AS rows,
       a.created_at, a.undo_until, a.undoes, a.undone_by, a.approved_by, a.reasons,
       CASE WHEN a.undone_by IS NOT NULL THEN 'undone' WHEN a.left_by IS NOT NULL THEN 'partly_undone' ELSE 'in_effect' END AS state,
       coalesce(a.role, a.db_user) AS role, a.end_user, a.application
FROM undodb.reachable_actions a
WHERE a.is_undo OR a.tier <> 'reversible' OR EXISTS (SELECT FROM undodb.all_changes c WHERE c.action = a.id)
ORDER BY a.created_at DESC;

-- The history of some actions or transactions. On a cluster, this spares reading the whole view.
CREATE OR REPLACE FUNCTION undodb._history_of(handles text[]) RETURNS SETOF undodb.history
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.history WHERE handle OPERATOR(pg_catalog.=) ANY (handles) OR transaction OPERATOR(pg_catalog.=) ANY (handles)
$$;

CREATE OR REPLACE VIEW undodb.requests WITH (security_barrier) AS
SELECT r.id, undodb._request_status(r.status, r.expires_at) AS status, r.actor, r.db_user,
       shown.statement, shown.parameters,
       ARRAY(SELECT jsonb_array_elements_text(r.preview -> 'reasons')) AS reasons, shown.preview,
       r.created_at, r.expires_at, r.decided_by, r.decided_at, r.reason, r.used_by
FROM undodb.approvals r, undodb._shown_request(r.id) shown
WHERE (SELECT undodb._caller_is_operator()) OR (r.db_user = session_user::text COLLATE "default" AND NOT (SELECT undodb._serves_end_user()));

CREATE OR REPLACE VIEW undodb.effects WITH (security_barrier) AS
SELECT c.handle, c.task, c.actor, c.db_user, c.tool, undodb._all_args(c.args, c.volatile_args) AS args, c.tier, c.state,
       c.result, c.error, c.attempts, c.created_at, c.due_at, c.undone_by, c.resolved_by
FROM undodb.tool_calls c
WHERE (SELECT undodb._caller_is_operator()) OR (c.db_user = session_user::text COLLATE "default" AND NOT (SELECT undodb._serves_end_user()));

-- Newest first, as undodb.history is.
CREATE OR REPLACE VIEW undodb.tasks WITH (security_barrier) AS
SELECT t.handle, t.key, t.goal, t.actor, t.db_user, (undodb._task_progress(t.handle)).state, t.is_staged AS staged, t.reasons,
       (undodb._task_progress(t.handle)).remaining, undodb._shown_task_actions(t.handle) AS actions, t.created_at, t.ended_at,
       t.resolved_by, t.review_until, t.reviewed_by
FROM undodb.task_runs t
WHERE (SELECT undodb._caller_is_operator()) OR (t.db_user = session_user::text COLLATE "default" AND NOT (SELECT undodb._serves_end_user()))
ORDER BY t.created_at DESC;
