-- What it takes to read a table as it was, and to find a row in the history.

ALTER TABLE undodb.table_events ADD transaction text COLLATE "C";  -- an event counts from its transaction's last write

-- Format 1 kept no trace of purging, of rows that came with a partition, or of which table an unrecorded write was to.
INSERT INTO undodb.table_events (table_id, event, subject) SELECT DISTINCT table_id, 'upgraded', '' FROM undodb.layouts;

-- The partitions and inheritance children that undodb has seen. One that was dropped stays until its drop is purged.
CREATE TABLE undodb.children (
  parent uuid NOT NULL,
  child uuid NOT NULL,
  origin text NOT NULL,  -- the child's, which is cheaper to compare than its id, and goes stale in a restore
  joined bigint NOT NULL DEFAULT date_part('epoch', clock_timestamp()) * 1e9,  -- comparable with the ids of changes
  PRIMARY KEY (parent, child)
);

-- Which actions touched the row with a key. The application's writes never fill it: see sql/read/row_index.sql.
CREATE TABLE undodb.row_index (
  key_hash bigint NOT NULL,
  action bigint NOT NULL,
  created_at timestamptz NOT NULL,  -- the action's, since undodb.actions has no index on its ids
  PRIMARY KEY (key_hash, action)
);
CREATE INDEX row_index_action ON undodb.row_index (action);
ALTER TABLE undodb.row_index ALTER key_hash SET STATISTICS 0, ALTER key_hash SET (n_distinct = -0.2);

-- Has one row, once anything has been indexed.
CREATE TABLE undodb.row_index_progress (
  is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
  indexed_until timestamptz NOT NULL DEFAULT '-infinity',  -- every action created before this is in the index
  longest_action interval NOT NULL DEFAULT '0',            -- of those, from an action's start to its last write
  settled_until timestamptz NOT NULL DEFAULT '-infinity',  -- every action created before this has committed, or never will
  pending_until timestamptz,                               -- becomes settled_until when all before pending_xid have ended
  pending_xid xid8
);

CREATE TYPE undodb.search_filter AS (
  actor text,
  tbl oid,
  handles text[],
  since timestamptz,
  until timestamptz,
  not_actors text[],
  column_name text,
  min_rows bigint,
  text text
);
COMMENT ON TYPE undodb.search_filter IS 'What a search of the history asks for. A NULL field passes everything.';

CREATE TYPE undodb.past AS (
  rel oid,
  actions bigint[],  -- those whose changes are taken back
  snapshot bigint,   -- the first batch of the saved rows that stand in for the table's present ones, or NULL
  columns text[]     -- those of today's columns that the table had at the moment
);
COMMENT ON TYPE undodb.past IS 'How to get from a table as it is to the table as it was at a moment.';
