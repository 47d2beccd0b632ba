-- Every node works out the same handle and action id for a transaction, without asking another.

-- It comes from the id that Citus gives the transaction. A lone statement on one shard has none, and needs none.
CREATE OR REPLACE FUNCTION undodb._transaction_handle() RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  shared record := get_current_transaction_id();
BEGIN
  IF shared.transaction_number = 0 THEN
    IF undodb._serves_another_node() THEN
      RETURN undodb._hashed_handle(txid_current(), now(), hashtext(undodb._database_identity()));
    END IF;
    PERFORM create_intermediate_result('undodb', 'SELECT');  -- the cheapest call for which Citus gives out that id
    shared := get_current_transaction_id();
  END IF;
  RETURN undodb._hashed_handle(shared.transaction_number, shared.transaction_stamp, shared.initiator_node_identifier);
END $$;

CREATE OR REPLACE FUNCTION undodb._hashed_handle(number bigint, started timestamptz, node int) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT encode(substr(sha256(int8send(number) || timestamptz_send(started) || int4send(node)), 1, 16), 'hex')::uuid::text
$$;

-- The ids of a transaction's actions count up from this. It is read from the handle's second half.
CREATE OR REPLACE FUNCTION undodb._transaction_key(handle uuid) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
  SELECT ('x' || encode(substr(uuid_send(handle), 9), 'hex'))::bit(64)::bigint >> 1
$$;

CREATE OR REPLACE FUNCTION undodb._action_id(ordinal int) RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT undodb._transaction_key(undodb._transaction_handle()::uuid) + ordinal
$$;

-- The handle of an action that only shards have recorded. It keeps the second half, by which a node finds the action.
CREATE OR REPLACE FUNCTION undodb._shard_handle(transaction uuid, action_id bigint) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
  SELECT encode(substr(sha256(int8send(action_id)), 1, 8) || substr(uuid_send(transaction), 9), 'hex')::uuid::text
$$;

-- Which of the transaction's actions takes its writes. A client that sets it can only spoil its own handles.
CREATE OR REPLACE FUNCTION undodb._announced_ordinal() RETURNS int
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN current_setting('undodb.ordinal', true) <> ''
              THEN coalesce(substring(current_setting('undodb.ordinal') FROM '^[1-9][0-9]{0,7}$')::int, 1) ELSE 1 END
$$;

-- A table's id and columns as one number that is the same on every node. It is negative, which no layout's id is.
CREATE OR REPLACE FUNCTION undodb._shape(table_id uuid, columns jsonb) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
  SELECT hashtextextended(concat(table_id, array_agg(ARRAY[c ->> 'name', CASE WHEN (c ->> 'type_oid')::bigint < 10000 THEN c ->> 'type' END]
                                                     ORDER BY n)) COLLATE "C", 0) | (1::bigint << 63)
  FROM jsonb_array_elements(columns) WITH ORDINALITY e (c, n)
$$;
