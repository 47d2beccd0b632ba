-- What an action's schema changes did.

CREATE OR REPLACE FUNCTION undodb._action_differences(action_id bigint)
RETURNS TABLE (change_id bigint, kind text, before jsonb, after jsonb, fate text)
LANGUAGE sql STABLE AS $$
  SELECT id, kind, before, after, fate FROM undodb.schema_changes, undodb._each_difference(differences)
  WHERE action = action_id ORDER BY id, n
$$;

-- In words.
CREATE OR REPLACE FUNCTION undodb._schema_changes(action_id bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN to_jsonb(ARRAY(SELECT undodb._summary(differences)
                        FROM (SELECT differences FROM undodb.schema_changes WHERE action = action_id ORDER BY id) changes));
END $$;

-- Why they cannot be taken back.
CREATE OR REPLACE FUNCTION undodb._schema_obstacles(action_id bigint) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT unnest(obstacles) FROM undodb.schema_changes WHERE action = action_id
$$;

-- The tables whose definitions they changed.
CREATE OR REPLACE FUNCTION undodb._reshaped_tables(action_id bigint) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
  SELECT undodb._object_name(item) FROM undodb.schema_changes, undodb._each_difference(differences)
  WHERE action = action_id AND (item ->> 'class')::oid = 'pg_class'::regclass
    AND (kind = 'table' OR EXISTS (SELECT FROM pg_class WHERE oid = (item ->> 'object_oid')::oid AND relkind IN ('r', 'p', 'f')))
$$;

-- The tables that they could not copy, as the keys of an object.
CREATE OR REPLACE FUNCTION undodb._unsaved_tables(action_id bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(name, true), '{}') FROM undodb.schema_changes, unnest(unsaved) name WHERE action = action_id);
END $$;

-- The columns that an actor has added to tables that were there, under their present names.
CREATE OR REPLACE FUNCTION undodb._added_columns(actor_name text, since timestamptz) RETURNS TABLE (rel oid, column_name name)
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT attrelid, attname
  FROM (SELECT action, differences FROM undodb.schema_changes
        WHERE id >= date_part('epoch', since) * 1e9 AND contents @? '$[*].added[*]' OFFSET 0) c,
       undodb._each_difference(differences) d
  JOIN pg_attribute ON attrelid = (after ->> 'object_oid')::oid AND after ->> 'key' = format('column %s/%s', attrelid, attnum)
  WHERE before IS NULL AND fate IS NULL AND NOT attisdropped AND (after ->> 'table_id')::uuid = undodb._table_id(attrelid)
    AND c.action IN (SELECT id FROM undodb.actions WHERE created_at >= since AND actor = actor_name AND undone_by IS NULL AND NOT is_undo);
END $$;
