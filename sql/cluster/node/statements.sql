-- Running one of the undo's statements on this node's shards, as their owner.

-- Gives the statement's rows, or one row that holds its error as {state, message}. An error that reached the
-- coordinator as such would put the statement, with its images, in this node's log.
CREATE OR REPLACE FUNCTION undodb._run_on_node(owner name, statement text, path text, has_rows boolean, shards text[],
                                               reference_shards bigint[], silences_keys boolean)
RETURNS TABLE (id bigint, value text, error jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET citus.enable_manual_changes_to_shards = on SET lock_timeout = '50ms'
SET jit = off SET array_nulls = on SET xmloption = content SET standard_conforming_strings = on SET transform_null_equals = off
/* pinned settings */ AS $$
DECLARE
  replication_role text := current_setting('session_replication_role');
  exclusive constant int := 7;
  resume text[];
  context text;
BEGIN
  -- Citus takes these locks so that every copy of a reference table sees the same order of writes.
  PERFORM lock_shard_resources(exclusive, reference_shards) WHERE reference_shards <> '{}';
  resume := undodb._check_constraints_at_once(shards::regclass[]::oid[]);
  PERFORM set_config('session_replication_role', 'replica', true) WHERE silences_keys;
  RETURN QUERY SELECT r.*, NULL::jsonb FROM undodb._as_role(owner, statement, has_rows, path) r;
  PERFORM set_config('session_replication_role', replication_role, true) WHERE silences_keys;
  PERFORM undodb._own_ddl(command) FROM unnest(resume) command;
  RETURN QUERY SELECT NULL::bigint, name, '{"is_unrecorded": true}'::jsonb FROM unnest(undodb._unrecorded_on_node()) name WHERE NOT has_rows;
EXCEPTION WHEN OTHERS THEN
  GET STACKED DIAGNOSTICS context = PG_EXCEPTION_CONTEXT;
  -- A message that the application's code made can quote a value.
  error := jsonb_build_object('state', SQLSTATE, 'message', CASE WHEN split_part(context, chr(10), 1) NOT LIKE '%RAISE%' THEN SQLERRM
                                                                 ELSE undodb._old_values_rejected(SQLSTATE) END);
  RETURN NEXT;
END $$;
