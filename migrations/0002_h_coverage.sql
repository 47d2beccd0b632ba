-- Tables that record only agent roles, the gate, and transactions that call begin_action. A partition or an
-- inheritance child follows its ancestors.
CREATE TABLE undodb.agents_only (
  table_id uuid PRIMARY KEY
);

-- Tables that would not take the recorder's triggers. Each install tries them again.
CREATE TABLE undodb.passed_over (
  origin text PRIMARY KEY,
  error text NOT NULL
);
