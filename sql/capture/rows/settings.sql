-- One value must always have one image, whatever the writer has set. Pinning every setting costs more than
-- storing a row, so a one-row write only checks those that its table's types depend on.

-- The settings that can change the text form of these types. NULL if that is not known for good: an
-- extension's type may read any setting, and a composite may gain an attribute.
CREATE OR REPLACE FUNCTION undodb._output_settings(type_ids oid[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF EXISTS (SELECT FROM pg_type WHERE oid = ANY (type_ids) AND (typtype <> 'b' OR typelem <> 0 OR oid >= 16384)) THEN
    type_ids := ARRAY(SELECT undodb._nested_types(type_ids));
    IF EXISTS (SELECT FROM pg_type WHERE oid = ANY (type_ids)
               AND (typtype = 'c' OR (typtype = 'b' AND oid >= 16384 AND typoutput <> 'array_out'::regproc))) THEN
      RETURN NULL;
    END IF;
  END IF;
  RETURN ARRAY(
    SELECT name FROM (VALUES
      ('DateStyle', '{date,timestamp,timestamptz}'::name[]),
      ('TimeZone', '{timestamptz}'),
      ('IntervalStyle', '{interval}'),
      ('extra_float_digits', '{float4,float8,point,line,lseg,box,path,polygon,circle}'),
      ('bytea_output', '{bytea}'),
      ('lc_monetary', '{money}'),
      ('quote_all_identifiers', '{regclass,regcollation,regconfig,regdictionary,regnamespace,regoper,regoperator,
                                  regproc,regprocedure,regrole,regtype}')
    ) settings (name, types) WHERE types && ARRAY(SELECT typname FROM pg_type WHERE oid = ANY (type_ids)));
END $$;

-- Whether the session prints as the pinned settings do. Given a constant, the planner keeps only the checks named.
CREATE OR REPLACE FUNCTION undodb._prints_as_pinned(settings text) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT (settings NOT LIKE '%DateStyle%' OR starts_with(current_setting('DateStyle'), 'ISO'))
     AND (settings NOT LIKE '%TimeZone%' OR current_setting('TimeZone') IN ('UTC', 'Etc/UTC', 'GMT'))
     AND (settings NOT LIKE '%IntervalStyle%' OR current_setting('IntervalStyle') = 'postgres')
     AND (settings NOT LIKE '%extra_float_digits%' OR current_setting('extra_float_digits') IN ('1', '2', '3'))
     AND (settings NOT LIKE '%bytea_output%' OR current_setting('bytea_output') = 'hex')
     AND (settings NOT LIKE '%lc_monetary%' OR current_setting('lc_monetary') = 'C')
     AND (settings NOT LIKE '%quote_all_identifiers%' OR current_setting('quote_all_identifiers') = 'off')
     AND settings IS NOT NULL
$$;

-- Raises string_data_right_truncation if the image is longer, a check that varcharin makes for free.
CREATE OR REPLACE FUNCTION undodb._short_image(whole anyelement, max_length int DEFAULT 1000000) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT varcharin(record_out(whole), 0, max_length + 4)::text
$$;

CREATE OR REPLACE FUNCTION undodb._pinned_short_image(whole record) RETURNS text
LANGUAGE plpgsql STABLE /* pinned settings */ AS $$
BEGIN
  RETURN undodb._short_image(whole);
END $$;

CREATE OR REPLACE FUNCTION undodb._one_image(whole anyelement, settings text) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN undodb._prints_as_pinned(settings) THEN undodb._short_image(whole)
              ELSE undodb._pinned_short_image(whole) END
$$;
