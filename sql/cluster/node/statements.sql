-- Running one of the undo's statements on this node's shards, as their owner.

-- The commands that have the shards' deferrable constraints checked at the end of a statement, and that defer them again.
CREATE OR REPLACE FUNCTION undodb._constraint_timing(shards regclass[], OUT at_once text, OUT as_declared text)
LANGUAGE sql STABLE AS $$
  SELECT 'SET CONSTRAINTS ' || string_agg(name, ', ') || ' IMMEDIATE',
         'SET CONSTRAINTS ' || string_agg(name, ', ') FILTER (WHERE condeferred) || ' DEFERRED'
  FROM pg_constraint, format('%s.%I', connamespace::regnamespace, conname) name
  WHERE contype <> 't' AND oid = ANY (ARRAY(SELECT undodb._declared_constraint(tgconstraint) FROM pg_trigger
                                            WHERE tgrelid = ANY (shards::oid[]) AND tgdeferrable))
$$;

-- How to switch the application's triggers on the shards off, and back on. "kept" are the names of those that stay on.
CREATE OR REPLACE FUNCTION undodb._shard_switches(shards regclass[], kept text[]) RETURNS TABLE (off text, back_on text)
LANGUAGE sql STABLE AS $$
  SELECT format('ALTER TABLE ONLY %s DISABLE TRIGGER %I', tgrelid::regclass, tgname),
         format('ALTER TABLE ONLY %s ENABLE %s TRIGGER %I', tgrelid::regclass, CASE tgenabled WHEN 'A' THEN 'ALWAYS' WHEN 'R' THEN 'REPLICA' END, tgname)
  FROM pg_trigger
  WHERE tgrelid = ANY (shards::oid[]) AND tgenabled <> 'D' AND tgtype & undodb._trigger_event('any') <> 0 AND undodb._is_user_trigger(oid)
    AND format('%s.%I', undodb._table_of_shard(tgrelid), regexp_replace(tgname, '_[0-9]+$', '')) <> ALL (kept)
$$;

-- Gives the statement's rows, or one row that holds its error as {state, message}. An error that reached the
-- coordinator as such would put the statement, with its images, in this node's log.
CREATE OR REPLACE FUNCTION undodb._run_on_node(owner name, statement text, path text, has_rows boolean, shards text[],
                                               reference_shards bigint[], kept_triggers text[], silences_keys boolean, row_wait text)
RETURNS TABLE (id bigint, value text, error jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET citus.enable_manual_changes_to_shards = on SET lock_timeout = '20ms'
SET citus.enable_ddl_propagation = off SET jit = off SET array_nulls = on SET xmloption = content SET standard_conforming_strings = on SET transform_null_equals = off
/* pinned settings */ AS $$
DECLARE
  replication_role text := current_setting('session_replication_role');
  exclusive constant int := 7;
  parts regclass[];
  timing record;
  switch record;
  resume text[];
  context text;
BEGIN
  parts := shards::regclass[] || ARRAY(SELECT relid FROM unnest(shards::regclass[]) shard, pg_partition_tree(shard));
  timing := undodb._constraint_timing(parts);
  FOR switch IN SELECT * FROM undodb._shard_switches(parts, kept_triggers) LOOP
    PERFORM undodb._own_ddl(switch.off);
    resume := resume || switch.back_on;
  END LOOP;
  -- As brief as on the coordinator, so that in a deadlock it is the undo that gives way.
  PERFORM set_config('lock_timeout', row_wait, true);
  -- Citus takes these locks so that every copy of a reference table sees the same order of writes.
  PERFORM lock_shard_resources(exclusive, reference_shards) WHERE reference_shards <> '{}';
  PERFORM set_config('session_replication_role', 'replica', true) WHERE silences_keys;
  RETURN QUERY SELECT r.*, NULL::jsonb FROM undodb._as_role(owner, concat_ws('; ', timing.at_once, statement, timing.as_declared), has_rows, path) r;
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
