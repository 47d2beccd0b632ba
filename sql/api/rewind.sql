-- Returns a row, a table or the database to a moment, by undoing all that anyone has done to it since.

CREATE OR REPLACE FUNCTION undodb.rewind(moment timestamptz, tbl regclass DEFAULT NULL, row_key jsonb DEFAULT NULL,
                                         dry_run boolean DEFAULT false)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._fire_deferred('{t}');
  RETURN undodb._rewind(moment, tbl, row_key, dry_run);
END $$;

-- The tables that a rewind of the whole database is about. One that was never tracked is no part of the history.
CREATE OR REPLACE FUNCTION undodb._rewound_tables(rel oid) RETURNS TABLE (relid oid, is_tracked boolean)
LANGUAGE sql STABLE AS $$
  SELECT oid, undodb._table_id(oid) IS NOT NULL OR rel IS NOT NULL FROM undodb._user_tables()
  WHERE oid = rel OR rel IS NULL AND relkind IN ('r', 'p') AND NOT relispartition
$$;

CREATE OR REPLACE FUNCTION undodb._rewind(moment timestamptz, tbl regclass, row_key jsonb, dry_run boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off /* pinned settings */ AS $$
DECLARE
  selection undodb.selection;
  obstacle text;
  plan undodb.plan;
  result jsonb;
  skipped jsonb;
BEGIN
  PERFORM undodb._require_operator('rewind');
  IF moment <= clock_timestamp() IS NOT TRUE THEN
    PERFORM undodb._fail('22023', 'Give a moment in the past to rewind to.');
  ELSIF row_key IS NOT NULL AND tbl IS NULL THEN
    PERFORM undodb._fail('22023', 'A row''s key needs its table. Give both.');
  ELSIF undodb._keeps_one_snapshot() THEN
    PERFORM undodb._fail('UD005', 'A rewind must see the newest actions. Run it at READ COMMITTED.');
  ELSIF tbl IS NOT NULL THEN
    selection := undodb._selection(undodb._selected_table(tbl), NULL, row_key);
  END IF;
  SELECT why INTO obstacle FROM undodb._rewound_tables(tbl), undodb._why_unrecorded_since(relid, moment) why
  WHERE is_tracked AND why IS NOT NULL;
  IF FOUND THEN
    PERFORM undodb._fail('UD007', format('That stretch was not wholly recorded: %s. Nothing was changed. Choose a later moment%s.',
                                         obstacle, CASE WHEN tbl IS NULL THEN ', or rewind one table at a time' END));
  END IF;

  plan := undodb._plan(NULL, 'cascade', selection, moment);
  plan.handles := undodb._rewound_actions(plan);
  IF plan.handles = '{}' AND row_key IS NOT NULL THEN
    PERFORM undodb._fail('22023', format('No change to that row of %s has been recorded since then. Check the moment, and spell the key as it is stored.', tbl));
  END IF;
  result := undodb._carry_out(plan, NULL, 'SELECT undodb.rewind(?)', dry_run, false);
  result := result - '{taken,is_whole}'::text[] || undodb._whose_work(undodb._text_array(result -> 'taken'));
  skipped := coalesce(result -> 'skipped', '[]') || to_jsonb(ARRAY(
    SELECT jsonb_build_object('table_name', undodb._table_name(relid), 'reason', 'it is not tracked, so it stays as it is')
    FROM undodb._rewound_tables(tbl) WHERE NOT is_tracked));
  -- That other tables' changes remain is what was asked for.
  RETURN result || CASE WHEN skipped <> '[]' THEN jsonb_build_object('status', 'partial', 'skipped', skipped)
                        WHEN result ->> 'status' = 'partial' THEN '{"status": "undone"}' ELSE '{}' END;
END $$;
