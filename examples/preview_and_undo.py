"""Preview a cascading delete, run it, and take it back."""

import os

import undodb

CLEAN_UP = "DELETE FROM orders WHERE placed_on < '2025-04-01'"

with undodb.connect(os.environ["UNDODB_DSN"], actor="cleanup-bot", autocommit=True) as conn:
    for effect in conn.preview(CLEAN_UP).tables:
        how = "by a cascade" if effect.cascade else "directly"
        print(f"{effect.table} would lose {effect.deleted} ({effect.share:.0%}), {how}")

    action = conn.execute(CLEAN_UP).action
    print(f"Deleted {action.rows} rows. The handle is {action.handle}.")

    print(f"Restored {conn.undo(action.handle).rows} rows.")
