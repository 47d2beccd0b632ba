-- What undodb stores on a Citus cluster, besides the usual. Every node has these tables, and each has rows of its own.

-- The changes to this node's shards. One transaction can write through several connections to a node, so no index is
-- unique: the second connection would wait for the first.
CREATE TABLE IF NOT EXISTS undodb.shard_changes (
  action bigint NOT NULL,
  id bigint NOT NULL DEFAULT undodb._id_at(clock_timestamp()),
  transaction uuid NOT NULL,
  shape bigint NOT NULL,  -- stands for the layout, which only the coordinator knows
  rows int NOT NULL,
  op text NOT NULL,
  before text[] COLLATE "C",
  after text[] COLLATE "C",
  db_user text NOT NULL,
  statement text,
  missed text             -- in a row with no images: why there are none
);

-- The coordinator's list of the workers that keep history.
CREATE TABLE IF NOT EXISTS undodb.nodes (
  group_id int PRIMARY KEY,
  checked_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- Times in which some of a transaction's changes may be missing from the history.
CREATE TABLE IF NOT EXISTS undodb.node_gaps (
  since timestamptz NOT NULL,
  until timestamptz NOT NULL DEFAULT clock_timestamp(),
  reason text NOT NULL,
  PRIMARY KEY (since, until)
);

-- Foreign keys that are gone, and that may have cascaded into a table that did not record it. See cascades.sql.
CREATE TABLE IF NOT EXISTS undodb.former_cascades (
  shape bigint NOT NULL,
  until bigint NOT NULL,
  reason text NOT NULL
);

-- Even with IF NOT EXISTS, these would lock out the recorder.
DO $$
BEGIN
  IF to_regclass('undodb.shard_changes_action') IS NULL THEN
    CREATE INDEX shard_changes_action ON undodb.shard_changes (action);
    CREATE INDEX shard_changes_id ON undodb.shard_changes (id);
    ALTER TABLE undodb.shard_changes ALTER before SET STATISTICS 0, ALTER after SET STATISTICS 0, REPLICA IDENTITY FULL;
  END IF;
END $$;
