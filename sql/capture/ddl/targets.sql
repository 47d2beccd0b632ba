-- The objects that a statement may change, found by the names in it.

-- What the dotted names among the tokens mean in this catalog, or in any, in the order of the names.
CREATE OR REPLACE FUNCTION undodb._objects_in(tokens text[], path name[], catalog regclass) RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  objects undodb.object[] := '{}';
  wanted name;
  qualifier name;
BEGIN
  FOR n IN 1 .. coalesce(cardinality(tokens), 0) LOOP
    CONTINUE WHEN tokens[n] IN ('.', ',', '(', ')') OR tokens[n + 1] = '.';
    wanted := undodb._as_name(tokens[n]);
    qualifier := CASE WHEN tokens[n - 1] = '.' THEN undodb._as_name(tokens[n - 2]) END;
    objects := objects || ARRAY(
      SELECT (class, id)::undodb.object FROM undodb._objects_named(wanted)
      WHERE class = coalesce(catalog, class) AND CASE
        WHEN qualifier IS NOT NULL THEN schema_name = qualifier
        WHEN class = 'pg_class'::regclass THEN schema_name = ANY (path) AND NOT undodb._is_temporary(wanted)
        ELSE schema_name IS NULL OR schema_name = ANY (path) END
      -- Of relations, the first on the path is meant. Which function is meant depends on its arguments.
      ORDER BY array_position(path, schema_name) LIMIT CASE WHEN catalog = 'pg_class'::regclass THEN 1 END);
  END LOOP;
  RETURN objects;
END $$;

CREATE OR REPLACE FUNCTION undodb._is_temporary(relation_name name) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF pg_my_temp_schema() = 0 THEN
    RETURN false;
  END IF;
  RETURN EXISTS (SELECT FROM pg_class WHERE relname = relation_name AND relnamespace = pg_my_temp_schema());
END $$;

CREATE OR REPLACE FUNCTION undodb._names_a_temporary_object(tokens text[]) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT tokens[2:4] && '{temp,temporary}'
      OR EXISTS (SELECT FROM unnest(tokens) token WHERE token = 'pg_temp' OR undodb._is_temporary(undodb._as_name(token)))
$$;

-- What these roles own, with deptype 'o', and what else mentions them.
CREATE OR REPLACE FUNCTION undodb._belongings(tokens text[], dependencies "char"[]) RETURNS undodb.object[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(
    SELECT (classid, objid)::undodb.object FROM pg_shdepend JOIN pg_roles r ON r.oid = refobjid
    WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database()) AND deptype = ANY (dependencies)
      AND (rolname IN (SELECT undodb._as_name(unnest(tokens[4:])))
           OR tokens && '{current_user,current_role,session_user}' AND rolname IN (session_user, current_setting('role'))))
$$;

-- The catalog rows that the statement is aimed at: a table, say, for CREATE INDEX, and an index for DROP INDEX.
CREATE OR REPLACE FUNCTION undodb._targets(tokens text[], path name[]) RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  command text := undodb._command(tokens);
  subject record := undodb._subject(tokens);
  catalog regclass := undodb._catalog_of(subject.kind);
  place int := subject.place;
  names text[];
BEGIN
  CASE
    WHEN command = 'create extension' THEN  -- which may bring others, and a schema
      RETURN ARRAY(SELECT (tableoid, oid)::undodb.object FROM pg_extension WHERE extname NOT IN ('undodb', 'undodb_native')
                   UNION ALL
                   SELECT (tableoid, oid)::undodb.object FROM pg_namespace
                   WHERE undodb._is_user_schema(nspname) AND NOT undodb._is_extension_member(tableoid, oid));
    WHEN command = 'drop owned' THEN
      RETURN undodb._belongings(tokens, '{o}');
    WHEN command = 'alter default' THEN
      RETURN undodb._objects_in(tokens, path, 'pg_namespace') || ('pg_default_acl'::regclass, 0)::undodb.object;
    WHEN command IN ('alter publication', 'cluster') THEN
      RETURN undodb._objects_in(tokens, path, 'pg_class');
    WHEN command IN ('grant', 'revoke') THEN
      names := tokens[place - (subject.kind = 'table')::int:];
      names := names[:array_position(names, CASE command WHEN 'grant' THEN 'to' ELSE 'from' END) - 1];
    WHEN command = 'create schema' THEN
      names := tokens[place:place + 4];
    WHEN command = 'create statistics' THEN
      catalog := 'pg_class';
      names := tokens[cardinality(tokens) - 2:];
    WHEN command = 'create rule' THEN
      names := undodb._name_tokens(tokens, array_position(tokens, 'to') + 1);
    WHEN command = 'create index' OR subject.kind IN ('trigger', 'rule', 'policy', 'constraint') THEN
      place := array_position(tokens, 'on', place) + 1;
      IF tokens[place] = 'domain' AND tokens[place + 1] NOT IN ('is', '.') AND subject.kind = 'constraint' THEN
        catalog := 'pg_type';
        place := place + 1;
      END IF;
      names := undodb._name_tokens(tokens, place);
    WHEN tokens[1] = 'drop' THEN
      names := tokens[place:];
    ELSE
      names := undodb._name_tokens(tokens, place + (command = 'select into' AND tokens[place] = 'unlogged')::int);
      IF subject.kind = 'column' THEN
        names := names[:cardinality(names) - 2];
      END IF;
  END CASE;
  RETURN CASE WHEN catalog IS NULL THEN '{}' ELSE undodb._objects_in(names, path, catalog) END;
END $$;

