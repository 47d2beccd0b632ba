-- Plainer names for what format 1 stored.
ALTER TABLE undodb.actions RENAME step TO ordinal;
ALTER TABLE undodb.actions RENAME effects TO row_counts;
ALTER TABLE undodb.actions RENAME is_watched TO counts_rows;
ALTER TABLE undodb.actions RENAME is_guarded TO via_gate;
ALTER TABLE undodb.actions RENAME is_confined TO is_agent_role;
ALTER TABLE undodb.milestones RENAME TO table_events;
