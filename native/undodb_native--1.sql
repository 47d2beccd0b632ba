\echo Use "undodb policy recorder native" to load this file. \quit

CREATE FUNCTION undodb._record_natively() RETURNS trigger AS 'MODULE_PATHNAME', 'undodb_record' LANGUAGE c;
CREATE FUNCTION undodb._native_protocol() RETURNS int AS 'MODULE_PATHNAME', 'undodb_protocol' LANGUAGE c;

-- Whoever could attach the recorder could write history in another table's name.
REVOKE ALL ON FUNCTION undodb._record_natively(), undodb._native_protocol() FROM PUBLIC;
DO $$
DECLARE
  grantee pg_catalog.regrole;
BEGIN
  FOR grantee IN  -- by default privileges
    SELECT a.grantee FROM pg_catalog.pg_proc p, pg_catalog.aclexplode(p.proacl) a
    WHERE p.oid OPERATOR(pg_catalog.=) 'undodb._record_natively()'::pg_catalog.regprocedure::pg_catalog.oid
      AND a.grantee OPERATOR(pg_catalog.<>) p.proowner
  LOOP
    EXECUTE pg_catalog.format('REVOKE ALL ON FUNCTION undodb._record_natively(), undodb._native_protocol() FROM %s', grantee);
  END LOOP;
  EXECUTE (SELECT pg_catalog.format('ALTER FUNCTION undodb._record_natively() OWNER TO %1$s;
                                     ALTER FUNCTION undodb._native_protocol() OWNER TO %1$s', nspowner::pg_catalog.regrole)
           FROM pg_catalog.pg_namespace WHERE nspname OPERATOR(pg_catalog.=) 'undodb');
  -- Or DROP EXTENSION undodb CASCADE would leave triggers that fail every write.
  IF EXISTS (SELECT FROM pg_catalog.pg_extension WHERE extname OPERATOR(pg_catalog.=) 'undodb') THEN
    ALTER FUNCTION undodb._record_natively() DEPENDS ON EXTENSION undodb;
  END IF;
END $$;
