-- A schema change is opened before its statement, and closed after it. Opening describes the objects that the statement
-- may change, and saves the rows that it may drop. Closing describes them again, and keeps the differences.
--
-- Errors are caught only around reading. A block that catches them and writes takes a subtransaction id, and past 64
-- of those every session's snapshots slow down.

-- Comparable with the ids of row changes.
CREATE OR REPLACE FUNCTION undodb._blank_change(path name[]) RETURNS undodb.open_schema_changes
LANGUAGE plpgsql AS $$
BEGIN
  RETURN ((date_part('epoch', clock_timestamp()) * 1e9)::bigint + pg_backend_pid() % 1000, NULL::bigint, '[]'::jsonb, path, NULL::text,
          '{}'::undodb.object[], '{}'::oid[], '[]'::jsonb, '{}'::jsonb, '[]'::jsonb, NULL::text, '{}'::text[], NULL::xid);
END $$;

-- A lock_timeout that ends before Postgres would look for a deadlock.
CREATE OR REPLACE FUNCTION undodb._brief_wait() RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT greatest(1, extract(epoch FROM current_setting('deadlock_timeout')::interval) * 250)::int::text
$$;

-- Printing a view locks its tables, which the statement itself may not need. So this waits only briefly, and then lets
-- go of those locks by rolling back. There are either items or an obstacle.
CREATE OR REPLACE FUNCTION undodb._describe_unlocked(objects undodb.object[], aspect text, OUT items jsonb, OUT obstacle text)
LANGUAGE plpgsql AS $$
DECLARE
  setting text;
BEGIN
  setting := set_config('lock_timeout', undodb._brief_wait(), true);
  items := undodb._items(objects, aspect);
  RAISE SQLSTATE 'UDX02';
EXCEPTION WHEN OTHERS THEN
  obstacle := CASE WHEN items IS NULL THEN undodb._unrecorded_reason(SQLSTATE, SQLERRM) END;
END $$;

CREATE OR REPLACE FUNCTION undodb._unrecorded_reason(state text, message text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT 'a schema change could not be recorded: '
         || CASE WHEN state IN ('55P03', '40P01') THEN 'another transaction had locked a table that it bears on'
                 WHEN left(state, 2) IN ('42', 'XX', '54', '53') THEN message
                 ELSE 'SQLSTATE ' || state END  -- other messages can quote values
$$;

-- The footprints of the statements together. It first waits for whoever has a target locked, as the statement would, so
-- that what is read includes that transaction's work.
CREATE OR REPLACE FUNCTION undodb._survey(statements jsonb, path name[], OUT objects undodb.object[], OUT doomed oid[],
                                          OUT at_stake oid[], OUT retypes jsonb, OUT obstacles text[])
LANGUAGE plpgsql AS $$
DECLARE
  tokens text[];
  targets undodb.object[];
  footprint record;
BEGIN
  objects := '{}';
  doomed := '{}';
  retypes := '[]';
  obstacles := '{}';
  FOR n IN 0 .. jsonb_array_length(statements) - 1 LOOP
    tokens := undodb._text_array(statements -> n);
    targets := undodb._targets(tokens, path);
    IF tokens[1] NOT IN ('grant', 'revoke') AND jsonb_array_length(statements) = 1 THEN
      PERFORM pg_relation_size(id) FROM unnest(targets) WHERE class = 'pg_class'::regclass;
    END IF;
    footprint := undodb._ddl_footprint(tokens, targets, path);
    objects := objects || footprint.objects;
    doomed := doomed || footprint.doomed;
    retypes := retypes || footprint.retypes;
    at_stake := at_stake || footprint.at_stake;
  END LOOP;
EXCEPTION
  WHEN lock_not_available OR deadlock_detected THEN
    RAISE;
  WHEN OTHERS THEN
    obstacles := ARRAY[undodb._unrecorded_reason(SQLSTATE, SQLERRM)];
END $$;

-- The one aspect of a relation that the statement can change, or NULL.
CREATE OR REPLACE FUNCTION undodb._aspect(tokens text[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  command text := undodb._command(tokens);
BEGIN
  RETURN CASE WHEN command IN ('grant', 'revoke') THEN 'privileges'
              WHEN command = 'create index' OR tokens[1:3] = '{drop,index,concurrently}' THEN 'indexes'
              WHEN split_part(command, ' ', 2) IN ('trigger', 'policy') THEN 'code'
              WHEN command = 'alter table' THEN CASE WHEN undodb._adds_only_foreign_keys(tokens) THEN 'constraints' END
              WHEN command = 'comment' AND tokens[3] IN ('table', 'view') THEN 'comment'
              WHEN command = 'comment' AND tokens[3] = 'column' THEN 'columns' END;
END $$;

-- "statements" are lists of tokens. With "only_to_save", NULL unless values are at stake.
CREATE OR REPLACE FUNCTION undodb._open_change(statements jsonb, path name[], only_to_save boolean DEFAULT false)
RETURNS undodb.open_schema_changes LANGUAGE plpgsql AS $$
DECLARE
  surveyed record := undodb._survey(statements, path);
  change undodb.open_schema_changes;
  described record;
BEGIN
  IF only_to_save AND NOT EXISTS (SELECT FROM unnest(surveyed.at_stake) rel WHERE NOT undodb._is_repack_table(rel)) THEN
    RETURN NULL;
  ELSIF surveyed.at_stake <> '{}' THEN
    PERFORM undodb._lock_as_ddl(surveyed.at_stake, statements -> 0 ->> 0 = 'drop');
    surveyed := undodb._survey(statements, path);
  END IF;
  change := undodb._blank_change(path);  -- its id comes after all that it has waited for
  change.statements := statements;
  change.objects := surveyed.objects;
  change.doomed := surveyed.doomed;
  change.retypes := surveyed.retypes;
  change.obstacles := surveyed.obstacles;
  IF jsonb_array_length(statements) = 1 THEN
    change.aspect := undodb._aspect(undodb._text_array(statements -> 0));
  END IF;
  IF surveyed.at_stake <> '{}' THEN
    change.saved := undodb._save_tables(surveyed.at_stake);
    IF statements -> 0 ->> 0 = 'drop' AND NOT only_to_save THEN
      change.obstacles := change.obstacles || ARRAY(SELECT undodb._broken_keys(surveyed.at_stake));
    END IF;
    IF change.retypes <> '[]' THEN
      change.retypes := undodb._with_digests(change.retypes, change.saved);
    END IF;
  END IF;
  change.snapshot := pg_current_snapshot();
  described := undodb._describe_unlocked(change.objects, change.aspect);
  change.items := described.items;
  change.obstacles := array_remove(change.obstacles || described.obstacle, NULL);
  RETURN change;
END $$;

-- It is found again by its address, since a search of the index would take a predicate lock.
CREATE OR REPLACE FUNCTION undodb._store_open_change(change undodb.open_schema_changes) RETURNS tid
LANGUAGE plpgsql AS $$
DECLARE
  address tid;
BEGIN
  change.opened_by := pg_current_xact_id()::xid;
  INSERT INTO undodb.open_schema_changes SELECT (change).* RETURNING ctid INTO address;
  RETURN address;
END $$;
