-- An image with its large values taken out. Each is replaced by its id in undodb.large_values, between two marks.

-- A value this long is worth a row of its own. A small embedding is about this size.
CREATE OR REPLACE FUNCTION undodb._large_value_bytes() RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT 4000 $$;

-- An image that holds this character itself is stored whole.
CREATE OR REPLACE FUNCTION undodb._value_mark() RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT chr(1) $$;

-- Pieces that add up to the image, cut so that a large field gives the same piece whatever stands around it. Once the
-- doubled quotes are hidden, the others alternately open and close a field. That is much faster than _fields.
CREATE OR REPLACE FUNCTION undodb._pieces(image text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
  segment text;
  is_quoted boolean := true;
  pieces text[];
  part text;
BEGIN
  FOREACH segment IN ARRAY string_to_array(replace(image COLLATE "C", '""', undodb._value_mark()), '"') LOOP
    is_quoted := NOT is_quoted;
    segment := replace(segment COLLATE "C", undodb._value_mark(), '""');
    IF is_quoted OR octet_length(segment) < undodb._large_value_bytes() THEN
      pieces := pieces || segment;
    ELSE
      FOREACH part IN ARRAY string_to_array(segment COLLATE "C", ',') LOOP
        pieces := pieces || part;
        pieces := pieces || ','::text;
      END LOOP;
      pieces[cardinality(pieces)] := '';
    END IF;
    pieces := pieces || '"'::text;
  END LOOP;
  pieces[cardinality(pieces)] := '';
  RETURN pieces;
END $$;

CREATE OR REPLACE FUNCTION undodb._value_reference(id uuid) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT undodb._value_mark() || id || undodb._value_mark()
$$;

-- One step to each statement, so that a huge value's copies are freed in between.
CREATE OR REPLACE FUNCTION undodb._with_large_values(image text) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
  pieces text[] := string_to_array(image COLLATE "C", undodb._value_mark());
  whole text := pieces[1];
  large text;
BEGIN
  FOR n IN 2 .. cardinality(pieces) BY 2 LOOP
    SELECT value INTO STRICT large FROM undodb.large_values WHERE id = pieces[n]::uuid;
    whole := whole || large;
    whole := whole || pieces[n + 1];
  END LOOP;
  RETURN whole;
END $$;
