-- The differences that cannot be taken back. These are asked just after the statement, while the OIDs hold.

-- Whether the object must be dropped and made again to be as it was. An older release gave a view no shape.
CREATE OR REPLACE FUNCTION undodb._is_reshaped(before jsonb, after jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE before ->> 'kind' WHEN 'view' THEN before -> 'shape' < after -> 'shape'
                                ELSE before -> 'shape' <> after -> 'shape' END IS TRUE
$$;

-- The stored columns of an enum, or of its array, that can be cast to a new one.
CREATE OR REPLACE FUNCTION undodb._enum_columns(type_id oid) RETURNS TABLE (rel oid, column_number int)
LANGUAGE sql STABLE AS $$
  SELECT objid, objsubid FROM pg_type t JOIN pg_depend ON refclassid = 'pg_type'::regclass AND refobjid IN (t.oid, t.typarray)
  JOIN pg_class c ON classid = 'pg_class'::regclass AND c.oid = objid AND relkind IN ('r', 'p')
  JOIN pg_attribute ON attrelid = objid AND attnum = objsubid AND attgenerated = ''
  WHERE t.oid = type_id AND typtype = 'e' AND reloftype = 0
    AND NOT EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = objid AND attnum = ANY (partattrs))
$$;

-- Something that depends on the object, and could not be dropped and made again with it. NULL if there is none.
CREATE OR REPLACE FUNCTION undodb._why_unrebuildable(object undodb.object) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN (
    SELECT pg_describe_object(d.class, d.id, d.column_number) || ' depends on it'
    FROM undodb._doomed(ARRAY[object], true) d, undodb._object_of(d.class, d.id) o
    LEFT JOIN pg_class c ON o.class = c.tableoid AND c.oid = o.id
    WHERE (o.class, o.id) <> (object.class, object.id) AND CASE o.class::regclass::text
      WHEN 'pg_class' THEN d.id = c.oid AND c.relkind <> 'v' AND (c.relkind <> 'm' OR c.relispopulated)
                           AND (d.id, d.column_number) NOT IN (SELECT * FROM undodb._enum_columns(object.id))
      WHEN 'pg_proc' THEN (SELECT prokind = 'a' FROM pg_proc WHERE oid = o.id)
      WHEN 'pg_type' THEN (SELECT typtype <> 'd' OR d.id = oid FROM pg_type WHERE oid = o.id)
      ELSE true END
    LIMIT 1);
END $$;

-- Why a column that is gone or retyped cannot be given back to its table, or NULL.
CREATE OR REPLACE FUNCTION undodb._why_no_way_back(rel oid, dropped_columns bigint) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE
    WHEN relnatts + dropped_columns > 1600 THEN 'the table has no room for another column'
    WHEN reloftype <> 0 THEN 'the table is a typed one'
    WHEN EXISTS (SELECT FROM undodb._doomed(ARRAY[('pg_type'::regclass, reltype)::undodb.object], true) d
                 JOIN pg_class holder ON holder.oid = d.id WHERE column_number > 0 AND holder.relkind IN ('r', 'p', 'm', 'c'))
      THEN 'other columns hold the table''s row type' END
  FROM pg_class WHERE oid = rel
$$;

CREATE OR REPLACE FUNCTION undodb._is_in_a_container(domain_id oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_attribute JOIN pg_class c ON c.oid = attrelid AND relkind IN ('r', 'p', 'm')
                 WHERE atttypid >= 16384 AND undodb._base_type(atttypid) <> undodb._base_type(domain_id)
                   AND domain_id IN (SELECT undodb._nested_types(ARRAY[atttypid])))
$$;

CREATE OR REPLACE FUNCTION undodb._unmakeable(differences jsonb) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT concat('undodb cannot bring back ', before ->> 'name', ' as it was', ': ' || nullif(why, '')) FROM (
    SELECT *, bool_or(kind = 'partition') OVER () AS is_partitioning,
           bool_or(before -> 'parents' <> after -> 'parents') OVER () IS TRUE AS is_inheriting,
           bool_or(before IS NULL AND kind IN ('index', 'constraint')) OVER () AS adopts,
           count(*) FILTER (WHERE kind = 'column' AND after IS NULL) OVER (PARTITION BY item -> 'object_oid') AS dropped_columns
    FROM undodb._each_difference(differences)) d, LATERAL (
    SELECT CASE
      WHEN is_renamed THEN (SELECT 'the table is a typed one' FROM pg_class
                            WHERE oid = (after ->> 'object_oid')::oid AND reloftype <> 0 AND kind = 'column')
      WHEN after IS NULL AND NOT before ? 'make' OR before -> 'fixed' <> after -> 'fixed' THEN ''
      WHEN fate IS NULL AND (before ->> 'class')::oid = 'pg_type'::regclass AND NOT before ->> 'make' LIKE '% NOT VALID'
           AND (kind = 'constraint' OR before ->> 'reset' LIKE '% NOT NULL') AND undodb._is_in_a_container((before ->> 'object_oid')::oid)
        THEN 'Postgres cannot check a domain that is stored inside an array or a composite'
      WHEN after IS NULL THEN CASE WHEN kind = 'column' AND fate IS NULL
                                   THEN undodb._why_no_way_back((before ->> 'object_oid')::oid, dropped_columns) END
      WHEN NOT is_partitioning AND (before -> 'is_local' <> after -> 'is_local'
                                    OR before -> 'is_parents' < after -> 'is_parents' AND NOT adopts
                                    OR kind = 'column' AND before -> 'is_inherited' > after -> 'is_inherited' AND NOT is_inheriting)
        THEN 'no command ties it to its parent''s in the same way'
      WHEN NOT undodb._needs_command(before, after) OR kind = 'table' THEN NULL
      WHEN undodb._is_reshaped(before, after)
        THEN undodb._why_unrebuildable(((after ->> 'class')::oid, (after ->> 'object_oid')::oid))
      WHEN NOT before ? 'make' OR before ? 'is_main' AND NOT before ?| '{reset,labels}' THEN ''
      WHEN kind = 'column' AND 'true' IN (before -> 'is_generated', after -> 'is_generated') THEN 'it is or was generated'
    END OFFSET 0) found (why)
  WHERE before IS NOT NULL AND NOT item @> '{"is_derived": true}' AND why IS NOT NULL;