-- Those that the caller could drop. Nobody can have the others locked or copied.
CREATE OR REPLACE FUNCTION undodb._droppable(objects undodb.object[]) RETURNS undodb.object[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT (class, id)::undodb.object FROM unnest(objects) WHERE EXISTS (
      SELECT FROM (SELECT relowner, relnamespace FROM pg_class WHERE tableoid = class AND oid = id
                   UNION ALL
                   SELECT typowner, typnamespace FROM pg_type WHERE tableoid = class AND oid = id
                   UNION ALL
                   SELECT proowner, pronamespace FROM pg_proc WHERE tableoid = class AND oid = id
                   UNION ALL
                   SELECT nspowner, NULL FROM pg_namespace WHERE tableoid = class AND oid = id
                   UNION ALL
                   SELECT extowner, NULL FROM pg_extension WHERE tableoid = class AND oid = id) found (owner, namespace)
      WHERE pg_has_role(session_user, owner, 'MEMBER')
         OR pg_has_role(session_user, (SELECT nspowner FROM pg_namespace WHERE oid = namespace), 'MEMBER')));
END $$;

-- "objects" are to be described, and "doomed" may be dropped. "at_stake" are the relations that may lose values, in the
-- order in which the statement locks them. For "retypes", see retypes.sql.
CREATE OR REPLACE FUNCTION undodb._ddl_footprint(tokens text[], targets undodb.object[], path name[],
  OUT objects undodb.object[], OUT doomed oid[], OUT at_stake oid[], OUT retypes jsonb)
LANGUAGE plpgsql STABLE AS $$
DECLARE
  command text := undodb._command(tokens);
  cascades boolean := tokens[cardinality(tokens)] = 'cascade';
BEGIN
  retypes := '[]';
  IF tokens[1] = 'drop' AND tokens[2] NOT IN ('trigger', 'rule', 'policy') THEN
    objects := undodb._scope(targets || CASE command WHEN 'drop owned' THEN undodb._belongings(tokens, '{a,r}') END, false)
               || undodb._with_dependants(targets);
    doomed := ARRAY(SELECT id FROM undodb._doomed(targets, true));
    at_stake := undodb._in_lock_order(targets, ARRAY(
      SELECT id FROM undodb._doomed(undodb._droppable(targets), cascades)
      WHERE class = 'pg_class'::regclass AND NOT undodb._is_extension_member(class, id)), true);
  ELSIF command IN ('alter table', 'alter foreign') THEN
    SELECT * INTO objects, doomed, at_stake, retypes FROM undodb._alter_footprint(tokens, targets, path);
  ELSIF command = 'alter type' AND cascades THEN
    objects := undodb._with_dependants(targets);
  ELSIF command IN ('grant', 'revoke') AND (undodb._subject(tokens)).kind = 'all' THEN
    objects := targets || undodb._schema_members(targets);
  ELSE
    objects := undodb._scope(targets, tokens[1] <> 'comment' AND split_part(command, ' ', 2) IN ('index', 'trigger'));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._alter_footprint(tokens text[], targets undodb.object[], path name[],
  OUT objects undodb.object[], OUT doomed oid[], OUT at_stake oid[], OUT retypes jsonb)
LANGUAGE plpgsql STABLE AS $$
DECLARE
  action text[];
  dropped name[] := '{}';
  retyping jsonb := '[]';
  reaches_further boolean := false;
BEGIN
  retypes := '[]';
  FOR action IN SELECT undodb._table_actions(tokens) LOOP
    IF action[1] IN ('attach', 'detach') THEN  -- which leaves the other partitions alone
      objects := undodb._scope(targets, false)
                 || undodb._scope(undodb._objects_in(undodb._name_tokens(action, 3), path, 'pg_class'), true);
      RETURN;
    END IF;
    dropped := array_remove(dropped || undodb._dropped_column(action), NULL);
    IF action[1] = 'alter' AND (action[3] = 'type' OR action[3:4] = '{set,data}') THEN
      retyping := retyping || jsonb_build_array(action);
    END IF;
    reaches_further := reaches_further OR (action[1] = 'drop' AND action[cardinality(action)] = 'cascade');
  END LOOP;
  objects := undodb._scope(targets, true);
  IF dropped = '{}' AND retyping = '[]' AND NOT reaches_further THEN
    RETURN;
  END IF;

  IF undodb._droppable(targets) <> '{}' THEN
    retypes := undodb._retypes(retyping, (targets[1]).id, undodb._tables_among(objects), dropped);
    IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = (targets[1]).id AND attname = ANY (dropped))
       OR retypes @? '$[*] ? (@.conversion != "widening")' THEN
      at_stake := undodb._in_lock_order(targets, undodb._tables_among(objects), false);
    END IF;
  END IF;
  doomed := ARRAY(SELECT id FROM undodb._doomed(objects, true));
  -- A change of type makes other tables' foreign keys anew.
  IF reaches_further OR retyping <> '[]' THEN
    objects := objects || undodb._with_dependants(objects);
  END IF;
  IF reaches_further THEN
    at_stake := at_stake || ARRAY(SELECT id FROM unnest(objects) JOIN pg_class c ON c.oid = id WHERE relkind = 'm');
  END IF;
END $$;

-- Postgres locks the named tables in turn, and then their children, level by level. Before dropping a partition it
-- locks the parent.
CREATE OR REPLACE FUNCTION undodb._in_lock_order(targets undodb.object[], rels oid[], is_drop boolean) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  named oid[] := ARRAY(SELECT id FROM unnest(targets));
BEGIN
  RETURN ARRAY(
    SELECT c.oid FROM pg_class c WHERE c.oid = ANY (rels) AND relkind IN ('r', 'p', 'm') AND relpersistence <> 't'
    ORDER BY array_position(named, c.oid), (SELECT max(distance) FROM undodb._with_ancestors(c.oid)),
             CASE WHEN is_drop AND NOT relispartition THEN -c.oid::bigint ELSE c.oid::bigint END);
END $$;
