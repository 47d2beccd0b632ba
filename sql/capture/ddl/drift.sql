-- Without event triggers, other clients' DDL goes unseen. A digest of each object lets status at least name what changed.

CREATE OR REPLACE FUNCTION undodb._user_objects() RETURNS undodb.object[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(
    SELECT (class, id)::undodb.object FROM (
      SELECT tableoid, oid, relnamespace FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'f')
      UNION ALL
      SELECT tableoid, oid, typnamespace FROM pg_type t
      WHERE typtype IN ('e', 'd') OR typtype = 'c' AND (SELECT relkind FROM pg_class WHERE oid = typrelid) = 'c'
      UNION ALL
      SELECT tableoid, oid, pronamespace FROM pg_proc WHERE oid NOT IN (SELECT function_id FROM undodb._bare_undos() WHERE is_ours)
      UNION ALL
      SELECT tableoid, oid, oid FROM pg_namespace) o (class, id, namespace)
    JOIN pg_namespace n ON n.oid = namespace
    WHERE CASE WHEN undodb._is_user_schema(nspname) THEN NOT undodb._is_extension_member(class, id) END)
$$;

-- A hash of the OID and of the versions of its catalog rows. A restore changes it, and so does DDL that changes nothing.
CREATE OR REPLACE FUNCTION undodb._catalog_version(id oid) RETURNS bigint
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
  RETURN (SELECT (sum(hashtextextended(xmin::text, id::bigint) >> 16))::bigint FROM (
    WITH rels AS (SELECT id UNION ALL SELECT indexrelid FROM pg_index WHERE indrelid = id UNION ALL SELECT typrelid FROM pg_type WHERE oid = id)
    SELECT xmin FROM pg_class WHERE oid = ANY (ARRAY(TABLE rels))
    UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid = ANY (ARRAY(TABLE rels)) AND attnum > 0
    UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid = id
    UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid = id OR contypid = id
    UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid = id
    UNION ALL SELECT xmin FROM pg_policy WHERE polrelid = id
    UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class = id
    UNION ALL SELECT xmin FROM pg_inherits WHERE inhrelid = id
    UNION ALL SELECT xmin FROM pg_sequence WHERE seqrelid = id
    UNION ALL SELECT xmin FROM pg_statistic_ext WHERE stxrelid = id
    UNION ALL SELECT xmin FROM pg_description WHERE objoid = id
    UNION ALL SELECT xmin FROM pg_type WHERE oid = id
    UNION ALL SELECT xmin FROM pg_enum WHERE enumtypid = id
    UNION ALL SELECT xmin FROM pg_proc WHERE oid = id
    UNION ALL SELECT xmin FROM pg_namespace WHERE oid = id
    UNION ALL SELECT xmin FROM pg_default_acl WHERE defaclnamespace = id) versions);
END $$;

-- The digest does not depend on the order of columns, which an undo can change.
CREATE OR REPLACE FUNCTION undodb._object_digests(objects undodb.object[]) RETURNS TABLE (name text, digest text, version bigint)
LANGUAGE plpgsql AS $$
DECLARE
  object undodb.object;
  items jsonb;
BEGIN
  FOREACH object IN ARRAY objects LOOP
    version := undodb._catalog_version(object.id);
    items := (undodb._describe_unlocked(ARRAY[object], NULL)).items;
    SELECT min(item ->> 'name') FILTER (WHERE item ? 'is_main'),
           sum(hashtextextended((item ->> 'name') || undodb._normalized_definition(item), 0))::text INTO name, digest
    FROM jsonb_array_elements(items) item;
    IF items IS NULL THEN
      name := '';  -- it is in use, and nothing can be said of it
    END IF;
    IF name IS NOT NULL THEN
      RETURN NEXT;
    END IF;
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION undodb._has_event_triggers() RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT EXISTS (SELECT FROM pg_event_trigger WHERE evtfoid = 'undodb._after_client_ddl'::regproc)
$$;

-- Takes the schema as it is now for the one that undodb knows. Also clears what failed CONCURRENTLY forms have left.
CREATE OR REPLACE FUNCTION undodb._note_catalog() RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  DELETE FROM undodb.open_schema_changes WHERE id < date_part('epoch', now() - interval '7 days') * 1e9;
  DELETE FROM undodb.known_objects WHERE name IS NOT NULL;
  IF NOT undodb._has_event_triggers() THEN
    INSERT INTO undodb.known_objects SELECT name, 0, digest, version FROM undodb._object_digests(undodb._user_objects()) WHERE name <> '';
  END IF;
END $$;

-- The same for the objects of a change that was recorded. A rename changes how its dependants are printed.
CREATE OR REPLACE FUNCTION undodb._note_recorded(change undodb.schema_changes) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  objects undodb.object[];
BEGIN
  IF change.differences = '[]' OR undodb._has_event_triggers() THEN
    RETURN;
  END IF;
  objects := ARRAY(SELECT DISTINCT ((item ->> 'class')::oid, (item ->> 'object_oid')::oid)::undodb.object
                   FROM jsonb_path_query(change.differences, '$[*].* ? (exists(@.class))') item);
  IF change.differences -> 0 ? 'is_renamed' OR change.differences @? '$[*].*.labels' THEN
    objects := objects || undodb._with_dependants(objects);
  END IF;
  INSERT INTO undodb.known_objects
  SELECT name, change.id, max(digest), max(version) FROM (
    SELECT name, digest, version FROM undodb._object_digests(objects) WHERE name <> ''
    UNION ALL
    SELECT item ->> 'name', NULL, NULL FROM jsonb_path_query(change.differences, '$[*].before ? (@.is_main == true)') item
    UNION ALL
    SELECT name, NULL, NULL FROM undodb.known_objects, jsonb_path_query(change.differences, '$[*] ? (@.is_renamed == true).before ? (@.kind == "schema")') item
    WHERE strpos(name, ' ' || undodb._object_name(item) || '.') > 0) seen
  WHERE name NOT LIKE 'extension %' GROUP BY name ON CONFLICT DO NOTHING;
END $$;

-- What has changed since, with no schema change recorded.
CREATE OR REPLACE FUNCTION undodb._drift() RETURNS SETOF text
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  IF undodb._has_event_triggers() OR NOT EXISTS (SELECT FROM undodb.known_objects) THEN
    RETURN;
  END IF;
  RETURN QUERY
  WITH known AS MATERIALIZED (SELECT DISTINCT ON (name) name, digest, version FROM undodb.known_objects ORDER BY name, seen DESC),
  objects AS MATERIALIZED (SELECT class, id, undodb._catalog_version(id) AS version FROM unnest(undodb._user_objects())),
  present AS MATERIALIZED (
    SELECT name, digest FROM known JOIN objects USING (version)
    UNION ALL
    SELECT name, digest FROM undodb._object_digests(ARRAY(
      SELECT (class, id)::undodb.object FROM objects o WHERE NOT EXISTS (SELECT FROM known WHERE known.version = o.version))))
  SELECT name || CASE WHEN known.digest IS NULL THEN ' was created' WHEN present.digest IS NULL THEN ' was dropped' ELSE ' was changed' END
  FROM known FULL JOIN present USING (name)
  WHERE name <> '' AND known.digest IS DISTINCT FROM present.digest
    AND (present.digest IS NOT NULL OR NOT EXISTS (SELECT FROM present p WHERE p.name = ''))
  ORDER BY name;
END $$;
