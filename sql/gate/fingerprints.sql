-- A fingerprint changes when any part of the catalog that an assessment rests on does. The gate keeps its
-- assessments, and has their fingerprints checked in the same round trip as each statement.

CREATE OR REPLACE FUNCTION undodb._deep_fingerprint(relations name[]) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN concat(ARRAY(
    SELECT version FROM pg_class c, LATERAL (
      SELECT (xmin, xmax) FROM pg_rewrite WHERE ev_class = c.oid AND c.relhasrules
      UNION ALL
      SELECT (xmin, xmax) FROM pg_policy WHERE polrelid = c.oid AND c.relrowsecurity
      UNION ALL
      SELECT (xmin, xmax) FROM pg_inherits WHERE inhparent = c.oid AND c.relhassubclass) parts (version)
    WHERE c.relname = ANY (relations)), ARRAY(SELECT a FROM undodb.allowances a ORDER BY kind, name));
END $$;

-- Depth 0 covers the named tables and functions, 1 adds triggers and defaults, and 2 adds rules, policies, children and
-- allowances. A table's first rule, policy or child changes its own row. It runs as the caller, whose path and
-- role decide what the names mean.
CREATE OR REPLACE FUNCTION undodb._fingerprint(relations name[], functions name[], depth int) RETURNS bigint
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
  fingerprint bigint;
BEGIN
  -- Every scan in a query is set up whether it runs or not, so each depth has a query of its own.
  IF depth = 0 THEN
    fingerprint := pg_catalog.hash_record_extended((
      pg_catalog.current_schemas(true), current_user,
      (SELECT oid FROM pg_catalog.pg_operator WHERE oid >= 16384 ORDER BY oid DESC LIMIT 1),
      (SELECT oid FROM pg_catalog.pg_cast WHERE oid >= 16384 ORDER BY oid DESC LIMIT 1),
      ARRAY(SELECT pg_catalog.hash_record_extended((oid, xmin, xmax, ctid), 0)
            FROM pg_catalog.pg_class WHERE relname = ANY (relations))), 0);
  ELSE
    fingerprint := pg_catalog.hash_record_extended((
      pg_catalog.current_schemas(true), current_user,
      (SELECT oid FROM pg_catalog.pg_operator WHERE oid >= 16384 ORDER BY oid DESC LIMIT 1),
      (SELECT oid FROM pg_catalog.pg_cast WHERE oid >= 16384 ORDER BY oid DESC LIMIT 1),
      ARRAY(SELECT pg_catalog.hash_record_extended((
                     oid, xmin, xmax, ctid, ARRAY(SELECT ARRAY[xmin, xmax] FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid),
                     ARRAY(SELECT ARRAY[xmin, xmax] FROM pg_catalog.pg_attrdef WHERE adrelid = c.oid)), 0)
            FROM pg_catalog.pg_class c WHERE relname = ANY (relations))), 0);
  END IF;
  IF pg_catalog.cardinality(functions) > 0 OR depth = 2 THEN
    fingerprint := pg_catalog.hash_record_extended((
      ARRAY(SELECT pg_catalog.hash_record_extended((xmin, xmax, ctid), 0) FROM pg_catalog.pg_proc WHERE proname = ANY (functions)),
      CASE WHEN depth = 2 THEN undodb._deep_fingerprint(relations) END), fingerprint);
  END IF;
  RETURN fingerprint;
END $$;

CREATE OR REPLACE FUNCTION undodb._stale() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RAISE SQLSTATE 'UDX03' USING MESSAGE = 'The catalog has changed, so undodb judges the statement again.';
END $$;

-- True, or an error. With no fingerprint given there is nothing to check.
CREATE OR REPLACE FUNCTION undodb._is_fresh(relations name[], functions name[], depth int, fingerprint bigint) RETURNS boolean
LANGUAGE sql AS $$
  SELECT CASE WHEN fingerprint IS NULL OR undodb._fingerprint(relations, functions, depth) OPERATOR(pg_catalog.=) fingerprint THEN true
              ELSE undodb._stale() END
$$;
