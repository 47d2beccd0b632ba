-- How the recorder learns a table's layout without reading the catalog.

-- Text that changes when one of the enums gains a label or has one renamed.
CREATE OR REPLACE FUNCTION undodb._enum_stamp(type_ids oid[]) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
  stamp text;
BEGIN
  SELECT array_agg(oid::text || ' ' || enumlabel ORDER BY oid) INTO stamp FROM pg_enum WHERE enumtypid = ANY (type_ids);
  RETURN coalesce(stamp, '');
END $$;

-- The same for any mutable types. Where the output settings are known, they are all enums.
CREATE OR REPLACE FUNCTION undodb._type_stamp(type_ids oid[], settings text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN settings IS NULL THEN undodb._type_shapes(type_ids)::text ELSE undodb._enum_stamp(type_ids) END
$$;

-- What a plan may keep about a table: {layout, mutable types, their stamp, output settings, signature}. NULL
-- if each write must ask anew.
CREATE OR REPLACE FUNCTION undodb._lasting_layout(row_type oid) RETURNS text[]
LANGUAGE plpgsql SET quote_all_identifiers = off AS $$
DECLARE
  rel oid := (SELECT typrelid FROM pg_type WHERE oid = row_type);
  types oid[] := undodb._column_types(rel);
  mutable oid[] := undodb._mutable_types(types);
  settings text := undodb._output_settings(types);
  -- Read before the signature, so that a type which changes in between fails the comparison.
  stamp text := undodb._type_stamp(mutable, settings);
  present text := undodb._signature(rel, undodb._table_id(rel));
BEGIN
  -- Every new session comes here, and planning the inner questions takes it milliseconds.
  IF undodb._keeps_one_snapshot() OR EXISTS (SELECT FROM pg_inherits WHERE inhparent = rel)
     OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = rel AND tgconstrrelid <> 0) THEN
    IF undodb._catalog_may_be_stale(rel) OR undodb._has_children(rel)
       OR EXISTS (SELECT FROM undodb._unrecorded_cascades(rel)) THEN
      RETURN NULL;
    END IF;
  END IF;
  -- A layout that this transaction stored could still be rolled back, and the plan would outlive it.
  RETURN ARRAY[(SELECT id::text FROM undodb.layouts WHERE signature = present AND age(xmin) > 0 LIMIT 1),
               mutable::text, stamp, settings, present];
END $$;

-- Declared immutable so that the planner calls it once and keeps the answer. That is sound because the
-- plan reads a transition table, and Postgres drops such a plan whenever the table's definition changes.
CREATE OR REPLACE FUNCTION undodb._planned_layout(typed_null anyelement) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN undodb._lasting_layout(pg_typeof(typed_null));
END $$;

-- No plan is dropped when an enum or a composite changes, so those are compared on each write.
CREATE OR REPLACE FUNCTION undodb._if_current(planned text[]) RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN planned[2] IS NULL OR undodb._type_stamp(planned[2]::oid[], planned[4]) = planned[3]
              THEN coalesce(planned[1]::bigint, undodb._stored_layout(planned[5])) END
$$;

-- The layout for a statement whose plan has none. Signatures and reasons hold names, so their quoting is pinned.
CREATE OR REPLACE FUNCTION undodb._unplanned_layout(rel oid, table_id uuid, op text) RETURNS bigint
LANGUAGE plpgsql SET quote_all_identifiers = off AS $$
BEGIN
  RETURN undodb._checked_layout(rel, table_id, op, true);
END $$;

-- Makes every session plan the recorder again, after a change that Postgres does not tie to those plans.
CREATE OR REPLACE FUNCTION undodb._forget_planned_layouts() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._own_ddl('ALTER FUNCTION undodb._planned_layout IMMUTABLE');
END $$;
