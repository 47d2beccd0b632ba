"""The schema changes that undodb tries to take back. Whether it can is settled by rehearsing each one."""

from undodb.classify.commands import is_temporary
from undodb.classify.lexer import tokens
from undodb.classify.tree import Node, object_type

_CREATIONS = frozenset(
    {
        "CreateTableAsStmt",
        "IndexStmt",
        "ViewStmt",
        "CreateSeqStmt",
        "CreateEnumStmt",
        "CompositeTypeStmt",
        "CreateDomainStmt",
    }
)
_OBJECTS = frozenset({"TABLE", "VIEW", "MATVIEW", "INDEX", "SEQUENCE", "TYPE", "DOMAIN", "SCHEMA"})
_PARTS = frozenset({"COLUMN", "TABCONSTRAINT"})
# Ownership, privileges, row security and triggers are left to a person, although they could be put back.
_TABLE_CHANGES = frozenset(
    {
        "AT_AddColumn",
        "AT_DropColumn",
        "AT_AlterColumnType",
        "AT_ColumnDefault",
        "AT_SetNotNull",
        "AT_DropNotNull",
        "AT_AddConstraint",
        "AT_DropConstraint",
        "AT_ValidateConstraint",
        "AT_AddIdentity",
        "AT_DropIdentity",
    }
)


def is_restorable(tag: str, node: Node, text: str) -> bool:
    # undodb finds the objects by the names in the text, and does not read escapes in them.
    return _is_of_a_known_kind(tag, node) and not any(
        token.kind == "quoted" and not token.text.startswith('"') for token in tokens(text)
    )


def _is_of_a_known_kind(tag: str, node: Node) -> bool:
    match tag:
        case "CreateStmt":
            # A temporary table gets here only as the heir of a lasting one, whose writes it would hide.
            return not is_temporary(node["relation"])
        case "SelectStmt":
            return "intoClause" in node
        case "ClusterStmt":
            return True
        case "CreateSchemaStmt":
            return "schemaname" in node and "schemaElts" not in node
        case "DropStmt":
            return object_type(node) in _OBJECTS
        case "CommentStmt":
            return object_type(node) in _OBJECTS | _PARTS
        case "RenameStmt":
            of_table = node.get("relationType") != "OBJECT_FOREIGN_TABLE"
            return of_table and object_type(node) in _OBJECTS | _PARTS
        case "AlterObjectSchemaStmt":
            return object_type(node) == "TABLE"
        case "AlterTableStmt":
            changes = {item["AlterTableCmd"]["subtype"] for item in node["cmds"]}
            return object_type(node) == "TABLE" and changes <= _TABLE_CHANGES
    return tag in _CREATIONS


def words(text: str) -> list[str]:
    """The statement as `sql/ddl/words.sql` takes it: no literals, and a quote before each quoted name."""
    return [
        f'"{token.name}' if token.kind == "quoted" else token.text
        for token in tokens(text)
        if token.kind in ("word", "quoted") or token.text in (".", ",", "(", ")")
    ]
