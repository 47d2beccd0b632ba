-- Conversions from JSON.

CREATE OR REPLACE FUNCTION undodb._text_array(list jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN ARRAY(SELECT jsonb_array_elements_text(list));
END $$;

-- Whether any client can parse it. One value that could not be parsed would stop a worker, or a whole listing.
CREATE OR REPLACE FUNCTION undodb._is_tame_json(given json) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
  bare text COLLATE "C" := regexp_replace(given::text COLLATE "C", $re$"(?:[^"\\]|\\.)*"$re$, '', 'g');
BEGIN
  RETURN bare !~ '(?:[0-9]{200}){5}|[eE][-+]?[0-9]{4}' AND NOT EXISTS (
    SELECT FROM (SELECT sum(CASE WHEN bracket IN ('[', '{') THEN 1 ELSE -1 END) OVER (ORDER BY n) AS depth
                 FROM string_to_table(regexp_replace(bare, '[^][{}]+', '', 'g'), NULL) WITH ORDINALITY b (bracket, n)) levels
    WHERE depth > 100);
END $$;
