-- The stored format. These tables are private: the views and functions in sql/ are the API.
-- Every table has a key, or a FOR ALL TABLES publication would block its updates. None has a foreign key,
-- which would cost every write a lookup and a lock.
-- No id comes from a sequence, because nextval in a trigger would change what the application's lastval() returns.

-- Handles are stored as the text that people pass, so that a lookup or a prefix search can use the index.
CREATE TABLE undodb.actions (
  id bigint NOT NULL DEFAULT uuid_hash_extended(gen_random_uuid(), 0),  -- see _action_id; order by created_at
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  undo_until timestamptz,
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),  -- means something only while the transaction runs
  overwritten bigint NOT NULL DEFAULT 0,           -- the transaction's running count toward max_rows
  handle text COLLATE "C" PRIMARY KEY DEFAULT gen_random_uuid(),
  transaction text COLLATE "C" NOT NULL,
  step int NOT NULL,
  is_open boolean NOT NULL DEFAULT true,           -- still takes its transaction's writes
  is_watched boolean NOT NULL,                     -- each write is tallied and checked
  is_guarded boolean NOT NULL DEFAULT false,       -- came through the wrapper
  is_confined boolean NOT NULL,                    -- made by an agent role
  is_provisional boolean NOT NULL DEFAULT false,   -- is judged when its call ends, not at each write
  is_undo boolean NOT NULL DEFAULT false,
  is_erased boolean NOT NULL DEFAULT false,
  actor text NOT NULL,
  db_user text NOT NULL,
  tier text NOT NULL DEFAULT 'reversible',
  statement text,
  reasons text[],                                  -- why it is irreversible
  effects jsonb,                                   -- table name -> [inserted, updated, deleted], if watched
  task text COLLATE "C",
  undoes text COLLATE "C",
  undone_by text COLLATE "C",
  approval text COLLATE "C",
  approved_by text,
  UNIQUE (transaction, step)
);
CREATE INDEX actions_created_at ON undodb.actions (created_at);

-- Row images, in a record's text form. For an update, before[i] became after[i].
CREATE TABLE undodb.changes (
  action bigint NOT NULL,
  id bigint NOT NULL,  -- in order of time, across all actions
  layout bigint NOT NULL,
  rows int NOT NULL,
  op text NOT NULL,
  before text[] COLLATE "C",
  after text[] COLLATE "C",
  detail jsonb,  -- for a truncate, the positions of the table's sequences; for a schema change, see sql/ddl/steps.sql
  PRIMARY KEY (action, id)
);

-- Nanoseconds. The count of this backend's inserts breaks ties on a clock that is coarse or was set back.
ALTER TABLE undodb.changes ALTER id SET DEFAULT
  (date_part('epoch', clock_timestamp()) * 1e9)::bigint + pg_stat_get_xact_tuples_inserted('undodb.changes'::regclass) % 1000;

-- ANALYZE would copy row values into pg_statistic, where forget cannot reach them.
ALTER TABLE undodb.changes ALTER before SET STATISTICS 0, ALTER after SET STATISTICS 0;

DO $$
BEGIN
  ALTER TABLE undodb.changes ALTER before SET COMPRESSION lz4, ALTER after SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
  NULL;  -- a server built without lz4 keeps its default
END $$;

-- The shape that a table had when images were written. Two rows may say the same: a unique index here
-- would make one writer wait for another.
CREATE TABLE undodb.layouts (
  id bigint PRIMARY KEY,
  signature text COLLATE "C" NOT NULL,
  table_id uuid NOT NULL,  -- also the first argument of the table's triggers
  table_name text NOT NULL,
  relid oid NOT NULL,
  origin text NOT NULL,    -- OIDs and column numbers hold only while this is unchanged
  columns jsonb NOT NULL,
  key_columns text[] NOT NULL
);
CREATE INDEX layouts_signature ON undodb.layouts (signature);
ALTER TABLE undodb.layouts ALTER id SET DEFAULT
  (date_part('epoch', clock_timestamp()) * 1e9)::bigint
  + (pg_backend_pid() + pg_stat_get_xact_tuples_inserted('undodb.layouts'::regclass)) % 1000;

