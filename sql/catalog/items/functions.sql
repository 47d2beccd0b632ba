-- The items of a function or procedure. An aggregate cannot be brought back.

-- Why the function's owner, who would make it again, may not. NULL if nothing forbids that.
CREATE OR REPLACE FUNCTION undodb._why_beyond_its_owner(p pg_proc) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN CASE
    WHEN (SELECT rolsuper FROM pg_roles WHERE oid = p.proowner) THEN NULL
    WHEN NOT (SELECT lanpltrusted FROM pg_language WHERE oid = p.prolang) THEN 'only a superuser may use its language'
    WHEN p.prosupport <> 0 THEN 'only a superuser may give it a support function'
    WHEN p.proleakproof AND NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN 'only a superuser may make it leakproof'
  END;
END $$;

CREATE OR REPLACE FUNCTION undodb._function_items(p pg_proc) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := p.oid::regprocedure;
  -- Without the INs, a list of types also matches a procedure that has some of them for its results.
  object text := format('ROUTINE %s.%I(%s)', p.pronamespace::regnamespace, p.proname,
                        (SELECT string_agg('IN ' || format_type(type_id, NULL), ',') FROM unnest(p.proargtypes) type_id));
  traits jsonb := undodb._main_traits(object, p.proname, p.pronamespace);
  definition text;
BEGIN
  IF p.prokind = 'a' THEN
    traits := traits || jsonb_build_object('fixed', (
      SELECT concat_ws(' ', p.proparallel, to_jsonb(a) - '{aggfnoid,aggsortop,aggtranstype,aggmtranstype}'::text[])
      FROM pg_aggregate a WHERE aggfnoid = p.oid));
  ELSE
    definition := pg_get_functiondef(p.oid);
    -- Replacing a function can add names and defaults to its arguments, and cannot take them away.
    traits := traits || jsonb_build_object('reset', definition, 'shape', concat(p.proargnames, p.pronargdefaults),
                                           'seal', CASE WHEN p.proleakproof THEN format('ALTER %s LEAKPROOF', object) END,
                                           'caveat', undodb._why_beyond_its_owner(p));
  END IF;
  RETURN NEXT undodb._item('function', p.oid::text, name, 25, overlay(definition PLACING 'CREATE' FROM 1 FOR length('CREATE OR REPLACE')),
                           'DROP ' || object, traits);
  RETURN QUERY
  SELECT item || jsonb_build_object('name', replace(item ->> 'name', object, 'ROUTINE ' || name),
                                    'definition', replace(undodb._definition(item), object, 'ROUTINE ' || name))
  FROM undodb._common_items('pg_proc', p.oid, object, object, p.proowner, p.proacl, 'f') item;
END $$;
