-- The action that a transaction's writes belong to.
--
-- The setting undodb.action holds the address (ctid) of its row. Any client can change a setting, so it is
-- only a hint: the row must be this transaction's, and open. Going by address also takes no predicate lock
-- on an index, which would make SERIALIZABLE writers fail each other.

CREATE OR REPLACE FUNCTION undodb._action_address() RETURNS tid
LANGUAGE sql STABLE AS $$
  SELECT substring(current_setting('undodb.action', true) COLLATE "C" FROM '^[(][0-9]{1,9},[0-9]{1,4}[)]$')::tid
$$;

-- Faster, for a caller that catches the error from a setting that is no address.
CREATE OR REPLACE FUNCTION undodb._unchecked_address() RETURNS tid
LANGUAGE sql STABLE AS $$
  SELECT nullif(current_setting('undodb.action', true), '')::tid
$$;

-- A restored action can have this transaction's xid, but not its time as well.
CREATE OR REPLACE FUNCTION undodb._takes_writes(action undodb.actions) RETURNS boolean
LANGUAGE sql STABLE AS $$
  SELECT action.is_open AND action.xid = pg_current_xact_id() AND action.created_at >= now()
$$;

-- Derived and not drawn, so that a transaction whose settings were cleared still finds its actions. It is no
-- secret, and sha256 would cost a small transaction 1% of its time.
CREATE OR REPLACE FUNCTION undodb._transaction_handle() RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT encode(set_byte(set_byte(
    int8send(hashfloat8extended(date_part('epoch', now()), txid_current()))
    || int8send(hashint8extended(txid_current(), hashtext(undodb._database_identity()))),
    6, 72), 8, 128), 'hex')::uuid::text
$$;

-- No xid recurs for years, in which time the seconds above it have moved on. The database's own offset keeps
-- new ids apart from restored ones.
CREATE OR REPLACE FUNCTION undodb._action_id(ordinal int) RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT ((date_part('epoch', now())::bigint + (ordinal - 1700000000)) << 32) + txid_current() + hashtext(undodb._database_identity())
$$;