-- When something happened to a table that neither its images nor the catalog can date.
CREATE TABLE undodb.milestones (
  table_id uuid NOT NULL,
  event text NOT NULL,    -- see sql/track/milestones.sql
  subject text NOT NULL,  -- a column's or a constraint's name, or empty
  moment bigint NOT NULL DEFAULT date_part('epoch', clock_timestamp()) * 1e9,  -- comparable with the ids of changes
  PRIMARY KEY (table_id, event, subject, moment)
);

-- The state in which an undo left each action below it: the ones that it undid, the ones that those had
-- undone, and so on.
CREATE TABLE undodb.reversals (
  undo text COLLATE "C" NOT NULL,
  action text COLLATE "C" NOT NULL,
  left_undone boolean NOT NULL,
  PRIMARY KEY (undo, action)
);

-- The schemas whose tables are tracked. NULL stands for every user schema.
CREATE TABLE undodb.scopes (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  schema_name text
);

CREATE TABLE undodb.exclusions (
  table_id uuid PRIMARY KEY,
  table_name text NOT NULL,
  origin text NOT NULL
);

CREATE TABLE undodb.settings (
  name text PRIMARY KEY,
  value text NOT NULL
);

CREATE TABLE undodb.roles (
  name text NOT NULL,
  kind text NOT NULL CHECK (kind IN ('operator', 'agent', 'exempt')),
  PRIMARY KEY (name, kind)
);

CREATE TABLE undodb.pauses (
  actor text PRIMARY KEY,
  paused_by text NOT NULL,
  paused_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

CREATE TABLE undodb.allowances (
  kind text NOT NULL CHECK (kind IN ('function', 'table', 'trigger')),
  name text NOT NULL,
  PRIMARY KEY (kind, name)
);

CREATE TABLE undodb.masks (
  table_id uuid NOT NULL,
  column_name text NOT NULL,
  column_number int NOT NULL,
  origin text NOT NULL,
  PRIMARY KEY (table_id, column_name)
);

CREATE TABLE undodb.approvals (
  id text COLLATE "C" PRIMARY KEY DEFAULT gen_random_uuid(),
  actor text NOT NULL,
  db_user text NOT NULL,
  digest bytea,            -- of the call
  call jsonb,              -- the exact statements and parameters
  redacted text NOT NULL,  -- the same with no literals
  table_names text[] NOT NULL,
  preview jsonb NOT NULL,
  status text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'approved', 'denied', 'used')),
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  expires_at timestamptz NOT NULL,
  decided_by text,
  decided_at timestamptz,
  reason text,
  used_by text COLLATE "C"
);
CREATE INDEX approvals_digest ON undodb.approvals (digest);
CREATE INDEX approvals_unused ON undodb.approvals (actor) WHERE status = 'approved';
ALTER TABLE undodb.approvals ALTER call SET STATISTICS 0, ALTER preview SET STATISTICS 0, ALTER reason SET STATISTICS 0;

-- An agent role's provisional actions. A row here keeps its transaction from committing.
CREATE TABLE undodb.unjudged (
  action text COLLATE "C" PRIMARY KEY
);

-- A process's sign of life, under which it works on tasks and tool calls. It has a row of its own, so that renewing it
-- never meets a lock or a snapshot of that work.
CREATE TABLE undodb.leases (
  id text COLLATE "C" PRIMARY KEY,
  db_user text NOT NULL,
  worker text,  -- a worker's name
  backend int,  -- the process's connection, unless a pooler hides it
  server_started_at timestamptz NOT NULL,
  seen_at timestamptz NOT NULL,
  expires_at timestamptz NOT NULL
);

