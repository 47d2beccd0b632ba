-- Notes what a step leaves in the tables and columns that it makes, so that its undo can tell later work.

-- What must still hold in one table when the step is undone, or the undo would destroy later work:
-- [{table, what, columns, digest}], or with "constant" for a new column that was given one value.
CREATE OR REPLACE FUNCTION undodb._contents_of(rel oid, differences jsonb, old_file bigint, in_undo boolean)
RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
  stored text[] := undodb._stored_columns(rel);
  named jsonb := jsonb_build_object('table', rel::regclass::text);
  added text[];
  retyped text[];
  checked text[];
BEGIN
  IF old_file IS NULL THEN
    RETURN NEXT named || jsonb_build_object('what', 'its rows have changed since it was made', 'columns', stored,
                                            'digest', undodb._digest_rows(rel, stored));
    RETURN;
  END IF;
  SELECT array_agg(after ->> 'own_name') FILTER (WHERE before IS NULL),
         array_agg(after ->> 'own_name') FILTER (WHERE before IS NOT NULL AND NOT before ? 'keeps_values')
  INTO added, retyped FROM undodb._each_difference(differences)
  WHERE kind = 'column' AND (after ->> 'root_oid')::oid = rel AND after ->> 'own_name' = ANY (stored)
    AND NOT is_renamed;

  IF old_file = pg_relation_filenode(rel)::bigint AND NOT in_undo THEN
    RETURN QUERY
    SELECT named || jsonb_build_object(
      'what', format('values have been put in its new column %I', attname), 'columns', ARRAY[attname],
      'constant', (textin(array_out(attmissingval))::text[])[1])
    FROM pg_attribute WHERE attrelid = rel AND attname = ANY (added);
    added := NULL;
  END IF;
  checked := added || retyped;
  IF checked IS NOT NULL THEN
    checked := undodb._telling_columns(undodb._key_columns(rel),
                                       ARRAY(SELECT c FROM unnest(stored) c WHERE c <> ALL (checked))) || checked;
    RETURN NEXT named || jsonb_build_object(
      'what', format('the values of %s have changed since', array_to_string(added || retyped, ', ')),
      'columns', checked, 'digest', undodb._digest_rows(rel, checked));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._contents(differences jsonb, files jsonb, in_undo boolean) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(noted), '[]')
    FROM (SELECT DISTINCT (after ->> 'root_oid')::oid FROM undodb._each_difference(differences)
          WHERE kind IN ('table', 'column') AND NOT is_renamed) changed (rel)
    JOIN pg_class c ON c.oid = rel AND c.relkind = 'r',
         undodb._contents_of(c.oid, differences, (files -> rel::text)::bigint, in_undo) noted);
END $$;
