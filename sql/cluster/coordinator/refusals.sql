-- What does not work on a cluster, and says so.

-- No snapshot spans the nodes, so the tables and their history cannot be read as of one moment.
CREATE OR REPLACE FUNCTION undodb._plan_past(rel oid, moment timestamptz) RETURNS undodb.past
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF undodb._has_shard_history(rel) THEN
    PERFORM undodb._fail('0A000', format('Citus keeps %s in shards, which as_of cannot read. undodb.row_versions gives one row''s past.', rel::regclass));
  END IF;
  RETURN undodb._core_plan_past(rel, moment);
END $$;

CREATE OR REPLACE FUNCTION undodb._has_shard_history(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT undodb._is_sharded(rel) OR undodb._find_actions(NULL, NULL, NULL, undodb._shapes_of_tables(ARRAY[rel]), most => 1) <> '{}'
$$;

CREATE OR REPLACE FUNCTION undodb._rewound_tables(rel oid) RETURNS TABLE (relid oid, is_tracked boolean)
LANGUAGE plpgsql STABLE AS $$
BEGIN
  PERFORM undodb._fail('0A000', format('Citus keeps %s in shards, which cannot be rewound. Use undo_since, or rewind a plain table.', t.relid::regclass))
  FROM undodb._core_rewound_tables(rel) t WHERE t.is_tracked AND undodb._has_shard_history(t.relid);
  RETURN QUERY SELECT * FROM undodb._core_rewound_tables(rel);
END $$;

-- These rest on settings that only the coordinator has.
CREATE OR REPLACE FUNCTION undodb._require_cluster_settings() RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._fail('0A000', format('%s on a Citus cluster. %s', what, advice)) FROM (
    SELECT 'Agent roles cannot be confined', format('Leave %I an ordinary role, and send its statements through the gate.', name)
    FROM undodb.roles WHERE kind = 'agent'
    UNION ALL
    SELECT 'No role can be exempt', format('Leave %I an ordinary role, or untrack its tables.', name) FROM undodb.roles WHERE kind = 'exempt'
    UNION ALL
    SELECT 'A table cannot record only agents', 'Track it for everyone.' FROM undodb.agents_only
    UNION ALL
    SELECT 'max_history_size does not work', 'Leave it off, and shorten the retention.' FROM undodb.settings
    WHERE name = 'max_history_size' AND value <> 'off'
  ) unsupported (what, advice)
$$;

CREATE OR REPLACE FUNCTION undodb._check_cluster_settings() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._require_cluster_settings();
  RETURN NULL;
END $$;

DO $$
DECLARE
  rel regclass;
BEGIN
  FOREACH rel IN ARRAY '{undodb.roles, undodb.agents_only, undodb.settings}'::regclass[] LOOP
    CONTINUE WHEN EXISTS (SELECT FROM pg_trigger WHERE tgrelid = rel AND tgname = 'fit_cluster');
    EXECUTE format('CREATE TRIGGER fit_cluster AFTER INSERT OR UPDATE ON %s EXECUTE FUNCTION undodb._check_cluster_settings()', rel);
  END LOOP;
END $$;
