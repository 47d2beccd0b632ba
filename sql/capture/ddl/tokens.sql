-- A statement as a list of words: names and keywords in lower case, a quoted name after one double quote, and
-- the marks . , ( and ). The words only suggest where to look. What happened is read from the catalog.

-- Comments nest, and a pattern can follow them only so far. The deeper one is slower, so it is used only where needed.
CREATE OR REPLACE FUNCTION undodb._comment_pattern(script text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN script ~ $re$/\*(?:[^*]|\*+[^*/])*/\*$re$
              THEN repeat($re$/\*(?:$re$, 8) || repeat($re$|[^*/]|\*(?!/)|/(?!\*))*\*/$re$, 8)
              ELSE $re$/\*(?:[^*]|\*+[^*/])*\*+/$re$ END
$$;

-- The statements in a text that may be DDL.
CREATE OR REPLACE FUNCTION undodb._ddl_statements(script text) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  dollar_quotes text := (
    SELECT string_agg(DISTINCT format($re$\$%1$s\$(?:[^$]|\$(?!%1$s\$))*\$%1$s\$|$re$, m[1]), '')
    FROM regexp_matches(script, $re$\$((?:[[:alpha:]_]\w*)?)(?=\$)$re$, 'g') m);
  token text := concat(dollar_quotes, undodb._comment_pattern(script),
                       $re$|--[^\n\r]*|[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|"(?:[^"]|"")*"$re$,
                       $re$|(?:\w|[^\x01-\x7f])(?:[\w$]|[^\x01-\x7f])*|[;,.()]$re$);
BEGIN
  RETURN (
    SELECT coalesce(jsonb_agg(words[1:5000] ORDER BY number), '[]') FROM (
      SELECT number,
             array_agg(CASE WHEN word LIKE '"%' THEN '"' || replace(substr(word, 2, length(word) - 2), '""', '"')
                            ELSE lower(word COLLATE "C") END ORDER BY n) AS words
      FROM (SELECT m[1] AS word, n, count(*) FILTER (WHERE m[1] = ';') OVER (ORDER BY n) AS number
            FROM regexp_matches(script, token, 'g') WITH ORDINALITY found (m, n)) numbered
      WHERE word !~ $re$^(?:[-/$;'0-9]|[eE]')$re$ GROUP BY number) statements
    WHERE words[1] IN ('create', 'alter', 'drop', 'comment', 'grant', 'revoke')
      OR (words[1] = 'select' AND 'into' = ANY (words)));
END $$;

-- The first words of the command tag that Postgres gives the statement.
CREATE OR REPLACE FUNCTION undodb._command(words text[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN (
    SELECT CASE
      WHEN words[1] IN ('comment', 'grant', 'revoke') THEN words[1]
      WHEN words[1] = 'select' THEN 'select into'
      ELSE words[1] || ' ' || (
        SELECT word FROM unnest(words[2:7]) WITH ORDINALITY w (word, n)
        WHERE word NOT IN ('or', 'replace', 'unique', 'unlogged', 'global', 'local', 'temp', 'temporary', 'recursive',
                           'constraint')
        ORDER BY n LIMIT 1) END);
END $$;

-- The words that name what a DROP or an ALTER is aimed at.
CREATE OR REPLACE FUNCTION undodb._target_words(words text[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  rest text[] := words[3:];
BEGIN
  IF words[1] = 'drop' THEN
    RETURN rest;
  END IF;
  IF rest[1:2] = '{if,exists}' THEN
    rest := rest[3:];
  END IF;
  IF rest[1] = 'only' THEN
    rest := array_remove(rest[2:], '(');
  END IF;
  RETURN rest[1:CASE WHEN rest[2] <> '.' THEN 1 WHEN rest[4] <> '.' THEN 3 ELSE 5 END];
END $$;

-- The words that follow each DROP [COLUMN] [IF EXISTS] in an ALTER TABLE.
CREATE OR REPLACE FUNCTION undodb._dropped_names(words text[]) RETURNS name[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN (
    SELECT ARRAY(
      SELECT undodb._as_name(words[CASE WHEN words[next:next + 1] = '{if,exists}' THEN next + 2 ELSE next END])
      FROM unnest(array_positions(words, 'drop')) n,
           LATERAL (SELECT n + CASE words[n + 1] WHEN 'column' THEN 2 ELSE 1 END) after_it (next)
      WHERE words[1:2] = '{alter,table}' AND words[n + 1] NOT IN ('constraint', 'default', 'not')));
END $$;

-- The catalog that holds what a DROP or an ALTER is aimed at, where that can hold rows or take some with it.
CREATE OR REPLACE FUNCTION undodb._target_class(words text[]) RETURNS regclass
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN words[2] IN ('table', 'view', 'materialized', 'foreign', 'sequence', 'index') THEN 'pg_class'
              WHEN words[2] IN ('type', 'domain') THEN 'pg_type'
              WHEN words[2] IN ('function', 'procedure', 'routine', 'aggregate') THEN 'pg_proc'
              WHEN words[2] = 'schema' THEN 'pg_namespace'
              WHEN words[2] = 'extension' THEN 'pg_extension' END::regclass
$$;

-- The words that come before each [SET DATA] TYPE in an ALTER TABLE.
CREATE OR REPLACE FUNCTION undodb._retyped_names(words text[]) RETURNS name[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT undodb._as_name(words[n - CASE words[n - 2] WHEN 'set' THEN 3 ELSE 1 END])
    FROM unnest(array_positions(words, 'type')) n
    WHERE words[1:2] = '{alter,table}' AND (words[n - 2] IN ('alter', 'column') OR words[n - 1] = 'data'));
END $$;
