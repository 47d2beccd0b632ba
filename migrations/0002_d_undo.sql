-- Who was behind an action, and how much of it has been undone.

ALTER TABLE undodb.actions
  ADD left_by bigint,    -- if it is partly undone: the undo whose remainders are what is still in effect
  ADD role text,         -- NULL unless the session had switched role
  ADD end_user text,
  ADD application text;

-- The install makes it again, for one more setting.
DROP TRIGGER IF EXISTS forget_plans ON undodb.settings;

-- The row changes of an action that an undo left in effect. The columns are those of undodb.changes.
CREATE TABLE undodb.remainders (
  action bigint NOT NULL,
  left_by bigint NOT NULL,
  id bigint NOT NULL,  -- of the change that the images came from
  layout bigint NOT NULL,
  rows int NOT NULL,
  op text NOT NULL,
  before text[] COLLATE "C",
  after text[] COLLATE "C",
  PRIMARY KEY (action, left_by, id, layout, op)
);
CREATE INDEX remainders_left_by ON undodb.remainders (left_by);
ALTER TABLE undodb.remainders ALTER before SET STATISTICS 0, ALTER after SET STATISTICS 0;

CREATE TABLE undodb.remaining_schema_changes (
  action bigint NOT NULL,
  left_by bigint NOT NULL,
  id bigint NOT NULL,
  is_whole boolean NOT NULL,  -- nothing of it has been undone
  PRIMARY KEY (left_by, action, id)
);

-- A reversal now has the action's state on both sides of the undo.
ALTER TABLE undodb.reversals
  ADD left_by bigint,
  ADD was_undone boolean,
  ADD was_left_by bigint,
  ADD is_direct boolean;  -- false for an action that is reached through an earlier undo
UPDATE undodb.reversals r SET was_undone = NOT left_undone, is_direct = NOT EXISTS (
  SELECT FROM undodb.reversals below JOIN undodb.reversals through ON through.action = below.undo
  WHERE through.undo = r.undo AND below.action = r.action)
WHERE true;  -- for pg-safeupdate
ALTER TABLE undodb.reversals ALTER was_undone SET NOT NULL, ALTER is_direct SET NOT NULL;

CREATE TYPE undodb.column_kind AS ENUM ('plain', 'bookkeeping', 'counter');
COMMENT ON TYPE undodb.column_kind IS 'What a merge does with a column that was changed later.';

-- A column is known by its place in a layout, so that it is followed through renames and restores as images are.
CREATE TABLE undodb.column_kinds (
  layout bigint NOT NULL,
  place int NOT NULL,
  kind undodb.column_kind NOT NULL,
  PRIMARY KEY (layout, place)
);

-- Besides those kinds: "exact" must be as the action left it even if the action did not change it, and "kept" stays.
-- "guarded" stays too, and must be as the action left it.
CREATE TYPE undodb.column_rule AS ENUM ('plain', 'bookkeeping', 'counter', 'exact', 'kept', 'guarded');
COMMENT ON TYPE undodb.column_rule IS 'How one undo treats one column.';

CREATE TYPE undodb.span AS (
  actions bigint[],     -- taken whole
  remainders bigint[],  -- partly undone actions, of which only what remains is taken
  left_by bigint[],     -- for each of those, the undo that left it
  after_id bigint,
  before_id bigint,
  layouts bigint[]      -- NULL for all tables
);
COMMENT ON TYPE undodb.span IS 'A range of the log: the changes of some actions that lie between two ids.';

CREATE TYPE undodb.on_conflict AS ENUM ('fail', 'skip', 'merge', 'merge_or_skip', 'merge_by_column', 'cascade');

CREATE TYPE undodb.selection AS (
  table_id uuid,
  columns text[],  -- NULL for all
  row_key jsonb    -- NULL for all; values as the recorder prints them
);
COMMENT ON TYPE undodb.selection IS 'The one table, and perhaps its columns or one row, to which an undo keeps.';

CREATE TYPE undodb.plan AS (
  handles text[],              -- of the span's actions, since those have no index on their ids
  span undodb.span,
  undone_actions bigint[],     -- the ids of all the undo's actions, also while it works on a part of them
  selection undodb.selection,  -- its table_id is NULL for everything
  moment timestamptz,          -- for a rewind, which takes its actions whole, whatever has been undone of them
  on_conflict undodb.on_conflict,
  undo bigint,                 -- the action that the undo's own writes go to
  lock_mode text               -- the least table lock, once an attempt has shown that row locks will not do
);
COMMENT ON TYPE undodb.plan IS 'What an undo takes back, and how.';
