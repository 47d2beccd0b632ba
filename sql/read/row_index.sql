-- An index from a row's key to the actions that touched it. An index on the log itself would slow every write, so
-- this one is filled afterwards, by the worker or by a search. A search reads the actions that it lacks one by one.

CREATE OR REPLACE FUNCTION undodb._key_hash(layout_id bigint, key_values text[]) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
  SELECT hash_array_extended(key_values COLLATE "C", layout_id)
$$;

-- The values at these places of an image. Most keys are one plain field at the start, which needs no parsing.
CREATE OR REPLACE FUNCTION undodb._values_at(image text, places int[]) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN places = '{1}' AND NOT starts_with(image, '("')
              THEN ARRAY[nullif(rtrim(substr(split_part(image, ',', 1), 2), ')'), '')]
              ELSE undodb._picked_values(undodb._fields(image), places) END
$$;

CREATE OR REPLACE FUNCTION undodb._picked_values(fields text[], places int[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  picked text[];
BEGIN
  FOR i IN 1 .. cardinality(places) LOOP
    picked[i] := undodb._unquote(fields[places[i]]);
  END LOOP;
  RETURN picked;
END $$;

-- A layout that was stored before its table had a key goes by its first column, which is where keys usually are.
CREATE OR REPLACE FUNCTION undodb._indexed_places(layout undodb.layouts) RETURNS int[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT coalesce(nullif(undodb._places(layout, layout.key_columns), '{}'), '{1}')
$$;

CREATE OR REPLACE FUNCTION undodb._index_actions(handles text[]) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = auto AS $$
BEGIN
  WITH images AS MATERIALIZED (
    SELECT a.id, a.created_at, c.layout, c.image FROM undodb.actions a, LATERAL (
      SELECT layout, unnest(before || after) FROM undodb.all_changes WHERE action = a.id) c (layout, image)
    WHERE a.handle = ANY (handles)
  ), keyed AS MATERIALIZED (
    SELECT l.id, undodb._indexed_places(l) AS places FROM undodb.layouts l WHERE l.id IN (SELECT layout FROM images)
  )
  INSERT INTO undodb.row_index (key_hash, action, created_at)
  SELECT DISTINCT undodb._key_hash(i.layout, undodb._values_at(i.image, k.places)), i.id, i.created_at
  FROM images i JOIN keyed k ON k.id = i.layout
  ORDER BY 1 ON CONFLICT DO NOTHING;
END $$;

-- An action shows only when it commits, which can be long after it was created. So a time is noted along with the next
-- xid, and counts as settled once every earlier xid has ended.
CREATE OR REPLACE FUNCTION undodb._settle_index() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  -- An action's row gets its time just before it gets its xid.
  noted timestamptz := now() - interval '1 second';
  own_xid xid8 := pg_current_xact_id();
BEGIN
  INSERT INTO undodb.row_index_progress DEFAULT VALUES ON CONFLICT DO NOTHING;
  FOR pass IN 1 .. 2 LOOP
    -- After a restore the pending xid is another cluster's, and may be far ahead.
    UPDATE undodb.row_index_progress
    SET settled_until = CASE WHEN pending_xid <= own_xid THEN greatest(settled_until, pending_until) ELSE settled_until END,
        pending_until = noted, pending_xid = own_xid
    WHERE pending_xid IS NULL OR pending_xid > own_xid OR pending_xid <= pg_snapshot_xmin(pg_current_snapshot());
  END LOOP;
END $$;

-- Indexes about so many of the oldest actions that the index lacks, and returns how many it did.
CREATE OR REPLACE FUNCTION undodb._extend_row_index(most int) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_custom_plan AS $$
DECLARE
  progress undodb.row_index_progress;
  until timestamptz;
  handles text[];
  longest interval;
BEGIN
  -- Under one snapshot, two callers would fail each other.
  IF current_setting('transaction_read_only')::boolean OR undodb._keeps_one_snapshot() THEN
    RETURN 0;
  ELSIF NOT pg_try_advisory_xact_lock(hashtextextended('undodb row index', 0)) THEN
    RETURN 0;
  END IF;
  PERFORM undodb._settle_index();
  SELECT * INTO progress FROM undodb.row_index_progress;
  until := least(progress.settled_until, (SELECT created_at FROM undodb.actions WHERE created_at > progress.indexed_until
                                          ORDER BY created_at OFFSET greatest(most, 1) LIMIT 1));
  SELECT array_agg(a.handle), max(undodb._moment_of((SELECT max(c.id) FROM undodb.all_changes c WHERE c.action = a.id)) - a.created_at)
  INTO handles, longest FROM undodb.actions a WHERE a.created_at >= progress.indexed_until AND a.created_at < until;
  PERFORM undodb._index_actions(handles);
  UPDATE undodb.row_index_progress SET indexed_until = until, longest_action = greatest(longest_action, longest + interval '1 ms') WHERE is_only;
  RETURN coalesce(cardinality(handles), 0);
END $$;

CREATE OR REPLACE FUNCTION undodb._indexed_until() RETURNS timestamptz
LANGUAGE sql STABLE AS $$
  SELECT coalesce((SELECT indexed_until FROM undodb.row_index_progress), '-infinity')
$$;

-- For a search that finds the index far behind. It leaves most of a statement_timeout to the search itself.
CREATE OR REPLACE FUNCTION undodb._catch_up_row_index() RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
  deadline timestamptz := statement_timestamp() + nullif(current_setting('statement_timeout'), '0')::interval / 4;
  indexed_until timestamptz := undodb._indexed_until();
BEGIN
  PERFORM FROM undodb.actions WHERE created_at >= indexed_until ORDER BY created_at OFFSET 500 LIMIT 1;
  IF FOUND THEN
    LOOP
      EXIT WHEN clock_timestamp() > deadline;
      EXIT WHEN undodb._extend_row_index(10000) < 10000;
    END LOOP;
  END IF;
END $$;