END $$;

-- A partition's own key or identity that needs the NOT NULL of this column of its parent's, or NULL.
CREATE OR REPLACE FUNCTION undodb._partition_needing_not_null(rel oid, column_number int) RETURNS regclass
LANGUAGE sql STABLE AS $$
  SELECT part FROM pg_attribute parents, undodb._with_partitions(rel) part
  JOIN pg_attribute own ON own.attrelid = part
  WHERE (parents.attrelid, parents.attnum) = (rel, column_number) AND own.attname = parents.attname AND part <> rel
    AND (own.attidentity <> '' AND parents.attidentity = '' OR EXISTS (
      SELECT FROM pg_index WHERE indrelid = part AND own.attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]) AND (
        indisreplident OR indisprimary AND EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND contype = 'p' AND conparentid = 0))))
  LIMIT 1
$$;

-- What the change made or tied, and no command can take away again.
CREATE OR REPLACE FUNCTION undodb._irremovable(differences jsonb) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT format('undodb cannot take back the change to %s: %s', item ->> 'name', why)
  FROM (SELECT *, bool_or(kind = 'partition') OVER () AS is_partitioning FROM undodb._each_difference(differences)) d, LATERAL (
    SELECT CASE
      WHEN before ? 'is_fleeting' OR after ? 'is_fleeting'
        THEN CASE WHEN fate IS NULL OR item ? 'is_main' THEN 'it depends on a temporary object' END
      WHEN fate IS NOT NULL OR is_renamed THEN NULL
      WHEN before IS NULL AND after ? 'reaches_down' AND NOT EXISTS (
             SELECT FROM jsonb_path_query(differences, '$[*] ? (!exists(@.before)).after.key') made
             WHERE made #>> '{}' = replace(after ->> 'key', 'NOT NULL of', 'column'))
        THEN 'Postgres would also remove it from ' || undodb._partition_needing_not_null(
          (after ->> 'object_oid')::oid, split_part(after ->> 'key', '/', 2)::int) || ', whose key needs it'
      WHEN kind = 'partition' THEN (
        SELECT format('detaching leaves a copy of the constraint trigger %I, which has a FROM clause', tgname) FROM pg_trigger
        WHERE tgrelid = to_regclass(item ->> 'parent') AND CASE WHEN tgconstrrelid <> 0 THEN undodb._is_user_trigger(oid) END LIMIT 1)
      WHEN undodb._is_adopted(before, after) AND NOT is_partitioning THEN (
        SELECT format('it would have to be made again, and %s depends on it', pg_describe_object(classid, objid, 0)) FROM pg_depend
        WHERE deptype = 'n' AND (refclassid, refobjid) IN (
          SELECT 'pg_class'::regclass, (after ->> 'oid')::oid
          UNION ALL
          SELECT tableoid, oid FROM pg_constraint WHERE conrelid = (after ->> 'object_oid')::oid AND conindid = (after ->> 'oid')::oid) LIMIT 1)
    END OFFSET 0) found (why)
  WHERE why IS NOT NULL;
END $$;

-- The differences that can be taken back only nearly.
CREATE OR REPLACE FUNCTION undodb._caveats(differences jsonb) RETURNS SETOF text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN QUERY
  SELECT format('%s would not come back the same: %s', d -> 'before' ->> 'name', d -> 'before' ->> 'caveat')
  FROM jsonb_array_elements(differences) d
  WHERE d -> 'before' ? 'caveat' AND NOT d ? 'is_renamed'
    -- An index that a parent's has adopted is dropped with that, and made again.
    AND (undodb._needs_command(d -> 'before', d -> 'after') OR undodb._is_adopted(d -> 'before', d -> 'after'));
END $$;
