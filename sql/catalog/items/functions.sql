-- The items of a function or procedure. An aggregate cannot be brought back.

CREATE OR REPLACE FUNCTION undodb._function_items(p pg_proc) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  name text := p.oid::regprocedure;
  object text := 'ROUTINE ' || name;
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
    traits := traits || jsonb_build_object('reset', definition, 'shape', concat(p.proargnames, p.pronargdefaults));
  END IF;
  RETURN NEXT undodb._item('function', p.oid::text, name, 25, overlay(definition PLACING 'CREATE' FROM 1 FOR length('CREATE OR REPLACE')),
                           'DROP ' || object, traits);
  RETURN QUERY SELECT undodb._common_items('pg_proc', p.oid, object, object, p.proowner, p.proacl, 'f');
END $$;
