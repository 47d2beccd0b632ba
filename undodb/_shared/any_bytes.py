"""Reading an SQL_ASCII database, whose text may hold any bytes. Those that are not UTF-8 become escapes."""

from typing import Any

from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.types.json import set_json_loads

from undodb._shared import exact_json
from undodb._shared.database import Connection

_UNKNOWN_TYPE = 0
_JSON_ESCAPES = {0xDC00 + byte: rf"\\x{byte:x}" for byte in range(0x80, 0x100)}


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return bytes(data).decode(errors="backslashreplace")


def load_json(data: str | bytes) -> Any:
    text = data if isinstance(data, str) else data.decode(errors="surrogateescape")
    return exact_json.loads(text.translate(_JSON_ESCAPES))


def accept(conn: Connection) -> None:
    """Have the server send text unchecked. It would otherwise fail the whole query over one such byte."""
    if conn.info.parameter_status("server_encoding") != "SQL_ASCII":
        return
    conn.execute("SET client_encoding = 'SQL_ASCII'")
    for kind in (_UNKNOWN_TYPE, "text", "varchar", "bpchar", "name", '"char"'):
        conn.adapters.register_loader(kind, _TextLoader)
    set_json_loads(load_json, conn)
