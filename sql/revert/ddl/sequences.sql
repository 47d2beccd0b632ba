-- Putting a sequence back.

CREATE OR REPLACE FUNCTION undodb._setval_sql(item jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT format('SELECT pg_catalog.setval(%L, %s, %s)', undodb._object_name(item), item -> 'position' -> 0, item -> 'position' -> 1)
$$;

-- Sets back the options of one that is still there. It is wound back only if it has given no number since the change
-- moved it. Altering it first keeps nextval out, and makes setval a part of the transaction.
CREATE OR REPLACE FUNCTION undodb._reset_sequence(command jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  altering text := format('ALTER SEQUENCE %s ', undodb._object_name(command));
  wanted jsonb := command -> 'position';
  position_now jsonb;
  commands text := command ->> 'sql';
BEGIN
  PERFORM undodb._run_as_its_owner(command, altering || 'CACHE 1');
  position_now := undodb._sequence_state(undodb._object_name(command)::regclass);
  IF position_now <> wanted AND (position_now = command -> 'present' -> 'position'
                                 OR (position_now < wanted) = (commands NOT LIKE '% INCREMENT -%')) THEN
    commands := format('%sRESTART %s %s; %s', altering, wanted -> 0, substr(commands, length(altering) + 1), undodb._setval_sql(command));
  END IF;
  IF command -> 'persistence' <> command -> 'present' -> 'persistence' THEN
    commands := format('%s; %sSET %s', commands, altering, command ->> 'persistence');
  END IF;
  PERFORM undodb._run_as_its_owner(command, commands);
END $$;

-- Moves a sequence on to where its namesake stood, unless it is past that.
CREATE OR REPLACE FUNCTION undodb._advance_sequence(item jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._sequence_state(to_regclass(undodb._object_name(item))) < item -> 'position' AND item ->> 'reset' NOT LIKE '% INCREMENT -%' THEN
    EXECUTE format('ALTER SEQUENCE %s INCREMENT %s; %s', undodb._object_name(item),
                   (SELECT seqincrement FROM pg_sequence WHERE seqrelid = undodb._object_name(item)::regclass), undodb._setval_sql(item));
  END IF;
END $$;
