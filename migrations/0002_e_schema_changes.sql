-- Schema changes get typed columns, and what a running statement needs gets a table of its own.

CREATE TYPE undodb.object AS (class oid, id oid);
COMMENT ON TYPE undodb.object IS 'A row of a catalog: the catalog''s OID and its own.';

ALTER TABLE undodb.schema_changes
  ADD differences jsonb NOT NULL DEFAULT '[]',        -- {before, after} catalog items: see sql/catalog/items/
  ADD obstacles text[] NOT NULL DEFAULT '{}',         -- why it cannot be taken back
  ADD contents jsonb NOT NULL DEFAULT '[]',           -- what it left in new tables and columns: see sql/capture/ddl/contents.sql
  ADD unsaved text[] NOT NULL DEFAULT '{}',           -- the tables that could not be copied
  ADD switched_parents text[] NOT NULL DEFAULT '{}';  -- the tables that it put on row triggers, by giving them a child

ALTER TABLE undodb.remaining_schema_changes ADD differences jsonb;  -- those still in effect, or NULL for all

-- Format 1 also noted DDL that never entered the history, and had other names for an item's fields.
DELETE FROM undodb.saved_rows WHERE (action, schema_change) IN (SELECT action, id FROM undodb.schema_changes WHERE is_noted);
DELETE FROM undodb.schema_changes WHERE is_noted;
UPDATE undodb.schema_changes SET
  differences = (
    SELECT coalesce(jsonb_agg(d || (
      SELECT jsonb_object_agg(side, item - '{gist,root,root_oid,keeps_values}'::text[] || jsonb_strip_nulls(jsonb_build_object(
        'definition', item -> 'gist', 'object', item -> 'root', 'object_oid', item -> 'root_oid',
        'position', CASE WHEN side = 'before' THEN detail -> 'sequences_at' -> (item ->> 'name') END,
        'conversion', CASE WHEN side = 'before' AND item ->> 'kind' = 'column' AND d ? 'after' AND NOT d ? 'is_renamed'
                           THEN CASE WHEN detail -> 'altered' ? (item ->> 'own_name') THEN 'computed' ELSE 'kept' END END)))
      FROM jsonb_each(d - 'is_renamed') sides (side, item)) ORDER BY n), '[]')
    FROM jsonb_array_elements(detail -> 'differences') WITH ORDINALITY e (d, n)),
  obstacles = ARRAY(SELECT jsonb_array_elements_text(detail -> 'obstacles')
                    UNION ALL
                    SELECT 'its statement was cut off' WHERE detail ? 'open'),
  contents = coalesce(detail -> 'contents', '[]'),
  unsaved = ARRAY(SELECT jsonb_array_elements_text(detail -> 'unsaved')),
  switched_parents = ARRAY(SELECT jsonb_array_elements_text(detail -> 'switched_parents'))
WHERE detail IS NOT NULL;
ALTER TABLE undodb.schema_changes DROP detail, DROP is_noted;

-- What was there when a DDL statement began. A row lasts until the statement ends.
CREATE TABLE undodb.open_schema_changes (
  id bigint PRIMARY KEY,   -- which the schema change will have
  action bigint,           -- only for the gate's
  statements jsonb,        -- the tokens of each statement that it may be
  path name[],
  aspect text,             -- see undodb._relation_items
  objects undodb.object[],
  doomed oid[],            -- all that it may drop
  items jsonb,
  saved jsonb,             -- see undodb._save_tables
  retypes jsonb,           -- see sql/capture/ddl/retypes.sql
  snapshot text,           -- tells whether another transaction has ended meanwhile
  obstacles text[],
  opened_by xid            -- a CONCURRENTLY form writes in this transaction, and ends in another
);
ALTER TABLE undodb.open_schema_changes ALTER items SET STORAGE MAIN, ALTER items SET STATISTICS 0;

DO $$
BEGIN
  ALTER TABLE undodb.open_schema_changes ALTER items SET COMPRESSION lz4;
  ALTER TABLE undodb.schema_changes ALTER differences SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
  NULL;  -- a server built without lz4 keeps its default
END $$;

-- Without event triggers: the objects as undodb last saw them, so that status can report what has changed unseen.
CREATE TABLE undodb.known_objects (
  name text NOT NULL,
  seen bigint NOT NULL,  -- the newest row of a name counts, so that no migration waits for another here
  digest text,           -- NULL once it has been dropped
  version bigint,        -- of its catalog rows: while that holds, it need not be read again
  PRIMARY KEY (name, seen)
);