-- A statement with parameters seldom has a string, a comment or a number, and one search tells.
CREATE OR REPLACE FUNCTION undodb._has_no_literals(statement text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
  SELECT octet_length(statement) <= 1000 AND statement COLLATE "C" !~ $re$'|--|/\*|\$\D|(?:^|[^\w$])\d$re$
$$;

-- Keeps the longest start that is plain enough to take the literals out of with certainty, and drops the rest.
CREATE OR REPLACE FUNCTION undodb._without_literals(statement text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  whole text COLLATE "C";
  plain text COLLATE "C";
BEGIN
  IF undodb._has_no_literals(statement) THEN
    RETURN statement;
  END IF;
  whole := left(statement, 1000);
  IF ascii(whole) < 65 THEN  -- does not start with a letter
    whole := regexp_replace(whole, $re$^(?:\s|--[^\n\r]*[\n\r]|/\*(?:[^*/]|/+[^*/])*\*/)+$re$, '');
  END IF;
  plain := substring(whole FROM $re$^(?:[^'"$/-]|'[^'\\]*'|"[^"']*"|\$\d|/[^*'"$/-]|-[^'"$/-])*$re$);
  RETURN regexp_replace(plain, $re$(?:'[^']*')+|\m\d(?<!\$\d)[\w.]*$re$, '?', 'g')
         || CASE WHEN octet_length(plain) < octet_length(whole) OR length(left(statement, 1001)) > 1000 THEN ' ...' ELSE '' END;
END $$;

CREATE OR REPLACE FUNCTION undodb._point_at(address tid) RETURNS text
LANGUAGE sql AS $$
  SELECT set_config('undodb.action', coalesce(address::text, ''), true)
$$;

-- This transaction's latest action, or NULL. Afterwards the setting points at it.
CREATE OR REPLACE FUNCTION undodb._latest_action() RETURNS undodb.actions
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  action undodb.actions;
  address tid;
BEGIN
  IF pg_current_xact_id_if_assigned() IS NULL THEN
    RETURN NULL;
  END IF;
  SELECT * INTO action FROM undodb.actions a
  WHERE a.ctid = undodb._action_address() AND undodb._takes_writes(a);
  IF NOT FOUND THEN
    SELECT a.ctid INTO address FROM undodb.actions a
    WHERE a.transaction = undodb._transaction_handle() ORDER BY a.ordinal DESC LIMIT 1;
    PERFORM undodb._point_at(address);
    SELECT * INTO action FROM undodb.actions a WHERE a.ctid = address;
  END IF;
  RETURN action;
END $$;

-- Starts the transaction's first action, and returns its address. NULL if it has one already.
CREATE OR REPLACE FUNCTION undodb._start_first_action(actor_name text, statement_text text, guarded boolean, watched boolean)
RETURNS tid LANGUAGE plpgsql AS $$
DECLARE
  confined boolean := coalesce(session_user = ANY (undodb._planned_agents()), undodb._has_kind(session_user, 'agent'));
  address tid;
BEGIN
  INSERT INTO undodb.actions AS a (id, transaction, ordinal, actor, db_user, statement, undo_until, via_gate, is_agent_role, counts_rows,
                                   role, end_user, application)
  VALUES (undodb._action_id(1), undodb._transaction_handle(), 1, coalesce(actor_name, session_user), session_user,
          CASE WHEN NOT confined THEN statement_text END,
          clock_timestamp() + coalesce(undodb._planned_undo_window(), undodb._policy('undo_window')::interval),
          guarded, confined, confined OR watched,
          undodb._switched_role(), undodb._end_user(coalesce(undodb._planned_end_user_setting(), undodb._policy('end_user_setting'))),
          current_setting('application_name'))
  ON CONFLICT (transaction, ordinal) DO NOTHING
  RETURNING CASE WHEN NOT EXISTS (SELECT FROM undodb.pauses) OR undodb._is_unpaused(actor_name) THEN undodb._point_at(a.ctid) END
  INTO address;
  RETURN address;
END $$;

-- The same for a write that nothing announced.
CREATE OR REPLACE FUNCTION undodb._start_plain_action() RETURNS tid
LANGUAGE sql AS $$
  SELECT undodb._start_first_action(NULL, undodb._without_literals(coalesce(current_query(), '')), false, false)
$$;

-- Starts an action, and closes the one before it. A NULL statement is filled in by the first write.
-- With "counts_itself", the caller answers for watching it.
CREATE OR REPLACE FUNCTION undodb._start_action(actor_name text, statement_text text, guarded boolean,
                                                counts_itself boolean DEFAULT false) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  watched boolean := (guarded OR statement_text IS NULL) AND NOT counts_itself;
  previous undodb.actions;
  pointer text;
BEGIN
  IF undodb._action_address() IS NULL THEN
    IF undodb._start_first_action(actor_name, statement_text, guarded, watched) IS NOT NULL THEN
      RETURN;
    END IF;
  END IF;
  previous := undodb._latest_action();
  IF previous.id IS NULL THEN
    PERFORM undodb._start_first_action(actor_name, statement_text, guarded, watched);
    RETURN;
  END IF;

  actor_name := coalesce(actor_name, previous.actor);
  PERFORM undodb._require_unpaused(actor_name);
  UPDATE undodb.actions SET is_open = false WHERE ctid = undodb._action_address() AND is_open;
  INSERT INTO undodb.actions AS a (id, transaction, ordinal, actor, db_user, statement, undo_until, task, overwritten,
                                   via_gate, is_agent_role, counts_rows, role, end_user, application)
  VALUES (undodb._action_id(previous.ordinal + 1), previous.transaction, previous.ordinal + 1, actor_name, session_user,
          CASE WHEN NOT previous.is_agent_role THEN statement_text END,
          clock_timestamp() + undodb._policy('undo_window')::interval, previous.task, previous.overwritten,
          guarded OR previous.via_gate, previous.is_agent_role, previous.is_agent_role OR NOT counts_itself,
          undodb._switched_role(), undodb._callers_end_user(), current_setting('application_name'))
  RETURNING undodb._point_at(a.ctid) INTO pointer;
END $$;

-- The action that takes the next write, started now if there is none.
CREATE OR REPLACE FUNCTION undodb._open_action() RETURNS undodb.actions
LANGUAGE plpgsql AS $$
DECLARE
  action undodb.actions := undodb._latest_action();
BEGIN
  IF action.is_open THEN
    RETURN action;
  END IF;
  PERFORM undodb._start_action(NULL, undodb._without_literals(current_query()), false);
  RETURN undodb._latest_action();
END $$;

CREATE OR REPLACE FUNCTION undodb._checked_actor(actor text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  IF length(actor) NOT BETWEEN 1 AND 200 THEN
    RAISE invalid_parameter_value USING MESSAGE = 'An actor''s name has 1 to 200 characters. Choose one such as support-bot.';
  END IF;
  RETURN actor;
END $$;

-- The triggers' WHEN clause, once a role is exempt. Postgres parses that clause again for every statement, so it
-- is one call with no argument. An exempt role is still recorded once its transaction has an action.
CREATE OR REPLACE FUNCTION undodb._is_recorded_session() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN session_user OPERATOR(pg_catalog.<>) ALL (coalesce(undodb._planned_exempt(), undodb._exempt_roles()))
      OR pg_catalog.current_setting('undodb.action', true) OPERATOR(pg_catalog.<>) '';
END $$;

CREATE OR REPLACE FUNCTION undodb._mark_irreversible(reason text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  action undodb.actions := undodb._open_action();
  pointer text;
BEGIN
  IF action.is_agent_role AND action.tier <> 'irreversible' AND NOT action.is_provisional THEN
    PERFORM undodb._require_approval(reason);
  END IF;
  UPDATE undodb.actions a SET tier = 'irreversible', undo_until = NULL, reasons = array_remove(a.reasons, reason) || reason
  WHERE a.ctid = undodb._action_address()
  RETURNING undodb._point_at(a.ctid) INTO pointer;
END $$;

CREATE OR REPLACE FUNCTION undodb._is_blank(action undodb.actions) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (
    SELECT NOT action.is_undo AND action.tier = 'reversible'
       AND NOT EXISTS (SELECT FROM undodb.all_changes c WHERE c.action = _is_blank.action.id));
END $$;
