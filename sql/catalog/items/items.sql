-- An object as a list of parts, each with the SQL that makes and unmakes it. A schema change is the difference
-- between two such lists. A part has:
--   key       what stays the same through a rename: its kind and OIDs
--   name      what stays the same through a restore, such as "index public.unpaid"
--   rank      parts are made in rising order, and unmade in falling order
--   make, unmake, and reset (where a changed part can be set back in place)
--   caveat    how it would differ once made again, which makes the step irreversible
--   gist      what is compared; by default, make
--   schema, root, owner, table_id    of its root
-- and may have:
--   is_main        it stands for the root itself
--   is_inherited   Postgres makes and unmakes it along with its parent's
--   is_parents     it goes with its parent's, but is made by itself
--   is_link        it ties the table to another, so it is unmade even if the table is about to go
--   is_derived     it comes and goes with a view's query
--   is_incidental  a later change to it is no reason to keep its object
--   by_installer   the installer runs its SQL, in place of the root's owner
--   restarted      a number that changes when a sequence is restarted
--
-- The ranks:
--    0 an unknown object          33 table and column settings    65 view
--    1 schema                     35 (the saved rows)             66 materialized view
--    5 owner                      40 default                      67 its storage and indexes
--   15 extension                  41 NOT NULL                     70 trigger, rule, policy, a view's default
--   20 type                       42 identity sequence            72 state of a trigger or rule
--   22 valid domain constraint    43 a sequence's column          75 index settings, clustering, statistics
--   25 function                   45 check, NOT VALID domain's    80 row security, replica identity
--   28 sequence                   54 key, index; one less for     85 comment, security label
--   30 table                         each level of partitions     90 privileges, and 91 a column's
--   32 column, and its saved      55 attachment of a partition    92 publication
--      values                     60 foreign key                  95 default privileges
-- A sequence's position is set one rank after the sequence.
--
-- The small functions here are PL/pgSQL, which keeps its plans: they run for every part of every statement.

CREATE OR REPLACE FUNCTION undodb._part(kind text, key text, name text, rank int, make text, unmake text,
                                        extra jsonb DEFAULT '{}')
RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN jsonb_strip_nulls(jsonb_build_object('kind', kind, 'key', kind || ' ' || key, 'name', kind || ' ' || name,
                                              'rank', rank, 'make', make, 'unmake', unmake, 'gist', make) || extra);
END $$;

