-- The items of a sequence.

-- [last_value, is_called], or NULL if the installer may not read it.
CREATE OR REPLACE FUNCTION undodb._sequence_state(sequence_id oid) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  last_value bigint;
  state jsonb;
BEGIN
  IF NOT has_sequence_privilege(sequence_id, 'SELECT') THEN
    RETURN NULL;
  END IF;
  last_value := pg_sequence_last_value(sequence_id);
  IF last_value IS NOT NULL THEN
    RETURN jsonb_build_array(last_value, true);
  END IF;
  IF has_schema_privilege((SELECT relnamespace FROM pg_class WHERE oid = sequence_id), 'USAGE') THEN
    EXECUTE format('SELECT jsonb_build_array(last_value, is_called) FROM %s', sequence_id::regclass) INTO state;
  END IF;
  RETURN state;
END $$;

-- "position" is not compared, since it moves all the time. "restarted" changes when a command moves it.
CREATE OR REPLACE FUNCTION undodb._sequence_items(c pg_class, main jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  options text;
  type_name text;
  holder record;
BEGIN
  SELECT format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s',
                seqincrement, seqmin, seqmax, seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END),
         seqtypid::regtype INTO options, type_name
  FROM pg_sequence WHERE seqrelid = c.oid;
  SELECT attrelid::regclass AS rel, attname, deptype,
         CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END AS generated INTO holder
  FROM pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
  WHERE classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = 'pg_class'::regclass
    AND deptype IN ('a', 'i');
  main := main || jsonb_build_object(
    'reset', format('ALTER SEQUENCE %s AS %s %s', name, type_name, options), 'follows_table', FOUND,
    'restarted', c.relfilenode::bigint, 'position', undodb._sequence_state(c.oid), 'variant', type_name || ' ' || c.relpersistence::text,
    'persistence', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED' ELSE 'LOGGED' END);
  IF holder.deptype = 'i' THEN
    RETURN NEXT undodb._item('sequence', c.oid::text, name, 42,
      format('ALTER TABLE %s ALTER %I ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)', holder.rel, holder.attname,
             holder.generated, name, options),
      format('ALTER TABLE %s ALTER %I DROP IDENTITY', holder.rel, holder.attname), main || jsonb_build_object(
        'reset', format('%s; ALTER TABLE %s ALTER %I SET GENERATED %s', main ->> 'reset', holder.rel, holder.attname,
                        holder.generated)));
    RETURN;
  END IF;
  RETURN NEXT undodb._item('sequence', c.oid::text, name, 28,
                           format('CREATE %sSEQUENCE %s AS %s %s', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED ' END,
                                  name, type_name, options),
                           'DROP SEQUENCE ' || name, main);
  IF holder.deptype = 'a' THEN
    RETURN NEXT undodb._item('column of sequence', c.oid::text, name, 43,
                             format('ALTER SEQUENCE %s OWNED BY %s.%I', name, holder.rel, holder.attname),
                             format('ALTER SEQUENCE %s OWNED BY NONE', name), '{"is_link": true}');
  END IF;
END $$;
