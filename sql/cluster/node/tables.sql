-- What Citus's catalog says about a table.

CREATE OR REPLACE FUNCTION undodb._own_group() RETURNS int
LANGUAGE sql STABLE AS $$ SELECT groupid FROM pg_dist_local_group $$;

-- Whether Citus sent this session's statements, as part of another node's work.
CREATE OR REPLACE FUNCTION undodb._serves_another_node() RETURNS boolean
LANGUAGE sql STABLE AS $$ SELECT starts_with(current_setting('application_name'), 'citus_internal gpid=') $$;

-- Whether Citus keeps the table's rows in shards, as it does for reference tables and its own local tables too.
CREATE OR REPLACE FUNCTION undodb._is_sharded(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = rel);
END $$;

CREATE OR REPLACE FUNCTION undodb._is_reference_table(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = rel AND repmodel = 't')
$$;

-- NULL for a table that has just one shard.
CREATE OR REPLACE FUNCTION undodb._distribution_column(rel oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT column_to_column_name(logicalrelid, partkey) FROM pg_dist_partition WHERE logicalrelid = rel AND partkey IS NOT NULL
$$;

-- A shard that has been split is no longer listed, and is told as the recorder tells it.
CREATE OR REPLACE FUNCTION undodb._is_shard(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN relation_is_a_known_shard(rel) OR EXISTS (
    SELECT FROM substring(rel::regclass::text FROM '_([0-9]+)"?$') shard_id
    JOIN pg_trigger ON tgrelid = rel AND split_part(tgname, '_', -1) = shard_id WHERE tgfoid = ANY (undodb._recorders()));
END $$;

CREATE OR REPLACE FUNCTION undodb._user_tables() RETURNS SETOF pg_class
LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb._core_user_tables() WHERE NOT undodb._is_shard(oid)
$$;

-- Citus hides shards from queries on pg_class, so this goes by the name, which ends in the shard's id.
CREATE OR REPLACE FUNCTION undodb._table_of_shard(shard oid) RETURNS regclass
LANGUAGE sql STABLE AS $$
  SELECT logicalrelid FROM pg_dist_shard WHERE shardid = substring(shard::regclass::text FROM '([0-9]+)"?$')::bigint
$$;

-- Whether the shard has the three triggers that Citus passes on. See truncate.sql for the fourth.
CREATE OR REPLACE FUNCTION undodb._shard_records(shard oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT count(*) = 3 FROM pg_trigger
  WHERE tgrelid = shard AND tgenabled = 'A'
    AND tgfoid IN ('undodb._record_insert'::regproc, 'undodb._record_update'::regproc, 'undodb._record_delete'::regproc)
$$;

-- Why undodb cannot follow the shards of this table, or NULL if it can.
CREATE OR REPLACE FUNCTION undodb._why_shards_unsupported(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT CASE WHEN partmethod NOT IN ('h', 'n') THEN 'Citus distributes it by range or by appending, and not by hash'
                      WHEN repmodel = 'c' THEN 'its shards were made with a citus.shard_replication_factor above 1'
                      WHEN EXISTS (SELECT FROM pg_foreign_table WHERE pg_partition_root(ftrelid) = pg_partition_root(rel))
                        THEN 'Citus keeps it in shards, and one of its partitions is a foreign table' END
          FROM pg_dist_partition WHERE logicalrelid = rel);
END $$;

-- undodb's own functions and work tables are each node's own affair, so Citus must not pass them on.
CREATE OR REPLACE FUNCTION undodb._own_ddl(command text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  propagation text := current_setting('citus.enable_ddl_propagation');
BEGIN
  PERFORM set_config('citus.enable_ddl_propagation', 'off', true) WHERE command ~ '^[A-Z]+ (FUNCTION|TABLE) (undodb|pg_temp)[.]';
  PERFORM undodb._core_own_ddl(command);
  PERFORM set_config('citus.enable_ddl_propagation', propagation, true);
END $$;