CREATE TABLE undodb.task_runs (
  handle text COLLATE "C" PRIMARY KEY DEFAULT gen_random_uuid(),
  db_user text NOT NULL,
  key text COLLATE "C",
  attempt int NOT NULL,  -- a key starts afresh once its task has been rolled back
  actor text NOT NULL,
  goal text NOT NULL,
  is_staged boolean NOT NULL,
  verdict text CHECK (verdict IN ('kept', 'rolled_back')),
  reasons text[] NOT NULL DEFAULT '{}',
  lease text COLLATE "C",
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  ended_at timestamptz,  -- after the verdict, and after each step's rollback has been tried
  resolved_by text,
  UNIQUE (db_user, key, attempt)
);
CREATE INDEX task_runs_created_at ON undodb.task_runs (created_at);
CREATE INDEX task_runs_ended_at ON undodb.task_runs (ended_at);

-- A task's writes and tool calls, for its rollback and its replay. It also spares undodb.actions an index on task,
-- which every write of the application would pay for.
CREATE TABLE undodb.task_calls (
  task text COLLATE "C" NOT NULL,
  id bigint NOT NULL DEFAULT (date_part('epoch', clock_timestamp()) * 1e6)::bigint * 1000 + pg_backend_pid() % 1000,
  tool text,                     -- NULL for SQL
  digest text COLLATE "C",
  transaction text COLLATE "C",  -- NULL, as is action, if it changed nothing
  action text COLLATE "C",
  parent text COLLATE "C",       -- the tool call that made it
  key text COLLATE "C",          -- its idempotency key
  approval text COLLATE "C",     -- alone in its row: a call that no rollback reaches was about to run
  outcome jsonb,                 -- of SQL: its verdict and row count; NULL if it failed
  results jsonb,                 -- the rows that it returned, in a task with a key
  is_rolled_back boolean NOT NULL DEFAULT false,
  obstacle text,                 -- why that did not succeed; holds no row's values
  PRIMARY KEY (task, id)
);
ALTER TABLE undodb.task_calls ALTER results SET STATISTICS 0;

-- The journal of effects outside the database. See sql/tasks/effects.sql for the states.
CREATE TABLE undodb.tool_calls (
  handle text COLLATE "C" PRIMARY KEY,  -- its action's
  task text COLLATE "C",
  actor text NOT NULL,
  db_user text NOT NULL,
  tool text NOT NULL,
  -- Not jsonb, which would reorder keys and reject \u0000.
  args json NOT NULL,
  volatile_args json NOT NULL,
  saved json,
  result json,
  tier text NOT NULL CHECK (tier IN ('compensable', 'irreversible')),
  state text NOT NULL CHECK (state IN ('held', 'running', 'done', 'failed', 'unknown', 'cancelled', 'compensating', 'compensated')),
  was_held boolean NOT NULL,
  can_compensate boolean NOT NULL,
  is_uncertain boolean NOT NULL DEFAULT false,  -- an attempt may have gone through
  attempts int NOT NULL,
  error text,
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  due_at timestamptz,                           -- NULL when no worker has anything to do
  lease text COLLATE "C",
  undone_by text COLLATE "C",
  resolved_by text
);
CREATE INDEX tool_calls_due_at ON undodb.tool_calls (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX tool_calls_task ON undodb.tool_calls (task) WHERE task IS NOT NULL;
CREATE INDEX tool_calls_unsettled ON undodb.tool_calls (undone_by) WHERE state IN ('running', 'unknown', 'compensating');

CREATE TABLE undodb.idempotency_keys (
  db_user text NOT NULL,
  key text COLLATE "C" NOT NULL,
  digest text COLLATE "C" NOT NULL,
  outcome jsonb,
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  PRIMARY KEY (db_user, key)
);
CREATE INDEX idempotency_keys_created_at ON undodb.idempotency_keys (created_at);
