"""Ask on the terminal about a call that cannot be undone. The DSN's role must be an operator."""

import os

import undodb


def ask(request: undodb.Request) -> bool:
    print(f"{request.actor} wants to run: {request.statement}")
    for reason in request.reasons:
        print(f"  {reason}")
    return input("Allow it? [y/N] ").strip().lower() == "y"


with undodb.connect(os.environ["UNDODB_DSN"], actor="cleanup-bot", autocommit=True, on_approval=ask) as conn:
    try:
        cursor = conn.execute("DELETE FROM page_views")
    except undodb.Denied as denied:
        print(f"Denied, and not asked again before {denied.request.expires_at:%H:%M %Z}.")
    else:
        print(f"Deleted {cursor.rowcount} rows for good.")
