-- Large values that an update left as they were. Each is stored once, and the images refer to it.
-- Two rows may hold the same value: a unique index on the digest would make one writer wait for another.
CREATE TABLE undodb.large_values (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  action bigint,  -- the action that stored it, until that is purged or erased
  digest bytea NOT NULL,
  value text COLLATE "C" NOT NULL
);
CREATE INDEX large_values_digest ON undodb.large_values (digest);
CREATE INDEX large_values_handed_on ON undodb.large_values (id) WHERE action IS NULL;
ALTER TABLE undodb.large_values ALTER digest SET STATISTICS 0, ALTER value SET STATISTICS 0;

DO $$
BEGIN
  ALTER TABLE undodb.large_values ALTER value SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
  NULL;  -- a server built without lz4 keeps its default
END $$;

-- The later actions that refer to one. The foreign key fails a purge whose snapshot is too old to show one of them.
CREATE TABLE undodb.large_value_reuses (
  value uuid NOT NULL REFERENCES undodb.large_values ON DELETE CASCADE,
  action bigint NOT NULL,
  PRIMARY KEY (value, action)
);

ALTER TABLE undodb.changes ADD large_values uuid[];  -- NULL if the images are whole
ALTER TABLE undodb.changes ALTER large_values SET STATISTICS 0;
