-- The items of a schema.

CREATE OR REPLACE FUNCTION undodb._schema_items(n pg_namespace) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  object text := format('SCHEMA %I', n.nspname);
BEGIN
  RETURN NEXT undodb._item('schema', n.oid::text, quote_ident(n.nspname), 1, 'CREATE ' || object, 'DROP ' || object,
                           undodb._main_traits(object, n.nspname, NULL));
  RETURN QUERY SELECT undodb._common_items('pg_namespace', n.oid, object, object, n.nspowner, n.nspacl, 'n');
  RETURN QUERY SELECT undodb._default_privileges_items(n.oid);
END $$;
