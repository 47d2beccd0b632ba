-- No command takes a label from an enum, a column from a view or a default from a function's argument. Such an object is
-- dropped and made again. What depends on it goes too, and undodb._mending_commands brings that back.

-- The command that drops one more thing that keeps an enum's columns from changing type, or NULL.
CREATE OR REPLACE FUNCTION undodb._next_enum_dependant(type_id oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT command FROM (
    SELECT classid, objid, true FROM pg_type t JOIN pg_depend ON refclassid = t.tableoid AND refobjid IN (t.oid, t.typarray)
    WHERE t.oid = type_id
    UNION ALL
    SELECT classid, objid, false FROM undodb._enum_columns(type_id)
    JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = rel AND refobjsubid = column_number
  ) dependants (class, id, names_the_type), pg_identify_object(class, id, 0) o, LATERAL (
    SELECT CASE
      WHEN o.type = 'default value' THEN (
        SELECT format('ALTER TABLE ONLY %s ALTER %I DROP DEFAULT', adrelid::regclass, attname) FROM pg_attrdef
        JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum WHERE oid = id)
      WHEN o.type = 'table constraint' THEN (
        SELECT format('ALTER TABLE %s DROP CONSTRAINT %I CASCADE', conrelid::regclass, conname) FROM pg_constraint
        WHERE oid = id AND coninhcount = 0 AND conparentid = 0 AND (names_the_type OR contype IN ('c', 'f')))
      WHEN o.type = 'domain constraint' THEN (
        SELECT format('ALTER DOMAIN %s DROP CONSTRAINT %I', contypid::regtype, conname) FROM pg_constraint WHERE oid = id)
      WHEN o.type = 'rule' THEN (
        SELECT CASE WHEN rulename <> '_RETURN' THEN 'DROP RULE ' || o.identity
                    ELSE format('DROP %s %s CASCADE', (pg_identify_object('pg_class'::regclass, ev_class, 0)).type, ev_class::regclass) END
        FROM pg_rewrite WHERE oid = id)
      WHEN o.type = 'index' THEN (SELECT 'DROP INDEX ' || o.identity FROM pg_class WHERE oid = id AND names_the_type AND NOT relispartition)
      WHEN o.type = 'trigger' THEN (SELECT 'DROP TRIGGER ' || o.identity FROM pg_trigger WHERE oid = id AND tgparentid = 0)
      WHEN o.type = 'statistics object' THEN 'DROP STATISTICS ' || o.identity
      WHEN o.type IN ('view', 'materialized view', 'function', 'procedure', 'policy') THEN format('DROP %s %s CASCADE', o.type, o.identity)
    END) found (command)
  WHERE command IS NOT NULL LIMIT 1
$$;

CREATE OR REPLACE FUNCTION undodb._rebuild_enum(command jsonb, type_id oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  name text := undodb._object_name(command);
  dropping text;
  altering record;
BEGIN
  LOOP
    dropping := undodb._next_enum_dependant(type_id);
    EXIT WHEN dropping IS NULL;
    EXECUTE dropping;
  END LOOP;
  EXECUTE format('ALTER TYPE %s RENAME TO %I', name, 'undodb_' || type_id);
  PERFORM undodb._run_as_its_owner(command, command ->> 'sql');
  FOR altering IN
    SELECT rel, string_agg(format('ALTER %I TYPE %s%s USING %1$I::pg_catalog.text%3$s::%2$s%3$s', attname, name,
                                  CASE WHEN atttypid <> type_id THEN '[]' END), ', ') AS actions
    FROM undodb._enum_columns(type_id) JOIN pg_attribute ON attrelid = rel AND attnum = column_number WHERE attinhcount = 0 GROUP BY rel
  LOOP
    BEGIN
      PERFORM undodb._as_owner(altering.rel, format('ALTER TABLE %s %s', altering.rel::regclass, altering.actions), false);
    EXCEPTION WHEN invalid_text_representation THEN
      RAISE SQLSTATE 'UDX01' USING MESSAGE = format('a row of %s uses the label that would go', altering.rel::regclass),
        TABLE = altering.rel::regclass::text;
    END;
  END LOOP;
  EXECUTE format('DROP TYPE %s', type_id::regtype);
END $$;

CREATE OR REPLACE FUNCTION undodb._rebuild(command jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  object undodb.object := ((command ->> 'class')::oid, CASE command ->> 'kind'
    WHEN 'type' THEN undodb._object_name(command)::regtype::oid
    WHEN 'view' THEN undodb._object_name(command)::regclass::oid
    ELSE substr(command ->> 'name', length('function ') + 1)::regprocedure::oid END);
  obstacle text := undodb._why_unrebuildable(object);
BEGIN
  IF obstacle IS NOT NULL THEN
    RAISE SQLSTATE 'UDX01' USING MESSAGE = obstacle;
  ELSIF command ? 'labels' THEN
    PERFORM undodb._rebuild_enum(command, object.id);
  ELSE
    EXECUTE (command -> 'present' ->> 'unmake') || ' CASCADE';
    PERFORM undodb._run_as_its_owner(command, command ->> 'sql');
  END IF;
END $$;
