-- Undoes one step: checks that its work is still there untouched, runs its inverse as a step of the undo, and
-- checks that this did nothing else.

CREATE OR REPLACE FUNCTION undodb._root_names(parts jsonb[]) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
  SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_array(p -> 'schema', p -> 'root')), '[]') FROM unnest(parts) p
  WHERE p ? 'root'
$$;

-- Gives restored tables their old ids and search paths, so that their history is theirs again.
CREATE OR REPLACE FUNCTION undodb._track_restored(step undodb.schema_changes, differences jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  restored oid[];
BEGIN
  WITH tables AS (
    SELECT undodb._root_name(before) AS name, (before ->> 'table_id')::uuid AS id
    FROM undodb._each_difference(differences)
    WHERE kind = 'table' AND after IS NULL AND before ? 'table_id'
  ), kept AS (
    INSERT INTO undodb.exclusions SELECT id, name, undodb._origin(name::regclass) FROM tables ON CONFLICT DO NOTHING
  )
  SELECT array_agg(name::regclass) INTO restored FROM tables;
  PERFORM undodb._renumber_layouts(saved, rel)
  FROM unnest(restored) rel, undodb._saved_layout(step, rel::regclass::text) saved;
  PERFORM undodb._refit(relid, mode, true)
  FROM (SELECT DISTINCT m.* FROM unnest(restored) rel, undodb._misfits(rel, true, true) m) misfits;
  PERFORM undodb._attach(rel, undodb._recording_mode(rel), undodb._table_id(rel), before ->> 'path')
  FROM undodb._each_difference(differences),
       to_regclass(CASE WHEN kind = 'table' AND after IS NULL THEN undodb._root_name(before) END) rel
  WHERE rel = ANY (restored) AND undodb._recording_mode(rel) IS NOT NULL
    AND undodb._search_path(rel) <> before ->> 'path';
END $$;

CREATE OR REPLACE FUNCTION undodb._undo_step(step undodb.schema_changes, undo_id bigint) RETURNS void
LANGUAGE plpgsql SET check_function_bodies = off SET row_security = on SET default_tablespace = ''
SET default_table_access_method = heap AS $$
DECLARE
  differences jsonb := step.detail -> 'differences';
  names jsonb := undodb._root_names(ARRAY(SELECT unnest(ARRAY[before, after])
                                          FROM undodb._each_difference(differences)));
  outer_state text := coalesce(current_setting('undodb.own_ddl', true), '');
  tables oid[] := ARRAY(SELECT c.oid FROM undodb._each_root(undodb._roots_named(names)) JOIN pg_class c ON c.oid = id
                        WHERE class = 'pg_class'::regclass AND relkind IN ('r', 'p'));
  parents oid[] := array_remove(ARRAY(SELECT to_regclass(jsonb_array_elements_text(step.detail -> 'switched_parents'))::oid),
                                NULL);
  present jsonb;
  own undodb.schema_changes;
BEGIN
  IF differences IS NULL THEN
    PERFORM undodb._fail(
      'UD007',
      'The statement is still running, or was cut off, so what it changed is not known. Look at the table''s indexes.');
  END IF;
  PERFORM set_config('undodb.own_ddl', 'on', true);
  PERFORM undodb._progress('Restoring the schema');
  PERFORM undodb._lock_tables(tables || parents, 'ACCESS EXCLUSIVE');
  -- A table with a check still pending cannot be altered.
  PERFORM undodb._own_ddl(command) FROM unnest(undodb._check_constraints_at_once(tables || parents)) command;
  present := undodb._parts(undodb._scope(undodb._roots_named(names), 0));
  differences := undodb._with_views_remade(undodb._require_step_untouched(differences, present), present);
  PERFORM undodb._require_contents(step.detail -> 'contents');

  -- What the undo drops is saved in turn, for a redo.
  PERFORM undodb._begin_step(
    undodb._roots_named(names) || undodb._scope(undodb._roots_named(undodb._root_names(ARRAY(
      SELECT after FROM undodb._each_difference(differences)
      WHERE kind IN ('table', 'column') AND NOT is_renamed))), 2),
    1,
    ARRAY(SELECT DISTINCT to_regclass(undodb._root_name(after))::oid FROM undodb._each_difference(differences)
          WHERE kind IN ('table', 'column') AND after IS NOT NULL AND NOT is_renamed),
    jsonb_build_object('names', names, 'altered', coalesce(step.detail -> 'altered', '[]')));
  own := undodb._unclosed_step(undo_id);
  PERFORM undodb._run_commands(
    step, ARRAY(SELECT undodb._inverse_commands(step.detail || jsonb_build_object('differences', differences))));
  PERFORM undodb._track_restored(step, differences);
  PERFORM undodb._cover_if_wanted(oid, false) FROM pg_class WHERE oid = ANY (parents);
  PERFORM undodb._require_step_reversed(differences, undodb._end_step(own),
                                        undodb._parts(undodb._scope(undodb._roots_named(names), 0)));
  PERFORM set_config('undodb.own_ddl', outer_state, true);
END $$;
