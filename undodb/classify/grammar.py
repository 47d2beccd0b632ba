"""Makes the parser, which has the newest grammar, read text as an older server does.

A word that has become a keyword is an ordinary name to that server: on Postgres 15, `json_value(a, b)`
calls the application's function. Such a word is disguised before parsing, and restored in the tree.
"""

import re
from itertools import count

from undodb.classify.lexer import tokens

NEWEST = 180000
OLDEST = 140000

# By the first version that has them. Unreserved keywords are left out, since they still work as names.
KEYWORDS_SINCE = {
    **dict.fromkeys(
        ("system_user", "json_array", "json_arrayagg", "json_object", "json_objectagg"),
        160000,
    ),
    **dict.fromkeys(
        ("json", "json_exists", "json_query", "json_scalar", "json_serialize", "json_table", "json_value"),
        170000,
    ),
    "merge_action": 170000,
}
_LATEST_ADDITION = max(KEYWORDS_SINCE.values())
_MAY_HAVE_ONE = re.compile("json|system_user|merge_action", re.IGNORECASE)
# Postgres 16 has IS JSON and FORMAT JSON, though the word is not yet reserved.
_BEFORE_KEYWORD_JSON = ("is", "not", "format")
_PRIVATE_USE = 0xF0000


def disguise(sql: str, server_version: int) -> tuple[str, dict[int, str]]:
    """The text, of the same length, and the table by which `str.translate` restores its names."""
    if server_version >= _LATEST_ADDITION or not _MAY_HAVE_ONE.search(sql):
        return sql, {}
    unused = (chr(point) for point in count(_PRIVATE_USE) if chr(point) not in sql)
    stand_ins: dict[str, str] = {}
    parts: list[str] = []
    copied, previous = 0, ""
    for token in tokens(sql):
        is_newer = token.kind == "word" and KEYWORDS_SINCE.get(token.text, 0) > server_version
        if is_newer and not (token.text == "json" and previous in _BEFORE_KEYWORD_JSON):
            initial = token.text[0]
            if initial not in stand_ins:
                stand_ins[initial] = next(unused)
            parts += sql[copied : token.start], stand_ins[initial], token.text[1:]
            copied = token.end
        previous = token.text
    return "".join([*parts, sql[copied:]]), {ord(stand_in): real for real, stand_in in stand_ins.items()}
