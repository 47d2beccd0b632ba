-- The items of an extension: what pg_dump keeps of it. Its members come back with it.

-- The rows that users have put in one of its tables. "condition" is the extension's own SQL for telling them.
CREATE OR REPLACE FUNCTION undodb._extension_rows_item(c pg_class, condition text) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := c.oid::regclass;
  images text[];
BEGIN
  IF NOT (SELECT rolsuper OR rolname = current_user FROM pg_roles WHERE oid = c.relowner)
     OR NOT has_table_privilege(c.oid, 'SELECT') OR pg_table_size(c.oid) > pg_size_bytes('64 MB') THEN
    RETURN NEXT undodb._item('rows of', c.oid::text, name, 16, NULL, NULL, '{"is_incidental": true}');
    RETURN;
  END IF;
  EXECUTE format('SELECT array_agg(image ORDER BY image) FROM (SELECT %s FROM ONLY %s %s) found (image)',
                 undodb._image_sql(c.oid, name), name, condition) INTO images;
  IF images IS NOT NULL THEN
    RETURN NEXT undodb._item(
      'rows of', c.oid::text, name, 16,
      format('INSERT INTO %s OVERRIDING SYSTEM VALUE SELECT * FROM unnest(%L::%1$s[]) ON CONFLICT DO NOTHING', name, images),
      NULL, '{"by_installer": true}');
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._extension_items(e pg_extension) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  object text := format('EXTENSION %I', e.extname);
BEGIN
  RETURN NEXT undodb._item(
    'extension', e.oid::text, quote_ident(e.extname), 15,
    format('CREATE %s SCHEMA %s VERSION %L', object, e.extnamespace::regnamespace, e.extversion), 'DROP ' || object,
    jsonb_build_object('is_main', true, 'fixed', e.extversion, 'owner', pg_get_userbyid(e.extowner),
                       'reset', format('ALTER %s SET SCHEMA %s', object, e.extnamespace::regnamespace))
    || CASE WHEN pg_has_role(e.extowner, 'MEMBER') THEN '{}' ELSE '{"by_installer": true}' END::jsonb);
  RETURN QUERY SELECT item || '{"by_installer": true}' FROM undodb._comment_items('pg_extension', e.oid, 0, object) item;
  RETURN QUERY SELECT undodb._extension_rows_item(c, condition)
  FROM unnest(e.extconfig, e.extcondition) config (rel, condition) JOIN pg_class c ON c.oid = rel AND relkind = 'r';
  -- Privileges on its members, where they are not those that its script gave.
  RETURN QUERY
  SELECT undodb._privileges_item('member ' || objid, member, member, owner, acl, acl_kind) FROM pg_depend d, LATERAL (
    SELECT CASE relkind WHEN 'S' THEN 'SEQUENCE ' ELSE 'TABLE ' END || oid::regclass, relowner, relacl, 'r'::"char"
    FROM pg_class WHERE classid = tableoid AND oid = objid
    UNION ALL
    SELECT 'ROUTINE ' || oid::regprocedure, proowner, proacl, 'f' FROM pg_proc WHERE classid = tableoid AND oid = objid
    OFFSET 0) members (member, owner, acl, acl_kind)
  WHERE refclassid = 'pg_extension'::regclass AND refobjid = e.oid AND deptype = 'e' AND acl IS NOT NULL
    AND NOT EXISTS (SELECT FROM pg_init_privs WHERE objoid = objid AND classoid = classid AND objsubid = 0 AND initprivs = acl);
END $$;
