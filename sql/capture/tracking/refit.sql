-- Gives tables the triggers that they are meant to have, and keeps what is stored about them up to date.

-- The id is kept, so that old handles work again once the table is tracked again.
CREATE OR REPLACE FUNCTION undodb._exclude(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO undodb.exclusions
  VALUES (coalesce(undodb._table_id(rel), undodb._exclusion(rel), gen_random_uuid()), undodb._table_name(rel), undodb._origin(rel))
  ON CONFLICT DO NOTHING;
  PERFORM undodb._detach(rel);
END $$;

-- Whether this transaction made the table, and has put nothing in it.
CREATE OR REPLACE FUNCTION undodb._is_new_and_empty(rel oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT age(t.xmin) <= 0 AND pg_relation_size(rel) = 0 FROM pg_type t
          WHERE t.oid = (SELECT reltype FROM pg_class WHERE oid = rel));
END $$;

-- The id that the table has or had. Its triggers may have been dropped, as by an uninstall that was cut short.
CREATE OR REPLACE FUNCTION undodb._known_id(rel oid) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN coalesce(undodb._table_id(rel), undodb._exclusion(rel), CASE WHEN NOT undodb._is_new_and_empty(rel) THEN (
    SELECT (array_agg(table_id ORDER BY id DESC))[1] FROM undodb.layouts WHERE relid = rel AND origin = undodb._origin(rel)) END);
END $$;

-- "misses_nothing" says that the table cannot have been written while it lacked its triggers.
CREATE OR REPLACE FUNCTION undodb._refit(rel oid, mode text, misses_nothing boolean DEFAULT false) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  known_id uuid := undodb._known_id(rel);
  id uuid := coalesce(known_id, gen_random_uuid());
  had_gap boolean := NOT misses_nothing AND undodb._recording_mode(rel, '{A}') IS NULL
                     AND (known_id IS NOT NULL OR NOT undodb._is_new_and_empty(rel));
BEGIN
  IF mode = 'excluded' THEN
    PERFORM undodb._exclude(rel);
  ELSIF mode = 'none' THEN
    PERFORM undodb._detach(rel);
  ELSE
    PERFORM undodb._attach(rel, mode, id);
    DELETE FROM undodb.exclusions WHERE table_id = id;
    PERFORM undodb._refresh(rel);
    PERFORM undodb._note_gap(rel) WHERE had_gap;
  END IF;
END $$;

-- An extension may forbid triggers on a table. That must not keep the other tables from being tracked.
CREATE OR REPLACE FUNCTION undodb._refit_or_pass_over(rel oid, mode text) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
  PERFORM undodb._refit(rel, mode);
EXCEPTION
  WHEN lock_not_available OR transaction_rollback OR insufficient_resources THEN
    RAISE;
  WHEN OTHERS THEN
    INSERT INTO undodb.passed_over VALUES (undodb._origin(rel), SQLERRM) ON CONFLICT DO NOTHING;
END $$;

-- Returns whether anything changed.
CREATE OR REPLACE FUNCTION undodb._cover_if_wanted(rel oid, repair boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._refit(relid, mode) FROM undodb._misfits(rel, repair);
  RETURN FOUND;
END $$;

-- Brings what is stored about a table up to date. Exclusions and masks know it by name and by OID: a rename
-- spoils one and a restore the other, so each is mended from its partner while that still holds.
CREATE OR REPLACE FUNCTION undodb._refresh(rel oid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  id uuid := undodb._table_id(rel);
BEGIN
  IF id IS NULL THEN
    id := undodb._exclusion(rel);
    UPDATE undodb.exclusions SET table_name = undodb._table_name(rel), origin = undodb._origin(rel)
    WHERE table_id = id AND (table_name, origin) <> (undodb._table_name(rel), undodb._origin(rel));
  ELSE
    -- Stored now, the layout is committed before the first write, whose plan can then keep it.
    PERFORM undodb._layout(rel, id);
    PERFORM undodb._note_unvalidated(rel), undodb._note_children(rel);
  END IF;
  IF id IS NOT NULL AND EXISTS (SELECT FROM undodb.masks) THEN
    PERFORM undodb._store_masks(rel, id, undodb._masked_names(rel));
  END IF;
END $$;

-- Refreshes the tables whose triggers fit, and returns the others. It locks none.
-- A plan made while pg_trigger is still small would scan it for every table, hence enable_seqscan.
CREATE OR REPLACE FUNCTION undodb._survey_tables() RETURNS oid[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off /* pinned settings */ AS $$
DECLARE
  misfits oid[];
BEGIN
  DELETE FROM undodb.passed_over WHERE true;
  misfits := ARRAY(SELECT relid FROM undodb._all_misfits());
  PERFORM undodb._refresh(oid) FROM (SELECT oid FROM undodb._user_tables() WHERE relkind IN ('r', 'p') EXCEPT SELECT unnest(misfits)) rest;
  RETURN misfits;
END $$;

-- The lock that covering the tables takes. Asking for the weaker one first would stall whoever reads and then writes.
CREATE OR REPLACE FUNCTION undodb._covering_lock(tables oid[]) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN undodb._native_recorder() <> 0 AND EXISTS (
    SELECT FROM unnest(tables) rel, undodb._recording_mode(rel, '{A,O,R,D}') mode
    WHERE mode IS NOT NULL AND NOT undodb._keeps_trigger_names(rel, mode)) THEN 'ACCESS EXCLUSIVE' ELSE 'SHARE ROW EXCLUSIVE' END
$$;

-- For a table that is locked. Its mode is worked out only now, since a migration may have come first.
CREATE OR REPLACE FUNCTION undodb._cover_locked(rel oid) RETURNS void
LANGUAGE sql AS $$
  SELECT undodb._refit_or_pass_over(rel, undodb._lacking_mode(rel, undodb._tree_mode(rel), true))
$$;

-- Covers every table in the present transaction, which keeps their locks until it ends. See api/steps.sql for the other way.
CREATE OR REPLACE FUNCTION undodb._cover_all() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off /* pinned settings */ AS $$
DECLARE
  misfits oid[] := undodb._survey_tables();
BEGIN
  PERFORM undodb._lock_for_triggers(misfits, undodb._covering_lock(misfits));
  PERFORM undodb._cover_locked(rel) FROM unnest(misfits) rel;
  PERFORM undodb._drop_unused_native(), undodb._forget_planned_layouts(), undodb._note_catalog();
END $$;
