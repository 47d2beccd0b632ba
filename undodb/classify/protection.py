"""What would operate or disable undodb. Each check returns the refusal in plain words, or None."""

import re

from undodb.classify.facts import Name
from undodb.classify.tree import ROUTINES, Node, constant, dotted, object_type, objects, strings

SCHEMA = "undodb"
_EXTENSIONS = (SCHEMA, "undodb_native")
UNDO_FUNCTIONS = frozenset({"undo", "undo_since", "undo_only"})
_OPEN_FUNCTIONS = UNDO_FUNCTIONS | {
    "as_of",
    "column_kinds",
    "conflicts",
    "diff",
    "inverse",
    "row_versions",
    "schema_changes",
    "schema_diff",
    "search",
    "current_handle",
    "status",
    "policy",
}
_OPEN_VIEWS = frozenset({"history", "requests", "effects", "tasks"})

# Listed, since an application may give its own tables the prefix too. The first have a say in which code
# runs, as whom and with what settings. The others only describe data, and some migrations do write to them.
_CONTROLLING_NAMES = """
    aggregate am amop amproc attrdef auth_members authid cast class conversion database db_role_setting
    default_acl depend event_trigger foreign_data_wrapper foreign_server foreign_table inherits language
    namespace opclass operator opfamily parameter_acl partitioned_table policy proc publication
    publication_namespace publication_rel range replication_origin rewrite seclabel shdepend shseclabel
    subscription subscription_rel tablespace transform trigger ts_parser ts_template type user_mapping
    settings
"""
_DESCRIBING_NAMES = """
    attribute collation constraint description enum extension index init_privs largeobject
    largeobject_metadata sequence shdescription statistic statistic_ext statistic_ext_data ts_config
    ts_config_map ts_dict
"""
_DESCRIBING = frozenset(f"pg_{name}" for name in _DESCRIBING_NAMES.split())
_CATALOGS = _DESCRIBING | {f"pg_{name}" for name in _CONTROLLING_NAMES.split()}

_ON = frozenset({"on", "1", "t", "tr", "tru", "true", "y", "ye", "yes"})
_SETTINGS = {
    "session_replication_role": (frozenset({"origin"}), "switches off triggers and foreign keys"),
    "track_counts": (_ON, "hides writes to unrecorded tables from undodb"),
    "event_triggers": (_ON, "stops undodb from seeing schema changes"),
    "standard_conforming_strings": (_ON, "makes the server read strings differently from undodb"),
    "session_authorization": (frozenset(), "changes whom undodb holds responsible"),
}
_SCHEMA_IN_PATH = re.compile(rf'(?:^|,)\s*+"?{SCHEMA}"?\s*+(?:,|$)', re.IGNORECASE)

_ASK = "If it is needed, ask an operator to do it with the undodb command or psql."
COMPUTED_SETTING = (
    "set_config() with a computed name could switch undodb off. Give the setting's name as a constant."
)
RESET_AMONG_WRITES = (
    "Resetting all settings in the middle of a write would clear undodb's own. Send it as a call of its own."
)
SWITCHES_ALL = "ALTER TABLE would switch the triggers that record changes. Name your own triggers one by one."
ENCODING_AMONG_STATEMENTS = (
    "Changing client_encoding changes how the other statements are read. Send it as a call of its own."
)

_ACCESS_SHARE = 1
_DRIVERS_PREFIXES = (SCHEMA, "_pg3_")
# Expressions are judged as reads and calls; the rest are lists of columns or labels, not dotted names.
_NOT_TARGETS = frozenset(
    {"SelectStmt", "FuncCall", "ColumnRef", "sql_body", "actions", "args"}
    | {"vals", "keys", "including", "fk_attrs", "pk_attrs", "aliases", "colNames", "cols", "columns"}
)


def protected_setting(name: str, value: str | None = None) -> str | None:
    """The refusal for giving a setting this value. A value of None stands for one that is not known."""
    name = name.lower()
    if name in _SETTINGS:
        allowed, effect = _SETTINGS[name]
        if value is None or value.lower() not in allowed:
            return f"Changing {name} {effect}. Leave it as it is."
    elif name == "search_path" and _SCHEMA_IN_PATH.search(value or ""):
        return (
            f"With {SCHEMA} on the search path its objects pass for others. Write {SCHEMA}.history in full."
        )
    return resetting(name)


def resetting(name: str) -> str | None:
    if name.lower().startswith(f"{SCHEMA}."):
        return f"The setting {name} belongs to undodb. Leave it as it is."
    return None


def reading(table: Name) -> str | None:
    if table.schema == SCHEMA and table.name not in _OPEN_VIEWS:
        return f"{table} is private to undodb. Read undodb.history or undodb.diff(handle) instead."
    return None


