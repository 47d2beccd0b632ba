-- Gives the session back its own role and settings.
DO $$
BEGIN
  PERFORM pg_catalog.set_config(key, coalesce(value, ''), true) FROM jsonb_each_text(current_setting('undodb.outer')::jsonb);
END $$;
