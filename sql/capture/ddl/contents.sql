-- Notes what a schema change leaves in the tables and columns that it makes, so that its undo can tell later work.

-- Reading such a table would hold up the migration for too long.
CREATE OR REPLACE FUNCTION undodb._is_too_large_to_note(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF pg_relation_size(rel) = 0 THEN
    RETURN false;
  END IF;
  RETURN undodb._why_past_saved_size(pg_table_size(rel)) IS NOT NULL;
END $$;

-- What must still hold in one table when the change is undone, or the undo would destroy later work:
-- [{table, what, columns, digest}], or with "constant" for a new column that was given one value. It is about the whole
-- table if that "is_new", and otherwise about the "added" and "retyped" columns.
CREATE OR REPLACE FUNCTION undodb._contents_of(rel oid, differences jsonb, old_file bigint, in_undo boolean)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
  stored text[] := undodb._stored_columns(rel);
  named jsonb := jsonb_build_object('table', rel::regclass::text);
  added text[];
  retyped text[];
  checked text[];
BEGIN
  IF old_file IS NULL AND undodb._is_too_large_to_note(rel) THEN
    RETURN NEXT named || '{"is_too_large": true}';
    RETURN;
  ELSIF old_file IS NULL THEN
    RETURN NEXT named || jsonb_build_object('what', 'its rows have changed since it was made', 'columns', stored, 'is_new', true,
                                            'digest', undodb._digest_rows(rel, stored));
    RETURN;
  END IF;
  SELECT array_agg(after ->> 'own_name') FILTER (WHERE before IS NULL),
         array_agg(after ->> 'own_name') FILTER (WHERE before ->> 'conversion' <> 'kept')
  INTO added, retyped FROM jsonb_to_recordset(differences) d (before jsonb, after jsonb, is_renamed boolean)
  WHERE after ->> 'kind' = 'column' AND (after ->> 'object_oid')::oid = rel AND after ->> 'own_name' = ANY (stored)
    AND is_renamed IS NULL;

  IF old_file = pg_relation_filenode(rel)::bigint AND NOT in_undo THEN
    RETURN QUERY
    SELECT named || jsonb_build_object(
      'what', format('values have been put in its new column %I', attname), 'columns', ARRAY[attname], 'added', ARRAY[attname],
      'constant', (textin(array_out(attmissingval))::text[])[1])
    FROM pg_attribute WHERE attrelid = rel AND attname = ANY (added);
    added := NULL;
  END IF;
  checked := added || retyped;
  IF checked IS NOT NULL AND undodb._is_too_large_to_note(rel) THEN
    RETURN NEXT named || '{"is_too_large": true}';
  ELSIF checked IS NOT NULL THEN
    checked := undodb._telling_columns(undodb._key_columns(rel),
                                       ARRAY(SELECT c FROM unnest(stored) c WHERE c <> ALL (checked))) || checked;
    RETURN NEXT named || jsonb_build_object(
      'what', format('the values of %s have changed since', array_to_string(added || retyped, ', ')),
      'added', added, 'retyped', retyped, 'columns', checked, 'digest', undodb._digest_rows(rel, checked));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._contents(differences jsonb, files jsonb, in_undo boolean) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(noted), '[]')
    FROM (SELECT DISTINCT (d -> 'after' ->> 'object_oid')::oid FROM jsonb_array_elements(differences) d
          WHERE d -> 'after' ->> 'kind' IN ('table', 'column') AND NOT d ? 'is_renamed') changed (rel)
    CROSS JOIN undodb._contents_of(rel, differences, (files -> rel::text)::bigint, in_undo) noted
    WHERE (SELECT relkind FROM pg_class WHERE oid = rel) = 'r');
END $$;
