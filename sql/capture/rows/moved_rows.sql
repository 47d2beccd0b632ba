-- MERGE moves a row to another partition as a delete and an insert, and fires the statement triggers only of the
-- branches that it has. Unless it has both of those, the recorder misses the move. The counters tell whether a row may
-- have moved, and the text whether the statement was such a MERGE.

-- [inserted, deleted], over all partitions.
CREATE OR REPLACE FUNCTION undodb._tree_counts(rel oid) RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (SELECT ARRAY[sum(pg_stat_get_xact_tuples_inserted(part)), sum(pg_stat_get_xact_tuples_deleted(part))]
          FROM undodb._with_partitions(rel) part);
END $$;

CREATE OR REPLACE FUNCTION undodb._has_partial_merge(script text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN script ~* 'merge|execute' AND EXISTS (
    SELECT FROM undodb._statements(script) tokens
    WHERE CASE WHEN undodb._has_phrase(tokens, '{merge,into}')
                 THEN cardinality(array_positions(tokens, 'merge')) > 1
                      OR NOT (undodb._has_phrase(tokens, '{then,insert}') AND undodb._has_phrase(tokens, '{then,delete}'))
               WHEN 'execute' = ANY (tokens) AND tokens[1] IN ('execute', 'explain')
                 THEN EXISTS (SELECT FROM pg_prepared_statements
                              WHERE name = undodb._as_name(tokens[array_position(tokens, 'execute') + 1]) AND statement ~* $re$\mmerge\M$re$) END);
END $$;

-- "stack" is that of the functions that are running the statement. Where it does not quote the statement, any function
-- that it names may hold it.
CREATE OR REPLACE FUNCTION undodb._may_run_partial_merge(stack text, is_agent boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  quoted text;
BEGIN
  IF stack IS NULL THEN
    IF is_agent OR undodb._statement_count('undodb.partial_merge') IS NULL THEN  -- a long script is read once
      PERFORM undodb._set_statement_count('undodb.partial_merge', undodb._has_partial_merge(current_query())::int);
    END IF;
    RETURN undodb._statement_count('undodb.partial_merge') = 1;
  END IF;
  quoted := undodb._quoted_statement(stack);
  IF quoted IS NOT NULL THEN
    RETURN undodb._has_partial_merge(quoted);
  END IF;
  RETURN current_query() ~* $re$\m(merge|execute)\M$re$ OR EXISTS (
    SELECT FROM pg_proc WHERE CASE WHEN oid >= 16384 AND prokind IN ('f', 'p') AND strpos(split_part(stack, E'\n', 1), proname) > 0
                                   THEN pg_get_functiondef(oid) ~* $re$\m(merge|execute)\M$re$ END);
END $$;

-- Runs before and after each update of a partitioned table. The setting holds the counts from before, the innermost
-- statement's first. An agent role could change it, and so starts from zero.
CREATE OR REPLACE FUNCTION undodb._watch_moves() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  setting text := 'undodb.counts_' || TG_RELID;
  earlier bigint[] := nullif(current_setting(setting, true), '');
  is_agent boolean := coalesce(session_user = ANY (undodb._planned_agents()), undodb._has_kind(session_user, 'agent'));
  stack text;
  later bigint[];
BEGIN
  IF is_agent THEN
    earlier := CASE TG_WHEN WHEN 'AFTER' THEN '{0,0}'::bigint[] END;
  ELSIF TG_WHEN = 'AFTER' AND earlier[1] IS NULL THEN
    RETURN NULL;
  END IF;
  GET DIAGNOSTICS stack = PG_CONTEXT;
  stack := nullif(substr(stack, strpos(stack, E'\n') + 1), stack);
  IF TG_WHEN = 'BEFORE' THEN
    IF earlier[1] IS NOT NULL OR (CASE WHEN stack IS NOT NULL THEN stack ~* 'merge' OR stack !~* $re$^[^\n]*\m(update|with)\s$re$
                                       ELSE octet_length(current_query()) > 10000 OR current_query() ~* 'merge|execute' END) THEN
      setting := set_config(setting, (undodb._tree_counts(TG_RELID) || earlier)::text, true);
    END IF;
    RETURN NULL;
  END IF;
  setting := set_config(setting, earlier[3:]::text, true);
  later := undodb._tree_counts(TG_RELID);
  IF (later[1] > earlier[1] AND later[2] > earlier[2]) OR NOT current_setting('track_counts')::boolean THEN
    PERFORM undodb._mark_missed(TG_RELID, format(
      'MERGE moved rows between partitions of %s, which Postgres shows to triggers only if it also has INSERT and DELETE '
      'branches; use UPDATE, or add those', TG_RELID::regclass))
    WHERE undodb._may_run_partial_merge(stack, is_agent);
  END IF;
  RETURN NULL;
END $$;
