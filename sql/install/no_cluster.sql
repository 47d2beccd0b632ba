-- This script would replace a cluster's functions with those for one server.
DO $$
BEGIN
  IF to_regclass('undodb.shard_changes') IS NOT NULL THEN
    RAISE SQLSTATE 'UD008' USING MESSAGE = 'undodb is installed here for a Citus cluster, which takes several transactions. '
                                           'As a superuser, on the coordinator, run: undodb install';
  END IF;
END $$;
