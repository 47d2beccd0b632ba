-- Searching the history from the newest action back. Its only index is on time, since every write would pay for
-- another. So a search stops when its page is full, and its caller can bound how far back it goes.

-- Where a search of the period starts if it may read only so many actions, and whether that leaves any out.
CREATE OR REPLACE FUNCTION undodb._search_start(since timestamptz, until timestamptz, max_searched bigint,
                                                OUT start timestamptz, OUT is_bounded boolean)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET enable_sort = off AS $$
DECLARE
  oldest timestamptz;
BEGIN
  WITH period AS NOT MATERIALIZED (
    SELECT created_at FROM undodb.reachable_actions
    WHERE created_at BETWEEN coalesce(since, '-infinity') AND coalesce(until, 'infinity'))
  SELECT (SELECT created_at FROM period ORDER BY created_at LIMIT 1),
         -- Before "until", or the next search could start at the same place for ever.
         (SELECT created_at FROM period WHERE max_searched > 0 AND created_at < coalesce(until, 'infinity')
          ORDER BY created_at DESC OFFSET max_searched - 1 LIMIT 1)
  INTO oldest, start;
  is_bounded := coalesce(start > oldest, false);
  start := coalesce(start, oldest);
END $$;

-- The actions of undodb.history that pass the filters. The subquery keeps to one lookup for each action read,
-- where a join could scan all the changes.
CREATE OR REPLACE FUNCTION undodb._matching_actions(actor_name text, layout_ids bigint[], handles text[],
                                                    since timestamptz, until timestamptz)
RETURNS SETOF undodb.actions LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.reachable_actions a
  WHERE a.created_at BETWEEN coalesce(since, '-infinity') AND coalesce(until, 'infinity')
    AND (actor_name IS NULL OR a.actor = actor_name)
    AND (handles IS NULL OR a.handle = ANY (handles))
    AND (layout_ids IS NULL AND (a.is_undo OR a.tier <> 'reversible') OR (
      SELECT true FROM undodb.all_changes c
      WHERE c.action = a.id AND (layout_ids IS NULL OR c.layout = ANY (layout_ids)) LIMIT 1))
$$;

CREATE OR REPLACE FUNCTION undodb._layouts_searched(tbl regclass) RETURNS bigint[]
LANGUAGE plpgsql STABLE STRICT SET plan_cache_mode = auto SET enable_sort = on AS $$
BEGIN
  RETURN ARRAY(SELECT id FROM undodb._layouts_holding(tbl));
END $$;

-- The newest matches. Of those at exactly "until", only the ones whose handle sorts before "until_handle".
CREATE OR REPLACE FUNCTION undodb._newest_handles(actor_name text, tbl regclass, handles text[], since timestamptz,
                                                  until timestamptz, until_handle text, max_actions bigint)
RETURNS text[] LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_custom_plan SET enable_sort = off AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_searched(tbl);
BEGIN
  -- The planner cannot tell how soon the page is full, and would read everything in order to sort it.
  PERFORM set_config('enable_sort', (handles IS NOT NULL)::text, true);
  RETURN ARRAY(
    SELECT handle FROM undodb._matching_actions(actor_name, layout_ids, handles, since, until)
    WHERE until_handle IS NULL OR created_at < until OR handle < until_handle
    ORDER BY created_at DESC, handle DESC LIMIT max_actions);
END $$;

-- The matches counted by steps of time from "origin". Steps with none are left out.
CREATE OR REPLACE FUNCTION undodb._activity(actor_name text, tbl regclass, handles text[], since timestamptz,
                                            until timestamptz, origin timestamptz, width interval)
RETURNS TABLE (start timestamptz, changes bigint, undos bigint, irreversible bigint)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_searched(tbl);
BEGIN
  RETURN QUERY
  SELECT date_bin(width, created_at, origin), count(*) FILTER (WHERE NOT is_undo AND tier <> 'irreversible'),
         count(*) FILTER (WHERE is_undo), count(*) FILTER (WHERE NOT is_undo AND tier = 'irreversible')
  FROM undodb._matching_actions(actor_name, layout_ids, handles, since, until) GROUP BY 1;
END $$;

-- The handles of the caller's actions that changed the schema.
CREATE OR REPLACE FUNCTION undodb._handles_reshaping() RETURNS text[]
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT ARRAY(SELECT handle FROM undodb.reachable_actions
               WHERE id IN (SELECT action FROM undodb.schema_changes WHERE NOT is_noted))
$$;
