-- Gives the session back its own role and settings.
DO $$
BEGIN
  PERFORM set_config(key, value, true) FROM jsonb_each_text(current_setting('undodb.outer')::jsonb);
END $$;
