-- Taking back one table, some of its columns or one of its rows. The rest of the action stays undoable.

-- The table is given by name, since the action may have dropped it.
CREATE OR REPLACE FUNCTION undodb.undo_only(handle text, tbl text, columns text[] DEFAULT NULL, row_key jsonb DEFAULT NULL,
                                            on_conflict text DEFAULT 'fail', dry_run boolean DEFAULT false)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._fire_deferred('{t}');
  RETURN undodb._undo_selection(handle, tbl, pg_catalog.to_regclass(tbl), columns, row_key, on_conflict, dry_run);
END $$;

CREATE OR REPLACE FUNCTION undodb.undo_only(handle uuid, tbl text, columns text[] DEFAULT NULL, row_key jsonb DEFAULT NULL,
                                            on_conflict text DEFAULT 'fail', dry_run boolean DEFAULT false)
RETURNS jsonb LANGUAGE sql AS $$
  SELECT undodb.undo_only(handle::pg_catalog.text, tbl, columns, row_key, on_conflict, dry_run)
$$;

-- The table that the actions knew by this name: the one that has it now if they touched that, else one that is gone.
CREATE OR REPLACE FUNCTION undodb._table_meant(handles text[], name text, rel oid) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
DECLARE
  gone uuid[] := ARRAY(
    SELECT DISTINCT l.table_id FROM undodb.actions a JOIN undodb.all_changes c ON c.action = a.id JOIN undodb.layouts l ON l.id = c.layout
    WHERE a.handle = ANY (handles) AND undodb._layout_table(l) IS NULL
      AND (l.table_name = undodb._table_name(rel) OR rel IS NULL AND parse_ident(name) IN (parse_ident(l.table_name), (parse_ident(l.table_name))[2:])));
BEGIN
  IF cardinality(gone) = 1 THEN
    RETURN gone[1];
  ELSIF rel IS NULL THEN
    PERFORM undodb._fail('42P01', format('No single table is named %L, now or in that action. Write it as schema.table.', name));
  END IF;
  RETURN undodb._selected_table(rel);
END $$;

CREATE OR REPLACE FUNCTION undodb._selected_table(rel oid) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  PERFORM undodb._require_table(rel);
  IF undodb._partition_root(rel) <> rel THEN
    PERFORM undodb._fail('42809', format('%s is a partition, and its rows are undone through %s. Name that table.',
                                         rel::regclass, undodb._partition_root(rel)::regclass));
  ELSIF undodb._table_id(rel) IS NULL THEN
    PERFORM undodb._fail('42809', format('%s is not tracked, so nothing of it can be undone. undodb status says why.', rel::regclass));
  END IF;
  RETURN undodb._table_id(rel);
END $$;

CREATE OR REPLACE FUNCTION undodb._selection(table_id uuid, columns text[], row_key jsonb) RETURNS undodb.selection
LANGUAGE plpgsql AS $$
DECLARE
  rel oid := undodb._find_table(table_id);
  unknown text[] := ARRAY(SELECT unnest(columns) EXCEPT SELECT unnest(undodb._column_order(rel)) EXCEPT
                          SELECT c ->> 'name' FROM undodb.layouts l, jsonb_array_elements(l.columns) c WHERE l.table_id = _selection.table_id);
BEGIN
  IF columns = '{}' THEN
    PERFORM undodb._fail('22023', 'The list of columns is empty. Name some, or leave it out for all.');
  ELSIF unknown <> '{}' THEN
    PERFORM undodb._fail('42703', format('The table has never had a column %L. Check its name and case.', unknown[1]));
  ELSIF row_key IS NOT NULL AND rel IS NULL THEN
    PERFORM undodb._fail('42P01', 'The table is gone, so one row of it cannot come back alone. Undo the whole table, or use undodb.salvage.');
  ELSIF row_key IS NOT NULL THEN
    row_key := undodb._printed_key(rel, row_key);
    -- A search by a value confirms that value.
    IF EXISTS (SELECT FROM jsonb_object_keys(row_key) name WHERE NOT undodb._caller_is_operator()
               AND (NOT undodb._caller_may_select(rel, name) OR name = ANY (undodb._masked_names(rel)))) THEN
      PERFORM undodb._fail('UD005', format('That key of %s is masked, or you may not select it. Name the row by another column.', rel::regclass));
    END IF;
  END IF;
  RETURN ROW(table_id, columns, row_key)::undodb.selection;
END $$;

CREATE OR REPLACE FUNCTION undodb._undo_selection(handle text, name text, rel regclass, columns text[], row_key jsonb,
                                                  on_conflict text, dry_run boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off /* pinned settings */ AS $$
DECLARE
  named text := lower(btrim(handle));
  handles text[] := ARRAY(SELECT h FROM unnest(undodb._undoable_under(handle, undodb._lock_task(named))) h
                          WHERE NOT EXISTS (SELECT FROM undodb.tool_calls c WHERE c.handle = h));
  selection undodb.selection := undodb._selection(undodb._table_meant(handles, name, rel), columns, row_key);
  result jsonb := undodb._carry_out(undodb._plan(handles, on_conflict, selection), named, 'SELECT undodb.undo_only(?, ?)', dry_run, false);
BEGIN
  IF result ->> 'status' = 'already_undone' AND NOT EXISTS (
       SELECT FROM undodb.actions a WHERE a.handle = ANY (undodb._touching(handles, selection)) AND num_nonnulls(undone_by, left_by) > 0) THEN
    PERFORM undodb._fail('22023', format('%s did not change that %s. See what it changed with: undodb show %1$s', named,
      CASE WHEN columns IS NOT NULL THEN 'column' WHEN row_key IS NOT NULL THEN 'row' ELSE 'table' END));
  END IF;
  RETURN result - '{taken,is_whole}'::text[];
END $$;