def writing(table: Name) -> str | None:
    if table.schema == SCHEMA:
        return f"Only undodb itself writes to {table}. To take an action back, call undo(handle)."
    if _is_catalog(table) and table.name not in _DESCRIBING:
        return f"Writing to the system catalog {table} could switch undodb off. Use SET or DDL instead."
    return None


def catalog_escape(table: Name) -> str | None:
    """Why a write that is not refused must still wait for a person."""
    if _is_catalog(table) and table.name in _DESCRIBING:
        return f"it writes to the system catalog {table.name}, whose rows undodb does not record"
    return None


def _is_catalog(table: Name) -> bool:
    return table.schema == "pg_catalog" or (table.schema is None and table.name in _CATALOGS)


def preparing(name: str) -> str | None:
    if name.startswith(_DRIVERS_PREFIXES):
        return f"undodb prepares its own statements under names such as {name}. Choose another."
    return None


def is_dumping(tag: str, node: Node) -> bool:
    """Whether it is pg_dump's lock on, or copy of, undodb's tables. The role's privileges decide those."""
    if tag == "LockStmt":
        return bool(node["mode"] == _ACCESS_SHARE)
    is_to_client = tag == "CopyStmt" and not node.keys() & {"is_from", "filename", "is_program"}
    return is_to_client and "attlist" in node and node.get("relation", {}).get("schemaname") == SCHEMA


def calling(function: Name) -> str | None:
    if function.schema == SCHEMA and function.name not in _OPEN_FUNCTIONS:
        return f"{function}() operates undodb, which this connection may not do. {_ASK}"
    return None


def altering(command: str, tag: str, node: Node) -> str | None:
    """The refusal for DDL that is aimed at any part of undodb."""
    if _switches_recorder(node) or _names_part(tag, node) or _reaches_into_schema(node):
        return f"{command} would change undodb itself. Leave its objects out. {_ASK}"
    return None


def _switches_recorder(node: Node) -> bool:
    changes = (item["AlterTableCmd"] for item in node.get("cmds", ()))
    return any(each["subtype"].endswith("Trig") and each["name"].startswith(SCHEMA) for each in changes)


def leaving_switched(switches: frozenset[tuple[Name, bool]]) -> tuple[str, ...]:
    """A migration may switch all of a table's triggers off, provided that it switches them on again."""
    return () if all((table, not is_on) in switches for table, is_on in switches) else (SWITCHES_ALL,)


def _names_part(tag: str, node: Node) -> bool:
    """Whether it names the schema, the extension, one of the triggers or the bare `undo`."""
    kind = "SCHEMA" if node.get("targtype") == "ACL_TARGET_ALL_IN_SCHEMA" else object_type(node)
    listed = objects(node)
    names = [parts[-1] for parts in listed] + [node[key] for key in ("subname", "newname") if key in node]
    if (kind == "SCHEMA" and SCHEMA in names) or (kind == "EXTENSION" and set(_EXTENSIONS) & set(names)):
        return True
    if kind in ("TRIGGER", "EVENT_TRIGGER") and any(name.startswith(SCHEMA) for name in names):
        return True
    if node.get("trigname", "").startswith(SCHEMA) or node.get("extname") in _EXTENSIONS:
        return True
    if tag == "CreateFunctionStmt":
        return _is_bare_undo(dotted(node["funcname"]))
    if tag == "AlterFunctionStmt":
        return _is_bare_undo(dotted(node["func"]["objname"]))
    # A routine counts under its old name and schema, and under those that it is given.
    return kind in ROUTINES and any(
        _is_bare_undo(Name(schema, name))
        for parts in listed
        for schema in (parts[-2] if len(parts) > 1 else None, node.get("newschema", SCHEMA))
        for name in (parts[-1], node.get("newname", ""))
    )


def _is_bare_undo(function: Name) -> bool:
    return function.name == "undo" and function.schema in (None, "public")


def _reaches_into_schema(node: Node) -> bool:
    """Look at every name in the statement, so that no kind of DDL needs its own rule."""
    pending = [node]
    while pending:
        current = pending.pop()
        if SCHEMA in (current.get("schemaname"), current.get("newschema")):
            return True
        if "pubobjtype" in current and current.get("name") == SCHEMA:
            return True
        if current.get("defname") in ("schema", "schemas") and (value := current.get("arg")):
            schemas = strings(value["List"]["items"]) if "List" in value else [constant(value)]
            if SCHEMA in schemas:
                return True
        for key, value in current.items():
            if key in _NOT_TARGETS:
                continue
            if isinstance(value, dict):
                pending.append(value)
            elif isinstance(value, list):
                if key != "objects" and SCHEMA in strings(value)[:-1]:
                    return True
                pending += value
    return False
