-- Small questions about the user's tables. Those that are asked often are in PL/pgSQL, which keeps its plans.

CREATE OR REPLACE FUNCTION undodb._table_name(rel oid) RETURNS text
LANGUAGE plpgsql STABLE SET quote_all_identifiers = off AS $$
BEGIN
  RETURN (
    SELECT format('%I.%I', n.nspname, c.relname)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = rel);
END $$;

-- How a statement names exactly the rows that the table's images cover.
CREATE OR REPLACE FUNCTION undodb._table_source(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT CASE WHEN relkind = 'p' THEN '' ELSE 'ONLY ' END || undodb._table_name(rel) FROM pg_class WHERE oid = rel);
END $$;

-- Immutable so that cached plans read the control file once. No backend outlives its cluster.
CREATE OR REPLACE FUNCTION undodb._database_identity() RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT format('%s/%s', system_identifier, d.oid) FROM pg_control_system(), pg_database d
  WHERE d.datname = current_database()
$$;

-- Names one incarnation of a table. It changes when the table is restored, and not when it is renamed.
CREATE OR REPLACE FUNCTION undodb._origin(rel oid) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT undodb._database_identity() || '/' || rel::text
$$;

-- The table and its partitions, at every level. Where most rows of pg_inherits have one parent, the planner would scan
-- them all for each partition.
CREATE OR REPLACE FUNCTION undodb._with_partitions(rel oid) RETURNS SETOF oid
LANGUAGE plpgsql STABLE ROWS 2 SET enable_seqscan = off AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = rel) THEN
    RETURN NEXT rel;
    RETURN;
  END IF;
  RETURN QUERY
  WITH RECURSIVE tree (relid) AS (
    SELECT rel
    UNION ALL
    SELECT i.inhrelid FROM tree, LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = tree.relid OFFSET 0) i
    WHERE (SELECT relispartition FROM pg_class WHERE oid = i.inhrelid)
  )
  SELECT relid FROM tree;
END $$;

-- The table and every table through which a write can reach its rows, nearest first.
CREATE OR REPLACE FUNCTION undodb._with_ancestors(rel oid) RETURNS TABLE (relid oid, distance int)
LANGUAGE plpgsql STABLE ROWS 2 SET enable_seqscan = off AS $$
#variable_conflict use_column
BEGIN
  IF NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = rel) THEN
    RETURN QUERY SELECT rel, 0;
    RETURN;
  END IF;
  RETURN QUERY
  WITH RECURSIVE line (relid, distance) AS (
    SELECT rel, 0
    UNION ALL
    SELECT i.inhparent, line.distance + 1 FROM line, LATERAL (SELECT inhparent FROM pg_inherits WHERE inhrelid = line.relid OFFSET 0) i
  )
  SELECT * FROM line;
END $$;

-- Every table joined to this one by partitioning or inheritance, itself included.
CREATE OR REPLACE FUNCTION undodb._family(rel oid) RETURNS SETOF oid
LANGUAGE sql STABLE ROWS 2 AS $$
  WITH RECURSIVE family (relid) AS (
    SELECT rel
    UNION
    SELECT tree FROM family, LATERAL (
      SELECT inhparent FROM pg_inherits WHERE inhrelid = family.relid
      UNION ALL
      SELECT inhrelid FROM pg_inherits WHERE inhparent = family.relid) relatives (tree)
  )
  SELECT relid FROM family
$$;

CREATE OR REPLACE FUNCTION undodb._base_type(type_id oid) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT CASE WHEN typtype = 'd' THEN undodb._base_type(typbasetype) ELSE oid END
          FROM pg_type WHERE oid = type_id);
END $$;

CREATE OR REPLACE FUNCTION undodb._column_names(rel oid, numbers int2[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT ARRAY(SELECT a.attname::text FROM unnest(numbers) WITH ORDINALITY k (attnum, n)
                 JOIN pg_attribute a ON a.attrelid = rel AND a.attnum = k.attnum ORDER BY k.n));
END $$;

CREATE OR REPLACE FUNCTION undodb._column_order(rel oid) RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT attname::text FROM pg_attribute
               WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
$$;

-- In order of name, since a restored column changes its place.
CREATE OR REPLACE FUNCTION undodb._stored_columns(rel oid) RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT attname::text FROM pg_attribute
               WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attname)
$$;

