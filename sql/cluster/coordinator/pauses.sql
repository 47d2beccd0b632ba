-- Each worker has a copy of undodb.pauses, so that a paused role cannot write to its shards either.

CREATE OR REPLACE FUNCTION undodb._copy_pauses() RETURNS void
LANGUAGE plpgsql /* pinned settings */ AS $$
BEGIN
  PERFORM undodb._commit_in_two_phases();
  PERFORM FROM undodb._on_nodes(format('undodb._pause_on_node(%L)', ARRAY(SELECT p FROM undodb.pauses p))) node (is_done boolean);
END $$;

-- A worker that is down must not stand in the way of an emergency stop.
CREATE OR REPLACE FUNCTION undodb._after_pause() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
  IF undodb._own_group() = 0 THEN
    PERFORM undodb._copy_pauses();
  END IF;
  RETURN NULL;
EXCEPTION WHEN connection_exception OR SQLSTATE 'UD008' THEN
  RAISE WARNING 'That holds for the gate, but the workers have not heard of it: %. When they can be reached, run: undodb install', SQLERRM;
  RETURN NULL;
END $$;

DO $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'undodb.pauses'::regclass AND tgname = 'tell_workers') THEN
    CREATE TRIGGER tell_workers AFTER INSERT OR UPDATE OR DELETE ON undodb.pauses FOR EACH ROW EXECUTE FUNCTION undodb._after_pause();
  END IF;
END $$;
