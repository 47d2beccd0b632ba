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

-- The actions of undodb.history that pass the filter. "layout_ids" and "searched" are worked out from it beforehand.
-- The subqueries keep to one lookup for each action read, where a join could scan all the changes.
CREATE OR REPLACE FUNCTION undodb._matching_actions(f undodb.search_filter, layout_ids bigint[], searched jsonb)
RETURNS SETOF undodb.actions LANGUAGE sql STABLE AS $$
  SELECT * FROM undodb.reachable_actions a
  WHERE a.created_at BETWEEN coalesce(f.since, '-infinity') AND coalesce(f.until, 'infinity')
    AND (f.actor IS NULL OR a.actor = f.actor)
    AND (f.not_actors IS NULL OR a.actor <> ALL (f.not_actors))
    AND (f.handles IS NULL OR a.handle = ANY (f.handles))
    AND (f.min_rows IS NULL OR (SELECT coalesce(sum(c.rows), 0) FROM undodb.all_changes c WHERE c.action = a.id) >= f.min_rows)
    AND CASE
      WHEN searched IS NOT NULL THEN (
        SELECT true FROM undodb.all_changes c
        WHERE c.action = a.id AND CASE WHEN searched ? c.layout::text AND undodb._may_hold(c.before || c.after, f.text)
          THEN undodb._batch_matches(c.before, c.after, searched -> c.layout::text, f.column_name IS NOT NULL, f.text) END LIMIT 1)
      WHEN layout_ids IS NOT NULL THEN (
        SELECT true FROM undodb.all_changes c
        WHERE c.action = a.id AND (c.layout = ANY (layout_ids) OR c.op = 'schema' AND undodb._reshapes(c.action, layout_ids)) LIMIT 1)
      ELSE a.is_undo OR a.tier <> 'reversible' OR (SELECT true FROM undodb.all_changes c WHERE c.action = a.id LIMIT 1) END
$$;

-- Whether a schema change of the action was to the table of one of these layouts.
CREATE OR REPLACE FUNCTION undodb._reshapes(action_id bigint, layout_ids bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = auto SET enable_sort = on AS $$
BEGIN
  RETURN EXISTS (
    SELECT FROM undodb.schema_changes c, undodb._each_difference(c.differences) d, undodb.layouts l
    WHERE c.action = action_id AND l.id = ANY (layout_ids)
      AND l.table_name IN (undodb._object_name(coalesce(d.before, d.after)), undodb._object_name(coalesce(d.after, d.before))));
END $$;

CREATE OR REPLACE FUNCTION undodb._layouts_searched(tbl oid) RETURNS bigint[]
LANGUAGE plpgsql STABLE STRICT SET plan_cache_mode = auto SET enable_sort = on AS $$
BEGIN
  RETURN ARRAY(SELECT id FROM undodb._layouts_holding(tbl));
END $$;

-- The newest matches. Of those at exactly "until", only the ones whose handle sorts before "until_handle".
CREATE OR REPLACE FUNCTION undodb._newest_handles(f undodb.search_filter, until_handle text, max_actions bigint)
RETURNS text[] LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_custom_plan SET enable_sort = off AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_searched(f.tbl);
  searched jsonb := undodb._searched_places(f, layout_ids);
BEGIN
  -- The planner cannot tell how soon the page is full, and would read everything in order to sort it.
  PERFORM set_config('enable_sort', (f.handles IS NOT NULL)::text, true);
  RETURN ARRAY(
    SELECT handle FROM undodb._matching_actions(f, layout_ids, searched)
    WHERE until_handle IS NULL OR created_at < f.until OR handle < until_handle
    ORDER BY created_at DESC, handle DESC LIMIT max_actions);
END $$;

-- The matches counted by steps of time from "origin". Steps with none are left out.
CREATE OR REPLACE FUNCTION undodb._activity(f undodb.search_filter, origin timestamptz, width interval)
RETURNS TABLE (start timestamptz, changes bigint, undos bigint, irreversible bigint)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off AS $$
DECLARE
  layout_ids bigint[] := undodb._layouts_searched(f.tbl);
  searched jsonb := undodb._searched_places(f, layout_ids);
BEGIN
  RETURN QUERY
  SELECT date_bin(width, created_at, origin), count(*) FILTER (WHERE NOT is_undo AND tier <> 'irreversible'),
         count(*) FILTER (WHERE is_undo), count(*) FILTER (WHERE NOT is_undo AND tier = 'irreversible')
  FROM undodb._matching_actions(f, layout_ids, searched) GROUP BY 1;
END $$;

-- The handles of the caller's actions that changed the schema.
CREATE OR REPLACE FUNCTION undodb._handles_reshaping() RETURNS text[]
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT ARRAY(SELECT handle FROM undodb.reachable_actions WHERE id IN (SELECT action FROM undodb.schema_changes))
$$;
