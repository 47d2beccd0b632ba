-- Whether the history holds everything that has happened to a table since a moment.

CREATE OR REPLACE FUNCTION undodb._whole_database() RETURNS uuid
LANGUAGE sql IMMUTABLE AS $$ SELECT '00000000-0000-0000-0000-000000000000'::uuid $$;

-- Notes that images of the actions are gone, and drops the hashes of their keys. The event replaces earlier ones of its kind.
CREATE OR REPLACE FUNCTION undodb._note_loss(table_ids uuid[], what text, handles text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  until bigint := undodb._last_write(ARRAY(SELECT transaction FROM undodb.actions WHERE handle = ANY (handles)));
BEGIN
  DELETE FROM undodb.row_index WHERE action = ANY (ARRAY(SELECT id FROM undodb.actions WHERE handle = ANY (handles)));
  DELETE FROM undodb.table_events WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM undodb.table_events WHERE table_id = ANY (table_ids) AND event = what AND moment < until FOR UPDATE SKIP LOCKED));
  INSERT INTO undodb.table_events (table_id, event, subject, moment) SELECT DISTINCT unnest(table_ids), what, '', until
  WHERE until IS NOT NULL ON CONFLICT DO NOTHING;
END $$;

-- To be called just before these actions are deleted.
CREATE OR REPLACE FUNCTION undodb._note_purge(handles text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  action_ids bigint[] := ARRAY(SELECT id FROM undodb.actions WHERE handle = ANY (handles));
BEGIN
  PERFORM undodb._note_loss(ARRAY[undodb._whole_database()], 'purged', handles);
  DELETE FROM undodb.children WHERE child = ANY (ARRAY(
    SELECT l.table_id FROM undodb.layouts l
    WHERE CASE WHEN l.id IN (SELECT layout FROM undodb.saved_rows WHERE action = ANY (action_ids) AND loss = 'drop')
               THEN undodb._layout_table(l) IS NULL END
    EXCEPT
    SELECT l.table_id FROM undodb.saved_rows s JOIN undodb.layouts l ON l.id = s.layout WHERE loss = 'drop' AND action <> ALL (action_ids)));
END $$;

-- To be called once images of the table have been taken out of these actions.
CREATE OR REPLACE FUNCTION undodb._note_erasure(rel oid, action_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  handles text[] := ARRAY(SELECT handle FROM undodb.actions WHERE id = ANY (action_ids));
BEGIN
  PERFORM undodb._note_loss(ARRAY(SELECT table_id FROM undodb._layouts_holding(rel)), 'erased', handles);
  PERFORM undodb._index_actions(handles);
END $$;

CREATE OR REPLACE FUNCTION undodb._event_is_after(e undodb.table_events, moment timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT e.moment > undodb._id_at(_event_is_after.moment)
      OR coalesce(undodb._last_write(ARRAY[e.transaction]) > undodb._id_at(_event_is_after.moment), false)
$$;

-- Why writes to one table can go unrecorded today, or may have since the moment without leaving a date.
CREATE OR REPLACE FUNCTION undodb._why_unrecorded_now(rel oid, moment timestamptz) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN CASE
    WHEN undodb._table_id(rel) IS NULL THEN 'is not tracked'
    WHEN NOT undodb._is_recorded(rel) OR undodb._recording_mode(rel, '{A}') IS NULL
      THEN 'has had the recorder''s triggers switched off or dropped; run undodb install'
    WHEN undodb._is_agents_only(rel) THEN 'records only the writes of agents'
    WHEN EXISTS (SELECT FROM undodb.roles WHERE kind = 'exempt') THEN 'may have been written by an exempt role'
    WHEN EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = rel) THEN 'is written by a subscription, which is not recorded'
    WHEN (SELECT relpersistence = 'u' FROM pg_class WHERE oid = rel) AND pg_postmaster_start_time() > moment
      THEN 'is unlogged, and the server has been restarted since'
    WHEN EXISTS (SELECT FROM undodb._unfamiliar_ties(rel) WHERE NOT is_noted) OR EXISTS (SELECT FROM undodb._lost_children(rel))
      THEN 'has gained or lost a partition or child at a time that undodb did not see; run undodb install'
  END;
END $$;

-- NULL if every change to the table's rows since the moment is in the history. Otherwise the reason, as a clause
-- that names the table. A table's children and partitioned parents count with it.
CREATE OR REPLACE FUNCTION undodb._why_unrecorded_since(rel oid, moment timestamptz) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  table_ids uuid[] := ARRAY(SELECT table_id FROM undodb._recording_tables(rel)) || undodb._whole_database();
  latest undodb.table_events;
BEGIN
  latest := (SELECT e FROM undodb.table_events e
             WHERE e.table_id = ANY (table_ids) AND CASE WHEN e.event IN ('gap', 'missed', 'regrouped', 'erased', 'upgraded', 'purged')
                                                         THEN undodb._event_is_after(e, _why_unrecorded_since.moment) END
             ORDER BY e.moment DESC LIMIT 1);
  RETURN coalesce(
    (SELECT undodb._table_name(member) || ' ' || why
     FROM undodb._family(rel) member, undodb._why_unrecorded_now(member, moment) why WHERE why IS NOT NULL LIMIT 1),
    format(CASE latest.event
      WHEN 'gap' THEN 'every write to %s has been recorded only since %s'
      WHEN 'missed' THEN 'an irreversible action changed rows of %s without recording them, before %s'
      WHEN 'regrouped' THEN '%s gained or lost a partition or child with its rows, before %s'
      WHEN 'erased' THEN 'a row of %s has been erased from the history before %s'
      WHEN 'upgraded' THEN 'the history of %s before %s is from an earlier undodb, which cannot show that it is complete'
      WHEN 'purged' THEN 'the history of %s before %s has been purged'
    END, undodb._table_name(rel), undodb._time_in_words(greatest(latest.moment, undodb._last_write(ARRAY[latest.transaction])))));
END $$;
