"""A database's catalog and rows, read with none of undodb's code."""

from psycopg import sql

from benchmarks.lab import Connection

# Columns go by name, since a restored one comes last. The recorder's triggers are undodb's own, and
# some servers stamp each column with pg_attver, which pg_dump leaves out too. A natural join with no
# column in common is printed with ON TRUE, and cannot be told from a join that says so.
_CATALOG = """
    WITH rel AS MATERIALIZED (
      SELECT c.* FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
      WHERE c.oid >= 16384 AND nspname !~ '^(pg_|undodb$)')
    SELECT concat_ws(' ', 'relation', oid::regclass, relkind, relpersistence, relowner::regrole, relam,
             reloftype::regtype, relrowsecurity, relforcerowsecurity, relreplident, relispopulated,
             reltablespace, ARRAY(SELECT unnest(reloptions) ORDER BY 1), pg_get_partkeydef(oid),
             pg_get_expr(relpartbound, oid), pg_get_indexdef(oid),
             ARRAY(SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = rel.oid ORDER BY 1),
             ARRAY(SELECT unnest(coalesce(relacl, acldefault(
               CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner)))::text ORDER BY 1),
             (SELECT (indisvalid, indisclustered, indisreplident) FROM pg_index WHERE indexrelid = oid),
             (SELECT (seqtypid, seqstart, seqincrement, seqmin, seqmax, seqcache, seqcycle)
              FROM pg_sequence WHERE seqrelid = oid))
    FROM rel
    UNION ALL
    SELECT 'query of ' || oid::regclass || ': ' || replace(pg_get_viewdef(oid), ' ON TRUE', ' ON (true)')
    FROM rel WHERE relkind IN ('v', 'm')
    UNION ALL
    SELECT concat_ws(' ', 'column', attrelid::regclass, attname, format_type(atttypid, atttypmod),
             attnotnull, attidentity, attgenerated, attislocal, attinhcount, attstattarget, attstorage,
             attcompression, attcollation::regcollation, nullif(attacl, '{}'), attfdwoptions,
             ARRAY(SELECT option FROM unnest(attoptions) option WHERE option !~ '^pg_attver='),
             (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum)))
    FROM rel JOIN pg_attribute ON attrelid = rel.oid AND attnum > 0 AND NOT attisdropped
    WHERE relkind NOT IN ('i', 'I')
    UNION ALL
    SELECT concat_ws(' ', 'constraint', conrelid::regclass, contypid::regtype, conname, conislocal,
             coninhcount, pg_get_constraintdef(oid))
    FROM pg_constraint k WHERE oid >= 16384 AND connamespace <> ALL (ARRAY(
        SELECT oid FROM pg_namespace WHERE nspname ~ '^(pg_|undodb$)'))
      AND NOT EXISTS (SELECT FROM pg_constraint WHERE oid = k.conparentid AND conrelid = k.conrelid)
    UNION ALL
    SELECT concat_ws(' ', 'trigger', tgrelid::regclass, tgenabled,
             CASE WHEN tgisinternal THEN tgfoid::regproc::text ELSE pg_get_triggerdef(t.oid) END)
    FROM rel JOIN pg_trigger t ON tgrelid = rel.oid WHERE tgname !~ '^undodb_'
    UNION ALL
    SELECT concat_ws(' ', ev_enabled, pg_get_ruledef(r.oid))
    FROM rel JOIN pg_rewrite r ON ev_class = rel.oid WHERE rulename <> '_RETURN'
    UNION ALL
    SELECT 'policy ' || p::text FROM pg_policies p WHERE schemaname !~ '^pg_'
    UNION ALL
    SELECT concat_ws(' ', pg_get_statisticsobjdef(oid), stxstattarget, stxowner) FROM pg_statistic_ext
    WHERE stxrelid IN (SELECT oid FROM rel)
    UNION ALL
    SELECT concat_ws(' ', 'function', p.oid::regprocedure, proowner::regrole,
             CASE WHEN prokind <> 'a' THEN pg_get_functiondef(p.oid) END,
             ARRAY(SELECT unnest(coalesce(proacl, acldefault('f', proowner)))::text ORDER BY 1))
    FROM pg_namespace n JOIN pg_proc p ON pronamespace = n.oid
    WHERE p.oid >= 16384 AND nspname !~ '^(pg_|undodb$)'
    UNION ALL
    SELECT concat_ws(' ', 'type', t.oid::regtype, typtype, typowner::regrole, typnotnull, typdefault,
             format_type(typbasetype, typtypmod),
             ARRAY(SELECT unnest(coalesce(typacl, acldefault('T', typowner)))::text ORDER BY 1),
             ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder))
    FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace
    WHERE t.oid >= 16384 AND nspname !~ '^(pg_|undodb$)' AND typcategory <> 'A'
    UNION ALL
    SELECT concat_ws(' ', 'schema', nspname, nspowner::regrole,
             ARRAY(SELECT unnest(coalesce(nspacl, acldefault('n', nspowner)))::text ORDER BY 1))
    FROM pg_namespace WHERE nspname !~ '^(pg_|undodb$)'
    UNION ALL
    SELECT concat_ws(' ', 'default', defaclrole, defaclnamespace::regnamespace, defaclobjtype, defaclacl)
    FROM pg_default_acl
    UNION ALL
    SELECT concat_ws(' ', 'comment', o.identity, description)
    FROM pg_description, pg_identify_object(classoid, objoid, objsubid) o
    WHERE objoid >= 16384 AND o.identity !~ '(pg_temp|undodb)'
"""
_TABLES = """
    SELECT attrelid::regclass::text, string_agg('t.' || quote_ident(attname), ', ' ORDER BY attname)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    WHERE c.oid >= 16384 AND (relkind = 'r' OR relkind = 'm' AND relispopulated)
      AND nspname !~ '^(pg_|undodb$)' AND pg_relation_size(c.oid) > 0
    GROUP BY attrelid
"""
_VIEW_TREES = """
    SELECT 'query of ' || ev_class::regclass || ': ', md5(ev_action::text) FROM pg_rewrite
    WHERE oid >= 16384 AND rulename = '_RETURN' AND ev_class::regclass::text !~ '^undodb[.]'
"""
_ROWS = "SELECT {}, count(*), sum(hashtextextended(ROW({})::text, 0)) FROM ONLY {} t HAVING count(*) > 0"


def snapshot(conn: Connection) -> frozenset[str]:
    """One line for each thing in the database."""
    lines = [line for (line,) in conn.execute(_CATALOG)]
    queries = [
        sql.SQL(_ROWS).format(sql.Literal(table), sql.SQL(columns), sql.SQL(table))
        for table, columns in conn.execute(_TABLES).fetchall()
    ]
    if queries:
        lines += [f"rows {row}" for row in conn.execute(sql.SQL(" UNION ALL ").join(queries))]
    return frozenset(lines)


def view_trees(conn: Connection) -> frozenset[tuple[str, str]]:
    """How the line for each view's query begins, and a digest of the query as Postgres stores it."""
    return frozenset(conn.execute(_VIEW_TREES))
