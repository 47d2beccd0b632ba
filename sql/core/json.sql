-- Conversions from JSON.

CREATE OR REPLACE FUNCTION undodb._text_array(list jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN ARRAY(SELECT jsonb_array_elements_text(list));
END $$;
