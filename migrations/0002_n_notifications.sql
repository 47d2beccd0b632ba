-- Where a worker sends notifications, and how far it has read the history for that channel.
CREATE TABLE undodb.channels (
  id text COLLATE "C" PRIMARY KEY,      -- a digest of the URL, which holds secrets
  snapshot pg_snapshot,                 -- the actions visible in it have been read
  read_at timestamptz NOT NULL,
  read_from timestamptz NOT NULL,       -- no transaction that is newer than the snapshot wrote before this
  running jsonb NOT NULL DEFAULT '{}',  -- the same time for each transaction that was running then, by its id
  failures int NOT NULL DEFAULT 0,
  busy_until timestamptz NOT NULL DEFAULT '-infinity',  -- each message moves it on; see _finish_notifications
  next_at timestamptz NOT NULL DEFAULT '-infinity'
);

-- What each channel has been told, or is still to be told. It holds no row's values.
CREATE TABLE undodb.notifications (
  channel text COLLATE "C" NOT NULL,
  kind text COLLATE "C" NOT NULL,
  subject text COLLATE "C" NOT NULL,  -- a handle, a request's id, or empty
  facts jsonb NOT NULL,
  created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  is_sent boolean NOT NULL DEFAULT false,
  PRIMARY KEY (channel, kind, subject)
);
