-- The tokenizer. A token is a name or keyword in lower case, a quoted name after one double quote, a lone single quote for
-- any string, a number, "::", or any other single character. Comments are left out.

CREATE OR REPLACE FUNCTION undodb._token_pattern(has_escapes boolean) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  -- A quote need not be closed, so that one which is cut off reaches the end of the text.
  SELECT $re$\s*(?:--[^\n\r]*|/\*|::|(?:[uU]&)?"(?:[^"]|"")*"?|\d[\w.]*$re$
      || $re$|(?:[A-Za-z_]|[^\x01-\x7f])(?:[\w$]|[^\x01-\x7f])*|\$(?:(?:[A-Za-z_]|[^\x01-\x7f])(?:\w|[^\x01-\x7f])*)?\$?$re$
      || CASE WHEN has_escapes THEN '|[eEnN]?' ELSE $re$|(?:[bBnNxX]|[uU]&)?'(?:[^']|''|'[ \t]*(?:--[^\n\r]*)?[\n\r](?:\s|--[^\n\r]*[\n\r])*')*'?|[eE]$re$ END
      || $re$'(?:[^'\\]|\\.|''|'[ \t]*(?:--[^\n\r]*)?[\n\r](?:\s|--[^\n\r]*[\n\r])*')*'?|.)$re$
$$;

-- The place after the comment whose opening ends just before "place". Comments nest.
CREATE OR REPLACE FUNCTION undodb._after_comment(script text, place int) RETURNS int
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  depth int := 1;
  closing int;
  opening int;
BEGIN
  WHILE depth > 0 LOOP
    closing := strpos(substr(script, place), '*/');
    IF closing = 0 THEN
      RETURN length(script) + 1;
    END IF;
    opening := nullif(strpos(substr(script, place, closing), '/*'), 0);
    depth := depth + CASE WHEN opening IS NULL THEN -1 ELSE 1 END;
    place := place + coalesce(opening, closing) + 1;
  END LOOP;
  RETURN place;
END $$;

-- Reads the statement that starts at "place", and moves "place" past its semicolon. At the end of the script that is NULL.
-- The text is matched a piece at a time, so that a statement costs little more in a long script than by itself.
CREATE OR REPLACE FUNCTION undodb._next_statement(script text, INOUT place int, OUT tokens text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
  pattern text := undodb._token_pattern(NOT current_setting('standard_conforming_strings')::boolean);
  size int := 200;
  piece text;
  piece_start int;
  spaced text;
  token text;
  brackets int := 0;
  blocks int := 0;
BEGIN
  tokens := '{}';
  <<pieces>>
  LOOP
    piece_start := place;
    piece := substr(script, place, size);
    FOR spaced IN SELECT (regexp_matches(piece COLLATE "C", pattern, 'g'))[1] LOOP
      IF place + length(spaced) + 2 >= piece_start + size THEN  -- it may go on in the next piece
        size := CASE WHEN place = piece_start THEN size * 4 ELSE 1000 END;
        CONTINUE pieces;
      END IF;
      place := place + length(spaced);
      token := ltrim(spaced, E' \t\n\r\f\013');
      IF token = '/*' THEN
        place := undodb._after_comment(script, place);
        CONTINUE pieces;
      ELSIF token LIKE '$%$' THEN
        place := coalesce(place + nullif(strpos(substr(script, place), token), 0) + length(token) - 1, length(script) + 1);
        tokens := tokens || ''''::text;
        CONTINUE pieces;
      ELSIF token = '' OR starts_with(token, '--') THEN
        CONTINUE;
      ELSIF token = ';' AND brackets <= 0 AND blocks = 0 THEN
        RETURN;
      ELSIF starts_with(token, '"') THEN
        token := '"' || replace(substr(left(token, -1), 2), '""', '"');
      ELSIF token ILIKE 'u&"%' THEN
        token := undodb._unescaped_name(token);
      ELSIF strpos(token, '''') > 0 THEN
        token := '''';
      ELSE
        token := lower(token COLLATE "C");
        brackets := brackets + (token = '(')::int - (token = ')')::int;
        -- The body of a function may be BEGIN ATOMIC ... END, in which a CASE has an END too.
        IF (token = 'atomic' AND tokens[cardinality(tokens)] = 'begin' AND tokens[1] = 'create') OR (token = 'case' AND blocks > 0) THEN
          blocks := blocks + 1;
        ELSIF token = 'end' AND blocks > 0 THEN
          blocks := blocks - 1;
        END IF;
      END IF;
      tokens := tokens || token;
    END LOOP;
    place := NULL;
    RETURN;
  END LOOP;
END $$;

-- The token for U&"...". Another escape character than the backslash is not followed.
CREATE OR REPLACE FUNCTION undodb._unescaped_name(token text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN '"' || unistr(replace(substr(left(token, -1), 4), '""', '"'));
EXCEPTION WHEN syntax_error OR data_exception THEN
  RETURN token;
END $$;

-- The tokens of each statement.
CREATE OR REPLACE FUNCTION undodb._statements(script text) RETURNS SETOF text[]
LANGUAGE plpgsql STABLE STRICT ROWS 2 AS $$
DECLARE
  statement record := undodb._next_statement(script, 1);
BEGIN
  LOOP
    IF statement.tokens <> '{}' THEN
      RETURN NEXT statement.tokens;
    END IF;
    EXIT WHEN statement.place IS NULL;
    statement := undodb._next_statement(script, statement.place);
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION undodb._as_name(token text) RETURNS name
LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN starts_with(token, '"') THEN substr(token, 2) ELSE token END::name
$$;