CREATE OR REPLACE FUNCTION undodb._root_name(part jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT concat(quote_ident(part ->> 'schema') || '.', quote_ident(part ->> 'root'))
$$;

-- An expression that is printed, parsed and printed again can have its casts and brackets in other places.
CREATE OR REPLACE FUNCTION undodb._gist(part jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT regexp_replace(coalesce(part ->> 'gist', ''), $re$::(character varying|text|bpchar)(\[\])?|[()]$re$, '', 'g')
$$;

CREATE OR REPLACE FUNCTION undodb._comment_part(class regclass, id oid, sub int, object text) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY
  SELECT undodb._part('comment on', concat_ws('/', class, id, sub), object, 85,
                      format('COMMENT ON %s IS %L', object, description),
                      format('COMMENT ON %s IS NULL', object), '{"is_incidental": true}')
  FROM pg_description WHERE objoid = id AND classoid = class AND objsubid = sub
  UNION ALL
  SELECT undodb._part('security label on', concat_ws('/', class, id, sub, provider), object, 85,
                      format('SECURITY LABEL FOR %I ON %s IS %L', provider, object, label),
                      format('SECURITY LABEL FOR %I ON %s IS NULL', provider, object))
  FROM pg_seclabel WHERE objoid = id AND classoid = class AND objsubid = sub;
END $$;

CREATE OR REPLACE FUNCTION undodb._grantee(role_id oid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE role_id WHEN 0 THEN 'PUBLIC' ELSE role_id::regrole::text END
$$;

-- "template" takes the privilege and the grantee. The order of the grants is kept, since pg_dump shows it.
CREATE OR REPLACE FUNCTION undodb._grants_sql(acl aclitem[], template text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT string_agg(format(template, privilege_type, undodb._grantee(grantee))
                      || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END, '; ' ORDER BY ordinality)
    FROM aclexplode(nullif(acl, '{}')) WITH ORDINALITY);
END $$;

CREATE OR REPLACE FUNCTION undodb._grantees(acl aclitem[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT string_agg(DISTINCT undodb._grantee(grantee), ', ') FROM aclexplode(nullif(acl, '{}')));
END $$;

-- Who granted a privilege is left out: a restore grants all of them as the owner.
CREATE OR REPLACE FUNCTION undodb._acl_gist(acl aclitem[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT coalesce(
      string_agg(DISTINCT concat_ws(' ', undodb._grantee(grantee), privilege_type, is_grantable), ', '), '')
    FROM aclexplode(nullif(acl, '{}')));
END $$;

CREATE OR REPLACE FUNCTION undodb._acl_caveat(acl aclitem[], owner oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT 'the owner would grant what another role has granted'
          FROM aclexplode(nullif(acl, '{}')) WHERE grantor <> owner LIMIT 1);
END $$;

-- The comment, owner and privileges of a root. "granted" is how GRANT names it.
CREATE OR REPLACE FUNCTION undodb._common_parts(class regclass, id oid, object text, granted text, owner oid,
                                                acl aclitem[], acl_kind "char")
RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
  effective aclitem[] := coalesce(acl, acldefault(acl_kind, owner));
BEGIN
  RETURN QUERY SELECT undodb._comment_part(class, id, 0, object);
  RETURN NEXT undodb._part('owner of', class || '/' || id, object, 5,
                           format('ALTER %s OWNER TO %s', object, owner::regrole), NULL,
                           '{"is_incidental": true, "by_installer": true}');
  RETURN NEXT undodb._part('privileges on', class || '/' || id, object, 90, coalesce(
    undodb._grants_sql(effective, 'GRANT %s ON ' || replace(granted, '%', '%%') || ' TO %s'), ''), NULL,
    jsonb_build_object('gist', undodb._acl_gist(effective), 'granted', granted, 'grantees', undodb._grantees(effective),
                       'caveat', undodb._acl_caveat(acl, owner),
                       'is_default', acl IS NULL, 'is_incidental', true, 'by_installer', true));
END $$;

CREATE OR REPLACE FUNCTION undodb._renamable(command text, own_name name) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN jsonb_build_object('rename', command, 'own_name', own_name);
END $$;

CREATE OR REPLACE FUNCTION undodb._parts_of_root(class oid, id oid) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  CASE class::regclass::text
    WHEN 'pg_class' THEN
      RETURN QUERY
      SELECT part || jsonb_build_object('schema', nspname, 'root', relname, 'owner', pg_get_userbyid(relowner))
                  || (SELECT jsonb_strip_nulls(jsonb_build_object('table_id', undodb._table_id(id))))
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, undodb._relation_parts(c) part WHERE c.oid = id;
    WHEN 'pg_type' THEN
      RETURN QUERY
      SELECT part || jsonb_build_object('schema', nspname, 'root', typname, 'owner', pg_get_userbyid(typowner))
      FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace, undodb._type_parts(t) part WHERE t.oid = id;
    WHEN 'pg_proc' THEN
      RETURN QUERY
      SELECT part || jsonb_build_object('schema', nspname, 'root', proname, 'owner', pg_get_userbyid(proowner))
      FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace, undodb._function_parts(p) part WHERE p.oid = id;
    WHEN 'pg_namespace' THEN
      RETURN QUERY SELECT part || jsonb_build_object('root', nspname, 'by_installer', true)
      FROM pg_namespace n, undodb._schema_parts(n) part WHERE n.oid = id;
    WHEN 'pg_extension' THEN
      RETURN QUERY SELECT part || jsonb_build_object('root', extname, 'by_installer', true)
      FROM pg_extension e, undodb._extension_parts(e) part WHERE e.oid = id;
    ELSE
      RETURN QUERY SELECT undodb._part('the', class || '/' || id, description, 0, NULL, NULL, '{"is_main": true}')
      FROM pg_describe_object(class, id, 0) description WHERE description IS NOT NULL;
  END CASE;
END $$;

-- Every name is printed with its schema, and every constant in one form.
CREATE OR REPLACE FUNCTION undodb._parts(roots jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on
SET plan_cache_mode = force_generic_plan SET jit = off /* pinned settings */ AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_agg(part || jsonb_build_object('class', class::bigint, 'root_oid', id::bigint)
                                    ORDER BY id, n), '[]')
          FROM undodb._each_root(roots), undodb._parts_of_root(class, id) WITH ORDINALITY parts (part, n));
END $$;

-- "names" is [[schema, name]], with no schema for a schema or an extension.
CREATE OR REPLACE FUNCTION undodb._roots_named(names jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
  SELECT coalesce(jsonb_agg(undodb._root(class, id)), '[]')
  FROM jsonb_array_elements(names) named, undodb._objects_named((named ->> 1)::name)
  WHERE schema_name::text IS NOT DISTINCT FROM named ->> 0
$$;
