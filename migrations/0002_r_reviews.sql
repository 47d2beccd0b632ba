-- A task that its verifier has put to a person. It has no verdict and no lease while it waits.
ALTER TABLE undodb.task_runs
  ADD review_until timestamptz,  -- when it is rolled back if nobody has answered
  ADD reviewed_by text;
