-- Plainer names for what format 1 stored.
ALTER TABLE undodb.actions RENAME step TO ordinal;
ALTER TABLE undodb.actions RENAME effects TO row_counts;
ALTER TABLE undodb.actions RENAME is_watched TO counts_rows;
ALTER TABLE undodb.actions RENAME is_guarded TO via_gate;
ALTER TABLE undodb.actions RENAME is_confined TO is_agent_role;
ALTER TABLE undodb.milestones RENAME TO table_events;
ALTER INDEX undodb.milestones_pkey RENAME TO table_events_pkey;
ALTER INDEX undodb.actions_transaction_step_key RENAME TO actions_transaction_ordinal_key;
-- An index keeps its own copy of the column's name, and a restored database would differ in that.
ALTER TABLE undodb.actions_transaction_ordinal_key RENAME step TO ordinal;
