"""A bank under load and under faults, audited against its clients' own ledger. See docs/faults.md."""
