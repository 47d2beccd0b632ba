-- The short way, for most actions: each recorded batch is written back as it stands, newest first, with no
-- staging. It is held to the same check, and if it fails it leaves no trace and the net effect is undone instead.

-- The layouts as maps, or NULL unless each is still exactly that of its root.
CREATE OR REPLACE FUNCTION undodb._unchanged_maps(layout_ids bigint[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  layout undodb.layouts;
  root oid;
  maps jsonb := '[]';
BEGIN
  FOR layout IN SELECT * FROM undodb.layouts WHERE id = ANY (layout_ids) LOOP
    root := undodb._partition_root(layout.relid);
    IF (undodb._layout_table(layout) = layout.relid AND layout.origin = undodb._origin(layout.relid)
        AND layout.columns = undodb._columns(root) AND undodb._is_recorded(root)) IS NOT TRUE THEN
      RETURN NULL;
    END IF;
    maps := maps || jsonb_build_object('layout', layout.id, 'relid', root::bigint);
  END LOOP;
  RETURN maps;
END $$;

CREATE OR REPLACE FUNCTION undodb._replay_key(root oid) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT index_id FROM undodb._equality_keys(root) WHERE identifies LIMIT 1);
END $$;

-- No key that anything refers to may have passed between rows. None has in a table that saw one kind of write,
-- provided its updates left those keys alone; but an undo pairs rows by key, and so hides a move.
-- Many small batches are cheaper to stage.
CREATE OR REPLACE FUNCTION undodb._suits_replay(span undodb.span, handles text[], maps jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  is_redo boolean := undodb._has_an_undo(handles);
BEGIN
  RETURN (
    SELECT bool_and((kinds = 1 AND NOT is_redo) OR undodb._children(ARRAY[root]) = '{}')
       AND bool_and(NOT needs_key OR undodb._replay_key(root) IS NOT NULL) AND sum(batches) <= 16 + sum(total) / 500
    FROM (SELECT m.relid, count(DISTINCT c.op), bool_or(c.op IN ('insert', 'update')), count(*), sum(c.rows)
          FROM undodb._batches_in(span) c JOIN jsonb_to_recordset(maps) m (layout bigint, relid oid) USING (layout)
          GROUP BY m.relid) per_table (root, kinds, needs_key, batches, total));
END $$;

-- A condition that the rows "t" and "p.b" hold the very same values in every column that anything refers to.
CREATE OR REPLACE FUNCTION undodb._keys_stay_sql(root oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT format('pg_catalog.record_image_eq(ROW(%s), ROW(%s))',
                        string_agg(format('t.%I', name), ', '), string_agg(format('(p.b).%I', name), ', '))
          FROM undodb._references_to(root) f, unnest(undodb._column_names(f.confrelid, f.confkey)) name HAVING count(*) > 0);
END $$;

-- The inverse of one kind of write. "pairs" gives each row to write as "p.b", and the row "t" that it replaces has
-- the key of "keyed". It counts the rows that it wrote. NULL for an update of a table with no column that can be set.
CREATE OR REPLACE FUNCTION undodb._replay_statement(root oid, op text, pairs text, keyed text, is_unchanged text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  columns record := undodb._written_columns(root);
  condition text;
  inverse text;
BEGIN
  IF op IN ('delete', 'truncate') THEN
    inverse := format('INSERT INTO %s %s OVERRIDING SYSTEM VALUE SELECT %s FROM %s', undodb._table_name(root), columns.names,
                      columns.sources, pairs);
  ELSE
    condition := undodb._same_key_sql(root, undodb._replay_key(root), 't', keyed) || ' AND ' || is_unchanged;
    IF op = 'insert' THEN
      inverse := format('DELETE FROM %s t USING %s WHERE ', undodb._table_source(root), pairs) || condition;
    ELSIF columns.settings IS NOT NULL THEN
      inverse := format('UPDATE %s t SET %s FROM %s WHERE ', undodb._table_source(root), columns.settings, pairs)
                 || condition || coalesce(' AND ' || undodb._keys_stay_sql(root), '');
    END IF;
  END IF;
  RETURN 'WITH written AS (' || inverse || ' RETURNING 1) SELECT pg_catalog.count(*), NULL::pg_catalog.text FROM written';
END $$;

-- The same, given the write's images before as $1 and after as $2.
CREATE OR REPLACE FUNCTION undodb._replay_sql(root oid, op text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT undodb._replay_statement(root, op, format(
    '(SELECT w.image, %s AS a, %s AS b FROM ROWS FROM (pg_catalog.unnest($1), pg_catalog.unnest($2)) w (earlier, image) OFFSET 0) p',
    undodb._parse_sql(root, 'w.image'), undodb._parse_sql(root, 'w.earlier')), '(p.a)', undodb._image_sql(root, 't') || ' = p.image')
$$;

-- Any join but a lookup by key would read the whole table again for each batch.
CREATE OR REPLACE FUNCTION undodb._replay_batch(root oid, statement text, change undodb.row_changes) RETURNS boolean
LANGUAGE plpgsql STRICT SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
  RETURN change.rows = (SELECT id FROM undodb._as_owner(root, statement, true, NULL, change.before, change.after));
END $$;

CREATE OR REPLACE FUNCTION undodb._one_change(span undodb.span, action_id bigint, change_id bigint, layout_id bigint, operation text)
RETURNS undodb.row_changes LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
  RETURN (SELECT c FROM undodb._changes_in(span) c WHERE (c.action, c.id, c.layout, c.op) = (action_id, change_id, layout_id, operation));
END $$;

-- Returns {layout, root, weight} for each batch that a merge has shifted, with what that adds to its weight.
CREATE OR REPLACE FUNCTION undodb._replay_batches(span undodb.span, maps jsonb, merging boolean, seed bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  batch record;
  statements jsonb := '{}';
  recorded undodb.row_changes;
  change undodb.row_changes;
  shifts jsonb[] := '{}';
  is_written boolean;
BEGIN
  FOR batch IN
    SELECT c.action, c.id, c.layout, c.op, m.relid AS root, m.relid || c.op AS name, merging AND c.op = 'update' AS is_merged
    FROM undodb._batches_in(span) c JOIN jsonb_to_recordset(maps) m (layout bigint, relid oid) USING (layout)
    WHERE c.rows > 0 ORDER BY c.id DESC
  LOOP
    IF undodb._is_huge(span, batch.action, batch.id) THEN
      is_written := undodb._replay_huge_row(span, batch.action, batch.id, batch.root, batch.op);
    ELSE
      IF NOT statements ? batch.name THEN
        statements := statements || jsonb_build_object(batch.name, ARRAY[undodb._replay_sql(batch.root, batch.op)] || CASE
          WHEN batch.is_merged THEN ARRAY[undodb._present_rows_sql(batch.root), undodb._rules(batch.root, '{}', true, NULL)::text] END);
      END IF;
      change := undodb._one_change(span, batch.action, batch.id, batch.layout, batch.op);
      IF batch.is_merged THEN
        recorded := change;
        change := undodb._merged_batch(batch.root, statements -> batch.name ->> 1, (statements -> batch.name ->> 2)::undodb.column_rule[], change);
        IF change.after <> recorded.after THEN
          shifts := shifts || jsonb_build_object('layout', batch.layout, 'root', batch.root,
                                                 'weight', undodb._batch_weight(change, seed) - undodb._batch_weight(recorded, seed));
        END IF;
      END IF;
      is_written := undodb._replay_batch(batch.root, statements -> batch.name ->> 0, change);
    END IF;
    IF is_written IS NOT TRUE THEN
      RAISE SQLSTATE 'UDX01';
    END IF;
  END LOOP;
  RETURN to_jsonb(shifts);
END $$;

-- Returns whether the actions are now exactly undone, or NULL if it did not try.
CREATE OR REPLACE FUNCTION undodb._replay(plan undodb.plan, roots oid[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  span undodb.span := plan.span;
  own undodb.span := undodb._next_writes(plan.undo);
  layout_ids bigint[] := undodb._layouts_in(span);
  maps jsonb := undodb._unchanged_maps(layout_ids);
  merging boolean := undodb._merges(plan);
  seed bigint := undodb._random_seed();
  reading jsonb;
  shifts jsonb;
BEGIN
  IF (maps IS NOT NULL AND current_setting('track_counts')::boolean AND undodb._suits_replay(span, plan.handles, maps)
      AND NOT undodb._cascades_lend_rights(roots) AND NOT EXISTS (
        SELECT FROM undodb.layouts l
        WHERE l.id = ANY (layout_ids) AND undodb._why_outdated(span, l, l.relid) IS NOT NULL)) IS NOT TRUE THEN
    RETURN NULL;
  ELSIF merging AND NOT undodb._suits_merged_replay(span, maps) THEN
    RETURN NULL;
  END IF;
  PERFORM undodb._progress('Restoring rows');
  reading := undodb._counters_before(roots);
  shifts := undodb._replay_batches(span, maps, merging, seed);
  IF shifts <> '[]' THEN
    PERFORM undodb._verify_same_rows(plan, maps, root) FROM jsonb_to_recordset(shifts) s (root oid) GROUP BY root;
  END IF;
  PERFORM undodb._verify_replay(span, own, maps || undodb._unchanged_maps(ARRAY(
    SELECT unnest(undodb._layouts_in(own)) EXCEPT SELECT unnest(layout_ids))), shifts, seed);
  PERFORM undodb._verify_no_stray_writes(roots, reading);
  RETURN true;
EXCEPTION WHEN OTHERS THEN
  IF NOT undodb._is_rejection(SQLSTATE) THEN
    RAISE;
  END IF;
  RETURN false;
END $$;
