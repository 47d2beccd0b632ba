-- What a statement's tokens say about it. They only suggest where to look: what happened is read from the catalog.

-- The first words of the command tag that Postgres gives the statement. A tag in lower case gives the same.
CREATE OR REPLACE FUNCTION undodb._command(tokens text[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  token text;
BEGIN
  IF tokens[1] IN ('comment', 'grant', 'revoke', 'cluster') THEN
    RETURN tokens[1];
  ELSIF tokens[1] IN ('select', 'with') AND 'into' = ANY (tokens) THEN
    RETURN 'select into';
  END IF;
  FOREACH token IN ARRAY tokens[2:7] LOOP
    IF token NOT IN ('or', 'replace', 'unique', 'unlogged', 'global', 'local', 'temp', 'temporary', 'recursive', 'constraint') THEN
      RETURN tokens[1] || ' ' || token;
    END IF;
  END LOOP;
  RETURN tokens[1];
END $$;

-- The commands whose work shows in catalog items.
CREATE OR REPLACE FUNCTION undodb._described_commands() RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
  SELECT ARRAY(SELECT verb || ' ' || kind FROM unnest('{create,alter,drop}'::text[]) verb,
                      unnest('{table,index,view,materialized,sequence,type,domain,schema,function,procedure,routine,aggregate,'
                             'trigger,rule,policy,statistics,extension,foreign}'::text[]) kind)
         || '{select into,comment,security label,grant,revoke,alter default,alter publication,refresh materialized,cluster,drop owned}'::text[]
$$;

CREATE OR REPLACE FUNCTION undodb._has_phrase(tokens text[], phrase text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT EXISTS (SELECT FROM unnest(array_positions(tokens, phrase[1])) n WHERE tokens[n:n + cardinality(phrase) - 1] = phrase)
$$;

-- The word that says what kind of object the statement is about, and where the names begin.
CREATE OR REPLACE FUNCTION undodb._subject(tokens text[], OUT kind text, OUT place int)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  IF tokens[1] IN ('comment', 'security', 'grant', 'revoke') THEN
    place := array_position(tokens, 'on') + 1;
  ELSE
    place := array_position(tokens, split_part(undodb._command(tokens), ' ', 2));
  END IF;
  kind := tokens[place];
  -- GRANT need not say TABLE.
  IF tokens[1] IN ('grant', 'revoke') AND tokens[place + 1] IN ('to', 'from', ',', '.') THEN
    kind := 'table';
  ELSIF kind IN ('materialized', 'foreign') AND tokens[place + 1] IN ('view', 'table') THEN
    kind := 'table';
    place := place + 2;
  ELSE
    place := place + 1;
  END IF;
END $$;

-- Event triggers pass over a command on what belongs to the whole server.
CREATE OR REPLACE FUNCTION undodb._is_about_the_server(tokens text[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN tokens[1] IN ('comment', 'security', 'grant', 'revoke')
     AND coalesce((undodb._subject(tokens)).kind, 'role') IN ('role', 'database', 'tablespace', 'parameter', 'event');
END $$;

-- The catalog in which the statement's names are looked up. NULL for a kind of object that is not described.
CREATE OR REPLACE FUNCTION undodb._catalog_of(kind text) RETURNS regclass
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN kind IN ('table', 'view', 'sequence', 'index', 'column', 'trigger', 'rule', 'policy', 'constraint', 'into')
                THEN 'pg_class'::regclass
              WHEN kind IN ('type', 'domain') THEN 'pg_type'::regclass
              WHEN kind IN ('function', 'procedure', 'routine', 'aggregate') THEN 'pg_proc'::regclass
              WHEN kind IN ('schema', 'all') THEN 'pg_namespace'::regclass
              WHEN kind = 'statistics' THEN 'pg_statistic_ext'::regclass
              WHEN kind = 'extension' THEN 'pg_extension'::regclass END
$$;

-- The places of the first and last token of the dotted name at "place", past the words that may stand before one.
CREATE OR REPLACE FUNCTION undodb._name_at(tokens text[], place int, OUT first int, OUT last int)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  first := place + CASE WHEN tokens[place:place + 1] = '{if,exists}' THEN 2
                        WHEN tokens[place:place + 2] = '{if,not,exists}' THEN 3 ELSE 0 END;
  WHILE tokens[first] IN ('only', '(', 'concurrently', 'table') LOOP
    first := first + 1;
  END LOOP;
  last := first;
  WHILE tokens[last + 1] = '.' LOOP
    last := last + 2;
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION undodb._name_tokens(tokens text[], place int) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  name record := undodb._name_at(tokens, place);
BEGIN
  RETURN tokens[name.first:name.last];
END $$;

-- The tokens of each action of an ALTER TABLE, with no COLUMN after its verb.
CREATE OR REPLACE FUNCTION undodb._table_actions(tokens text[]) RETURNS SETOF text[]
LANGUAGE plpgsql IMMUTABLE ROWS 2 AS $$
DECLARE
  first int := (undodb._name_at(tokens, (undodb._subject(tokens)).place)).last + 1;
  depth int := 0;
BEGIN
  first := first + (tokens[first] IN ('*', ')'))::int;
  FOR n IN coalesce(first, 1) .. cardinality(tokens) + 1 LOOP
    IF tokens[n] IS NULL OR (tokens[n] = ',' AND depth = 0) THEN
      RETURN NEXT tokens[first:first] || tokens[first + CASE tokens[first + 1] WHEN 'column' THEN 2 ELSE 1 END:n - 1];
      first := n + 1;
    ELSE
      depth := depth + (tokens[n] IN ('(', '['))::int - (tokens[n] IN (')', ']'))::int;
    END IF;
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION undodb._adds_only_foreign_keys(tokens text[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  IF NOT 'foreign' = ANY (tokens) THEN
    RETURN false;
  END IF;
  RETURN (SELECT bool_and(action[1:2] = '{add,foreign}' OR action[1:2] || action[4:4] = '{add,constraint,foreign}')
          FROM undodb._table_actions(tokens) action);
END $$;

-- The column that an action of ALTER TABLE drops, or NULL.
CREATE OR REPLACE FUNCTION undodb._dropped_column(action text[]) RETURNS name
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN action[1] = 'drop' AND action[2] <> 'constraint'
              THEN undodb._as_name(action[CASE WHEN action[2:3] = '{if,exists}' THEN 4 ELSE 2 END]) END
$$;

-- Whether all that the statement can change shows in catalog items.
CREATE OR REPLACE FUNCTION undodb._is_described(tokens text[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  command text := undodb._command(tokens);
BEGIN
  RETURN CASE
    WHEN command <> ALL (undodb._described_commands()) OR undodb._is_about_the_server(tokens) THEN false
    WHEN command = 'alter extension' THEN tokens[4:5] = '{set,schema}'
    WHEN command = 'alter publication' THEN tokens[4] IN ('add', 'drop') AND NOT tokens @> '{tables}'
    WHEN tokens[1] = 'alter' AND 'depends' = ANY (tokens) THEN NOT undodb._has_phrase(tokens, '{depends,on,extension}')
    WHEN tokens[1] IN ('comment', 'security', 'grant', 'revoke') OR tokens[2] = 'foreign'
      THEN undodb._catalog_of((undodb._subject(tokens)).kind) IS NOT NULL
    ELSE true END;
END $$;
