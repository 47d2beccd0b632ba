-- What extensions and hosting providers keep in the application's database.

-- The extension that made the table's schema, or NULL. pg_repack and TimescaleDB create tables there as they work.
CREATE OR REPLACE FUNCTION undodb._schemas_extension(rel oid) RETURNS name
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT e.extname FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid
          WHERE d.classid = 'pg_namespace'::regclass AND d.objid = (SELECT relnamespace FROM pg_class WHERE oid = rel)
            AND d.deptype = 'e');
END $$;

CREATE OR REPLACE FUNCTION undodb._belongs_to_extension(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = rel AND deptype = 'e')
      OR undodb._schemas_extension(rel) IS NOT NULL;
END $$;

-- pg_repack's copy of a table, or its log of the writes that the copy still lacks. Neither holds anything of its own.
CREATE OR REPLACE FUNCTION undodb._is_repack_table(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT undodb._schemas_extension(rel) IS NOT DISTINCT FROM 'pg_repack'
$$;

-- The product that keeps the table's rows in shards or chunks of its own, or NULL. Only a superuser's table is
-- taken for that product's catalog, since reading anyone else's could run their code.
CREATE OR REPLACE FUNCTION undodb._keeper_of_rows(rel oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  keeper record;
  is_listed boolean;
BEGIN
  FOR keeper IN
    SELECT product, c.oid::regclass AS catalog, condition
    FROM (VALUES ('Citus', 'pg_catalog'::name, 'pg_dist_partition'::name, 'k.logicalrelid = c.oid'),
                 ('TimescaleDB', '_timescaledb_catalog', 'hypertable', '(k.schema_name, k.table_name) = (n.nspname, c.relname)')
         ) known (product, schema_name, table_name, condition)
    JOIN pg_class c ON c.relname = table_name AND c.relkind = 'r'
    WHERE (SELECT nspname = schema_name FROM pg_namespace WHERE oid = c.relnamespace)
      AND (SELECT rolsuper FROM pg_roles WHERE oid = c.relowner)
      AND has_schema_privilege(c.relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
  LOOP
    EXECUTE format('SELECT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN %s k ON %s
                                   WHERE c.oid = ANY ($1))', keeper.catalog, keeper.condition)
    INTO is_listed USING ARRAY(SELECT relid FROM undodb._with_ancestors(rel));
    IF is_listed THEN
      RETURN keeper.product;
    END IF;
  END LOOP;
  RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION undodb._rows_kept_elsewhere(rel oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT undodb._keeper_of_rows(rel) IS NOT NULL
$$;

-- The roles that supautils keeps for Supabase's own services. A star in its list is no part of the name.
CREATE OR REPLACE FUNCTION undodb._reserved_roles() RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(SELECT btrim(entry, ' "*') FROM string_to_table(current_setting('supautils.reserved_roles', true), ',') entry)
$$;

-- Whether the table or sequence is the provider's: no grant that the installer can get would put it within reach.
CREATE OR REPLACE FUNCTION undodb._is_providers(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN NOT undodb._can_act_as_owner(rel) AND (
    SELECT o.rolname::text = ANY (undodb._reserved_roles())
        OR o.rolname ~ '^(supabase_.*admin|rdsadmin|cloudsqladmin|alloydbadmin|azuresu|cloud_admin)$'
        OR undodb._belongs_to_extension(rel) OR (o.rolsuper AND n.nspowner = o.oid AND n.nspname <> 'public')
    FROM pg_class c JOIN pg_roles o ON o.oid = c.relowner JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = rel);
END $$;

-- Whether supautils keeps undodb's event triggers from firing for the role's commands.
CREATE OR REPLACE FUNCTION undodb._skips_event_triggers(role_name name) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF coalesce(current_setting('supautils.reserved_roles', true), current_setting('supautils.privileged_role', true)) IS NULL THEN
    RETURN false;
  END IF;
  RETURN EXISTS (
    SELECT FROM pg_roles r, pg_roles installer WHERE r.rolname = role_name AND installer.oid = undodb._installer()
      AND CASE WHEN r.rolsuper THEN r.oid <> installer.oid
               ELSE NOT installer.rolsuper AND role_name::text = ANY (undodb._reserved_roles()) END);
END $$;
