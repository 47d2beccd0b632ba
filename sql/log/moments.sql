-- Which side of a moment a transaction is on. It goes by the transaction's last write: one that waited for another's
-- row, or saw it, then comes after that other.

-- The ids of changes are nanoseconds.
CREATE OR REPLACE FUNCTION undodb._id_at(moment timestamptz) RETURNS bigint
LANGUAGE sql STABLE AS $$
  SELECT (greatest(least(extract(epoch FROM moment), 9e9), 0) * 1e9)::bigint
$$;

CREATE OR REPLACE FUNCTION undodb._moment_of(id bigint) RETURNS timestamptz
LANGUAGE sql IMMUTABLE AS $$
  SELECT to_timestamp(id / 1e9)
$$;

-- Rounded up, so that the time which a message names is one that works.
CREATE OR REPLACE FUNCTION undodb._time_in_words(id bigint) RETURNS text
LANGUAGE sql STABLE AS $$
  SELECT to_char(undodb._moment_of(id + 1000000000) AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')
$$;

-- The actions of every transaction whose last write came after the moment, whoever made them, in no order.
-- Changes have no index on time. The row index knows how long before its last write an action can have started.
CREATE OR REPLACE FUNCTION undodb._actions_after(moment timestamptz) RETURNS SETOF undodb.actions
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET jit = off AS $$
DECLARE
  moment_id bigint := undodb._id_at(moment);
  earliest timestamptz := coalesce((SELECT least(moment - longest_action, indexed_until) FROM undodb.row_index_progress), '-infinity');
BEGIN
  RETURN QUERY
  SELECT * FROM undodb.actions WHERE transaction IN (
    SELECT a.transaction FROM undodb.actions a
    WHERE a.created_at >= earliest AND EXISTS (SELECT FROM undodb.all_changes c WHERE c.action = a.id AND c.id > moment_id)
    UNION ALL
    SELECT a.transaction FROM undodb.actions a WHERE a.created_at > moment AND (a.is_undo OR a.tier <> 'reversible'));
END $$;

-- The last write of the transactions, as the id of a change. NULL if they wrote nothing.
CREATE OR REPLACE FUNCTION undodb._last_write(transactions text[]) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT max(greatest((SELECT max(c.id) FROM undodb.all_changes c WHERE c.action = a.id),
                              CASE WHEN a.is_undo OR a.tier <> 'reversible' THEN undodb._id_at(a.created_at) END))
          FROM undodb.actions a WHERE a.transaction = ANY (transactions));
END $$;
