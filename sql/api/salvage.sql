-- Copies the old rows that an action saved into plain tables, for when no undo can put them back.

-- The first of these types that still exists, reads the column's text exactly, and runs no user's code to do so.
CREATE OR REPLACE FUNCTION undodb._salvaged_type(rel regclass, column_name text, type_names text[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  type_name text;
  is_exact boolean;
BEGIN
  FOREACH type_name IN ARRAY type_names LOOP
    BEGIN
      CONTINUE WHEN EXISTS (SELECT FROM undodb._nested_types(ARRAY[type_name::regtype::oid]) nested JOIN pg_type t ON t.oid = nested
                            WHERE t.oid >= 16384 AND (typtype NOT IN ('b', 'e') OR EXISTS (
                              SELECT FROM pg_cast WHERE castsource = 'text'::regtype AND casttarget = t.oid AND castmethod = 'f')));
      EXECUTE format('SELECT NOT EXISTS (SELECT FROM %s WHERE concat(%I::%s) COLLATE "C" <> %2$I)', rel, column_name, type_name) INTO is_exact;
      IF is_exact THEN
        RETURN type_name;
      END IF;
    EXCEPTION WHEN data_exception OR syntax_error_or_access_rule_violation OR invalid_schema_name THEN
      NULL;
    END;
  END LOOP;
  RETURN NULL;
END $$;

-- Only its new owner may read it, whatever the default privileges say.
CREATE OR REPLACE FUNCTION undodb._hand_over(rel regclass) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('REVOKE ALL ON %s FROM %s', rel, concat_ws(', ', 'PUBLIC', (
    SELECT string_agg(DISTINCT undodb._grantee(grantee), ', ') FROM pg_class, aclexplode(relacl) WHERE oid = rel AND grantee <> relowner)));
  EXECUTE format(CASE WHEN pg_has_role(session_user, 'MEMBER') THEN 'ALTER TABLE %s OWNER TO %I' ELSE 'GRANT ALL ON %s TO %I' END,
                 rel, session_user);
END $$;

-- Makes one table from the images of these layouts, which are shown alike. Returns its number of rows.
CREATE OR REPLACE FUNCTION undodb._salvage_table(target text, action_ids bigint[], layout_ids bigint[], display jsonb) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
  copied bigint;
  retyping text;
BEGIN
  EXECUTE (
    SELECT format('CREATE TABLE %s AS SELECT %s FROM (SELECT id, unnest(before) AS image FROM undodb.all_changes '
                  'WHERE action = ANY ($1) AND layout = ANY ($2) ORDER BY id) images, undodb._fields(image) fields', target,
                  string_agg(format('%s COLLATE "default" AS %I', CASE c ->> 'shown' WHEN 'masked' THEN '''***''::text'
                                                                  ELSE format('undodb._unquote(fields[%s])', n) END, c ->> 'name'), ', ' ORDER BY n))
    FROM jsonb_array_elements(display -> 'columns') WITH ORDINALITY e (c, n) WHERE c ->> 'shown' <> 'hidden')
  USING action_ids, layout_ids;
  GET DIAGNOSTICS copied = ROW_COUNT;
  SELECT string_agg(format('ALTER %I TYPE %s USING %1$I::%2$s', c ->> 'name', type_name), ', ') INTO retyping
  FROM undodb.layouts l, ROWS FROM (jsonb_array_elements(display -> 'columns'), jsonb_array_elements(l.columns)) e (c, stored),
       undodb._salvaged_type(target::regclass, c ->> 'name', ARRAY[stored ->> 'type', stored ->> 'base']) type_name
  WHERE l.id = layout_ids[1] AND c ->> 'shown' = 'plain' AND type_name <> 'text';
  IF retyping IS NOT NULL THEN
    EXECUTE format('ALTER TABLE %s %s', target, retyping);
  END IF;
  PERFORM undodb._hand_over(target::regclass);
  RETURN copied;
END $$;

CREATE OR REPLACE FUNCTION undodb._open_schema_for_salvage(schema_name name) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF (schema_name <> '' AND undodb._is_user_schema(schema_name)) IS NOT TRUE THEN
    PERFORM undodb._fail('22023', 'Name a schema for the copies, such as rescued.');
  ELSIF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = schema_name) THEN
    EXECUTE format(CASE WHEN pg_has_role(session_user, 'MEMBER') THEN 'CREATE SCHEMA %I AUTHORIZATION %I'
                        ELSE 'CREATE SCHEMA %I; GRANT ALL ON SCHEMA %1$I TO %2$I' END, schema_name, session_user);
  ELSIF NOT has_schema_privilege(session_user, schema_name, 'CREATE') THEN
    PERFORM undodb._fail('42501', format('%I may not create tables in %I. Name a new schema.', session_user, schema_name));
  END IF;
END $$;

-- Each table gets its old name. One that was saved with two sets of columns, or has a namesake, gets a number too.
CREATE OR REPLACE FUNCTION undodb.salvage(handle text, schema text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off /* pinned settings */ AS $$
DECLARE
  outer_state text := coalesce(current_setting('undodb.own_ddl', true), '');
  action_ids bigint[];
  source record;
  target text;
  tables jsonb := '[]';
BEGIN
  PERFORM undodb._require_operator('salvage rows');
  action_ids := ARRAY(SELECT id FROM undodb._actions_under(handle));
  PERFORM set_config('undodb.own_ddl', 'on', true);
  FOR source IN
    SELECT display, layout_ids, name, row_number() OVER (PARTITION BY name ORDER BY layout_ids) AS number FROM (
      SELECT display, array_agg(l.id ORDER BY l.id), (parse_ident(display ->> 'table'))[2] FROM undodb.layouts l, undodb._display(l) display
      WHERE l.id IN (SELECT layout FROM undodb.all_changes WHERE action = ANY (action_ids) AND cardinality(before) > 0)
      GROUP BY display) sources (display, layout_ids, name)
  LOOP
    PERFORM undodb._open_schema_for_salvage(schema::name);
    target := format('%I.%I', schema, CASE source.number WHEN 1 THEN source.name ELSE left(source.name, 55) || '_' || source.number END);
    IF NOT source.display @? '$.columns[*] ? (@.shown != "hidden")' THEN
      PERFORM undodb._fail('42501', format('%I may not read the rows of %s. Connect as the role that installed undodb.',
                                           session_user, source.display ->> 'table'));
    ELSIF to_regclass(target) IS NOT NULL THEN
      PERFORM undodb._fail('42P07', format('%s exists already. Nothing was copied. Name another schema.', target));
    END IF;
    tables := tables || jsonb_build_object('table', target, 'rows', undodb._salvage_table(target, action_ids, source.layout_ids, source.display));
  END LOOP;
  PERFORM set_config('undodb.own_ddl', outer_state, true);
  RETURN jsonb_build_object('tables', tables);
END $$;

CREATE OR REPLACE FUNCTION undodb.salvage(handle uuid, schema text) RETURNS jsonb
LANGUAGE sql AS $$
  SELECT undodb.salvage(handle::pg_catalog.text, schema)
$$;
