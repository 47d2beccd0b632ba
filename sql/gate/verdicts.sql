-- Whether a call that has run may commit. "options" are those of _begin_write.

CREATE OR REPLACE FUNCTION undodb._ddl_on(options jsonb) RETURNS name[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT ARRAY(SELECT jsonb_array_elements_text(options -> 'ddl_on')::name)
$$;

-- What _begin_write left in one of undodb's settings.
CREATE OR REPLACE FUNCTION undodb._noted_at_begin(setting text) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  noted text := current_setting(setting, true);
BEGIN
  IF left(noted, 1) IS DISTINCT FROM '{' THEN
    PERFORM undodb._fail('UD005', 'The call cleared undodb''s settings. Send RESET ALL as a call of its own.');
  END IF;
  RETURN noted::jsonb;
END $$;

-- {tier, reasons, concerns, limits, effects, overwritten, is_held}, with what the probe found and any schema_changes. "reasons" are
-- why it is irreversible, "concerns" why a person must approve although it is not, and "limits" why it is too large.
CREATE OR REPLACE FUNCTION undodb._verdict(action undodb.actions, options jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  findings jsonb;
  seen jsonb;
  excess text;
  reasons jsonb;
  concerns jsonb := '[]';
BEGIN
  action := undodb._without_fills(action);
  IF action.id IS NOT NULL AND undodb._probe(options) IS NOT NULL THEN
    findings := undodb._unseen(undodb._noted_at_begin('undodb.reading'), options, action);
    action.row_counts := coalesce(action.row_counts, '{}') || coalesce(findings -> 'unrecorded', '{}');
  END IF;
  reasons := coalesce(to_jsonb(action.reasons), '[]') || coalesce(findings -> 'reasons', '[]');
  excess := undodb._excess(action);
  IF action.approval IS NOT NULL THEN
    seen := (SELECT preview FROM undodb.approvals WHERE id = action.approval);
    IF seen ->> 'rows' IS NOT NULL AND NOT (findings -> 'is_counted')::boolean THEN
      excess := 'it changes rows that cannot be counted, and that was not approved';
    END IF;
  END IF;
  IF action.id IS NOT NULL AND NOT action.is_undo AND options ? 'ddl_on' THEN
    concerns := to_jsonb(undodb._opened_since(undodb._noted_at_begin('undodb.access'), undodb._ddl_on(options)));
    findings := coalesce(findings, '{}') || jsonb_build_object(
      'schema_changes', undodb._schema_changes(action.id),
      'unrecorded', coalesce(findings -> 'unrecorded', '{}') || undodb._unsaved_tables(action.id));
  END IF;
  RETURN coalesce(findings, '{}') || jsonb_build_object(
    'tier', CASE WHEN reasons = '[]' THEN 'reversible' ELSE 'irreversible' END,
    'reasons', reasons, 'concerns', concerns, 'effects', action.row_counts, 'overwritten', action.overwritten,
    'limits', array_remove(
      ARRAY[CASE WHEN excess IS NOT NULL THEN undodb._too_many_rows(action.overwritten) END, excess], NULL),
    'is_held', excess IS NOT NULL OR (reasons <> '[]' AND seen ->> 'tier' IS DISTINCT FROM 'irreversible')
               OR (concerns <> '[]' AND NOT undodb._covers_concerns(seen, concerns)));
END $$;

-- Someone who approved a call that could not be tried went by its text, and is not asked twice.
CREATE OR REPLACE FUNCTION undodb._covers_concerns(seen jsonb, concerns jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT seen IS NOT NULL AND (seen ->> 'rows' IS NULL OR seen -> 'reasons' @> concerns)
$$;

CREATE OR REPLACE FUNCTION undodb._for_a_person(action undodb.actions, verdict jsonb) RETURNS jsonb
LANGUAGE sql AS $$
  SELECT verdict || jsonb_build_object('sample', undodb._sample(action.id),
                                       'sizes', undodb._sizes(nullif(verdict -> 'effects', 'null')))
$$;