-- Unique indexes on plain columns, best first. One "identifies" rows if none of its columns can be NULL.
CREATE OR REPLACE FUNCTION undodb._keys(rel oid)
RETURNS TABLE (index_id oid, columns text[], identifies boolean, is_referenced boolean)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
  RETURN QUERY
  SELECT i.indexrelid, undodb._column_names(rel, k.numbers), k.identifies,
         EXISTS (SELECT FROM pg_depend d JOIN pg_constraint f ON f.oid = d.objid AND f.contype = 'f'
                 WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = i.indexrelid
                   AND d.classid = 'pg_constraint'::regclass)
  FROM pg_index i, LATERAL (
    SELECT (i.indkey::int2[])[0:i.indnkeyatts - 1], bool_and(a.attnotnull) FROM pg_attribute a
    WHERE a.attrelid = rel AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])) k (numbers, identifies)
  WHERE i.indrelid = rel AND i.indisunique AND i.indisvalid AND i.indexprs IS NULL AND i.indpred IS NULL
  ORDER BY i.indisprimary DESC, k.identifies DESC, i.indexrelid;
END $$;

CREATE OR REPLACE FUNCTION undodb._key_columns(rel oid) RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT coalesce((SELECT columns FROM undodb._keys(rel) WHERE identifies LIMIT 1), '{}')
$$;

CREATE OR REPLACE FUNCTION undodb._is_user_schema(schema_name name) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT NOT starts_with(schema_name, 'pg_') AND schema_name NOT IN ('information_schema', 'undodb')
$$;

CREATE OR REPLACE FUNCTION undodb._is_allowed(allowed_kind text, allowed_name text) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM undodb.allowances WHERE kind = allowed_kind AND name = allowed_name)
$$;

-- Whether writes to the table, or to one that it is part of, are known to be harmless.
CREATE OR REPLACE FUNCTION undodb._is_allowed_table(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM undodb._with_ancestors(rel) WHERE undodb._is_allowed('table', undodb._table_name(relid)))
      OR undodb._is_repack_table(rel)
$$;

-- Postgres 14 marks a partition's copy of a user's trigger internal, like those that enforce constraints.
CREATE OR REPLACE FUNCTION undodb._is_user_trigger(trigger_id oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT t.tgfoid <> ALL (undodb._recorders())
       AND (NOT t.tgisinternal OR (t.tgparentid <> 0 AND p.proname !~ '^(RI_FKey_|unique_key_recheck$)'))
    FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid WHERE t.oid = trigger_id);
END $$;

CREATE OR REPLACE FUNCTION undodb._operator_sql(operator_id oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator WHERE oid = operator_id);
END $$;

-- A partition whose owner lacks the rights of the table's owner. Its checks and index expressions would run
-- with those rights in any statement on the table.
CREATE OR REPLACE FUNCTION undodb._outsiders_partition(rel oid) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
DECLARE
  table_owner oid := (SELECT relowner FROM pg_class WHERE oid = rel AND relkind = 'p');
BEGIN
  IF table_owner IS NULL THEN
    RETURN NULL;
  END IF;
  RETURN (SELECT min(part) FROM undodb._with_partitions(rel) part
          WHERE NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = part), table_owner, 'MEMBER'));
END $$;

-- Where each of the table's own sequences stands, by column, since RESTART IDENTITY is about to lose that.
CREATE OR REPLACE FUNCTION undodb._owned_sequences(rel oid) RETURNS TABLE (column_number int, sequence_id oid)
LANGUAGE sql STABLE AS $$
  SELECT d.refobjsubid, d.objid FROM pg_depend d JOIN pg_sequence s ON s.seqrelid = d.objid
  WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = rel AND d.classid = 'pg_class'::regclass
    AND d.deptype IN ('a', 'i')
$$;

-- The next value that a sequence will give.
CREATE OR REPLACE FUNCTION undodb._sequence_position(sequence_id oid) RETURNS numeric
LANGUAGE plpgsql AS $$
DECLARE
  next_value numeric;
BEGIN
  EXECUTE format('SELECT last_value::numeric + is_called::int * $1 FROM %s', sequence_id::regclass)
  INTO next_value USING (SELECT seqincrement FROM pg_sequence WHERE seqrelid = sequence_id);
  RETURN next_value;
END $$;

CREATE OR REPLACE FUNCTION undodb._keeps_one_snapshot() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
$$;
