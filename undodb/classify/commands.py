"""Each kind of statement: what it is called, and what holds for it whatever it contains."""

from undodb.classify.facts import Kind
from undodb.classify.tree import Node, enabled, object_type, objects, options

# `{}` stands for the type of the object that the statement is about.
_COMMANDS = {
    Kind.CONTROL: {"TransactionStmt": ""},
    Kind.SESSION: {
        "VariableSetStmt": "SET",
        "VariableShowStmt": "SHOW",
        "ConstraintsSetStmt": "SET CONSTRAINTS",
        "ListenStmt": "LISTEN",
        "UnlistenStmt": "UNLISTEN",
        "NotifyStmt": "NOTIFY",
        "DiscardStmt": "DISCARD",
        "DeallocateStmt": "DEALLOCATE",
        "ClosePortalStmt": "CLOSE",
        "PrepareStmt": "PREPARE",
        "LockStmt": "LOCK",
    },
    Kind.MAINTENANCE: {
        "VacuumStmt": "VACUUM",
        "ReindexStmt": "REINDEX",
        "ClusterStmt": "CLUSTER",
        "CheckPointStmt": "CHECKPOINT",
    },
    Kind.READ: {
        "SelectStmt": "SELECT",
        "ExplainStmt": "EXPLAIN",
        "FetchStmt": "FETCH",
        "CopyStmt": "COPY",
        "ReturnStmt": "RETURN",
    },
    Kind.CURSOR: {"DeclareCursorStmt": "DECLARE"},
    Kind.WRITE: {
        "InsertStmt": "INSERT",
        "UpdateStmt": "UPDATE",
        "DeleteStmt": "DELETE",
        "MergeStmt": "MERGE",
        "TruncateStmt": "TRUNCATE",
        "CallStmt": "CALL",
        "DoStmt": "DO",
        "ExecuteStmt": "EXECUTE",
    },
    Kind.SCHEMA: {
        "AlterCollationStmt": "ALTER COLLATION",
        "AlterDefaultPrivilegesStmt": "ALTER DEFAULT PRIVILEGES",
        "AlterDomainStmt": "ALTER DOMAIN",
        "AlterEnumStmt": "ALTER TYPE",
        "AlterExtensionContentsStmt": "ALTER EXTENSION",
        "AlterExtensionStmt": "ALTER EXTENSION",
        "AlterFdwStmt": "ALTER FOREIGN DATA WRAPPER",
        "AlterForeignServerStmt": "ALTER SERVER",
        "AlterFunctionStmt": "ALTER {}",
        "AlterObjectDependsStmt": "ALTER {}",
        "AlterObjectSchemaStmt": "ALTER {}",
        "AlterOpFamilyStmt": "ALTER OPERATOR FAMILY",
        "AlterOperatorStmt": "ALTER OPERATOR",
        "AlterOwnerStmt": "ALTER {}",
        "AlterPolicyStmt": "ALTER POLICY",
        "AlterPublicationStmt": "ALTER PUBLICATION",
        "AlterSeqStmt": "ALTER SEQUENCE",
        "AlterStatsStmt": "ALTER STATISTICS",
        "AlterTSConfigurationStmt": "ALTER TEXT SEARCH CONFIGURATION",
        "AlterTSDictionaryStmt": "ALTER TEXT SEARCH DICTIONARY",
        "AlterTableStmt": "ALTER {}",
        "AlterTypeStmt": "ALTER TYPE",
        "AlterUserMappingStmt": "ALTER USER MAPPING",
        "CommentStmt": "COMMENT",
        "CompositeTypeStmt": "CREATE TYPE",
        "CreateAmStmt": "CREATE ACCESS METHOD",
        "CreateCastStmt": "CREATE CAST",
        "CreateConversionStmt": "CREATE CONVERSION",
        "CreateDomainStmt": "CREATE DOMAIN",
        "CreateEnumStmt": "CREATE TYPE",
        "CreateExtensionStmt": "CREATE EXTENSION",
        "CreateFdwStmt": "CREATE FOREIGN DATA WRAPPER",
        "CreateForeignServerStmt": "CREATE SERVER",
        "CreateForeignTableStmt": "CREATE FOREIGN TABLE",
        "CreateFunctionStmt": "CREATE FUNCTION",
        "CreateOpClassStmt": "CREATE OPERATOR CLASS",
        "CreateOpFamilyStmt": "CREATE OPERATOR FAMILY",
        "CreatePLangStmt": "CREATE LANGUAGE",
        "CreatePolicyStmt": "CREATE POLICY",
        "CreatePublicationStmt": "CREATE PUBLICATION",
        "CreateRangeStmt": "CREATE TYPE",
        "CreateSchemaStmt": "CREATE SCHEMA",
        "CreateSeqStmt": "CREATE SEQUENCE",
        "CreateStatsStmt": "CREATE STATISTICS",
        "CreateStmt": "CREATE TABLE",
        "CreateTableAsStmt": "CREATE {} AS",
        "CreateTransformStmt": "CREATE TRANSFORM",
        "CreateTrigStmt": "CREATE TRIGGER",
        "CreateUserMappingStmt": "CREATE USER MAPPING",
        "DefineStmt": "CREATE {}",
        "DropStmt": "DROP {}",
        "DropUserMappingStmt": "DROP USER MAPPING",
        "GrantStmt": "GRANT",
        "ImportForeignSchemaStmt": "IMPORT FOREIGN SCHEMA",
        "IndexStmt": "CREATE INDEX",
        "RefreshMatViewStmt": "REFRESH MATERIALIZED VIEW",
        "RenameStmt": "ALTER {}",
        "RuleStmt": "CREATE RULE",
        "SecLabelStmt": "SECURITY LABEL",
        "ViewStmt": "CREATE VIEW",
    },
    Kind.SERVER: {
        "AlterDatabaseRefreshCollStmt": "ALTER DATABASE",
        "AlterDatabaseSetStmt": "ALTER DATABASE",
        "AlterDatabaseStmt": "ALTER DATABASE",
        "AlterEventTrigStmt": "ALTER EVENT TRIGGER",
        "AlterRoleSetStmt": "ALTER ROLE",
        "AlterRoleStmt": "ALTER ROLE",
        "AlterSubscriptionStmt": "ALTER SUBSCRIPTION",
        "AlterSystemStmt": "ALTER SYSTEM",
        "AlterTableMoveAllStmt": "ALTER {} ALL IN TABLESPACE",
        "AlterTableSpaceOptionsStmt": "ALTER TABLESPACE",
        "CreateEventTrigStmt": "CREATE EVENT TRIGGER",
        "CreateRoleStmt": "CREATE ROLE",
        "CreateSubscriptionStmt": "CREATE SUBSCRIPTION",
        "CreateTableSpaceStmt": "CREATE TABLESPACE",
        "CreatedbStmt": "CREATE DATABASE",
        "DropOwnedStmt": "DROP OWNED",
        "DropRoleStmt": "DROP ROLE",
        "DropSubscriptionStmt": "DROP SUBSCRIPTION",
        "DropTableSpaceStmt": "DROP TABLESPACE",
        "DropdbStmt": "DROP DATABASE",
        "GrantRoleStmt": "GRANT",
        "LoadStmt": "LOAD",
        "ReassignOwnedStmt": "REASSIGN OWNED",
    },
}
_BY_TAG = {tag: (kind, command) for kind, group in _COMMANDS.items() for tag, command in group.items()}
UNKNOWN = "UNKNOWN"

_TRANSACTION_COMMANDS = {"START": "BEGIN", "PREPARE": "PREPARE TRANSACTION"}
_OBJECT_WORDS = {
    "ATTRIBUTE": "TYPE",
    "DOMCONSTRAINT": "DOMAIN",
    "FDW": "FOREIGN DATA WRAPPER",
    "FOREIGN_SERVER": "SERVER",
    "LARGEOBJECT": "LARGE OBJECT",
    "MATVIEW": "MATERIALIZED VIEW",
    "OPCLASS": "OPERATOR CLASS",
    "OPFAMILY": "OPERATOR FAMILY",
    "STATISTIC_EXT": "STATISTICS",
    "TABCONSTRAINT": "TABLE",
    "TSCONFIGURATION": "TEXT SEARCH CONFIGURATION",
    "TSDICTIONARY": "TEXT SEARCH DICTIONARY",
    "TSPARSER": "TEXT SEARCH PARSER",
    "TSTEMPLATE": "TEXT SEARCH TEMPLATE",
}
_BEYOND_THE_SCHEMA = ("DATABASE", "ROLE", "TABLESPACE", "SUBSCRIPTION", "PARAMETER_ACL", "EVENT_TRIGGER")
_LOSSY_CHANGES = frozenset(
    {"AT_DropColumn", "AT_AlterColumnType", "AT_DropConstraint", "AT_DropIdentity", "AT_DropExpression"}
    | {"AT_SetExpression", "AT_DetachPartition", "AT_SetUnLogged"}
)
_NEVER_IN_TRANSACTION = frozenset(
    {"VACUUM", "ALTER SYSTEM", "CREATE DATABASE", "DROP DATABASE", "CREATE TABLESPACE", "DROP TABLESPACE"}
    | {"COMMIT PREPARED", "ROLLBACK PREPARED", "DISCARD ALL"}
    # These three depend on the replication slot, which the text does not always show.
    | {"CREATE SUBSCRIPTION", "ALTER SUBSCRIPTION", "DROP SUBSCRIPTION"}
)


def identify(tag: str, node: Node) -> tuple[Kind, str]:
    """The kind and the command, before looking inside. What is not listed counts as the worst kind."""
    kind, command = _BY_TAG.get(tag, (Kind.SERVER, UNKNOWN))
    if "{}" in command:
        about = object_type(node)
        if about == "COLUMN":
            about = node["relationType"].removeprefix("OBJECT_")
        command = command.format(_OBJECT_WORDS.get(about, about.replace("_", " ")))
    if kind is Kind.SCHEMA and object_type(node) in _BEYOND_THE_SCHEMA:
        kind = Kind.SERVER
    match tag:
        case "TransactionStmt":
            verb = node["kind"].removeprefix("TRANS_STMT_")
            command = _TRANSACTION_COMMANDS.get(verb, verb.replace("_", " "))
        case "CopyStmt":
            command = "COPY FROM" if node.get("is_from") else "COPY TO"
            if "filename" in node or "is_program" in node:
                kind = Kind.SERVER
            elif node.get("is_from"):
                kind = Kind.WRITE
        case "VariableSetStmt" if node["kind"].startswith("VAR_RESET"):
            command = "RESET ALL" if node["kind"] == "VAR_RESET_ALL" else "RESET"
        case "DiscardStmt":
            command = node["target"].replace("_", " ")
        case "VacuumStmt" if not node.get("is_vacuumcmd"):
            command = "ANALYZE"
        case "ClusterStmt" if "indexname" in node:
            kind = Kind.SCHEMA  # It marks the index, for later runs.
        case "FetchStmt" if node.get("ismove"):
            command = "MOVE"
        case "GrantStmt" | "GrantRoleStmt" if not node.get("is_grant"):
            command = "REVOKE"
        case "CreateFunctionStmt" if node.get("is_procedure"):
            command = "CREATE PROCEDURE"
    return kind, command


def server_escape(command: str, node: Node) -> str:
    if command == UNKNOWN:
        return "undodb does not know this kind of statement"
    if command.startswith("COPY"):
        effect = "runs a program" if node.get("is_program") else "uses a file"
        return f"{command} {effect} on the server, which a rollback does not reach"
    return f"{command} reaches beyond the tables and schemas that undodb can restore"


def is_temporary(range_var: Node) -> bool:
    return range_var.get("relpersistence") == "t" or range_var.get("schemaname") == "pg_temp"


def only_temporary(tag: str, node: Node) -> bool:
    """Whether the text alone shows that this DDL concerns nothing but the session's temporary objects."""
    match tag:
        case "CreateStmt":
            # A child's rows show up in its parent.
            return is_temporary(node["relation"]) and "inhRelations" not in node
        case "CreateTableAsStmt":
            return is_temporary(node["into"]["rel"])
        case "ViewStmt":
            return is_temporary(node["view"])
        case "CreateSeqStmt":
            return is_temporary(node["sequence"])
        case "IndexStmt":
            return is_temporary(node["relation"])
        case "DropStmt" if object_type(node) in ("TABLE", "VIEW", "INDEX", "SEQUENCE"):
            return node["behavior"] != "DROP_CASCADE" and all(
                parts[:-1] == ["pg_temp"] for parts in objects(node)
            )
    return False


def is_lossy(command: str, node: Node) -> bool:
    changes = (item["AlterTableCmd"]["subtype"] for item in node.get("cmds", ()))
    return command.startswith("DROP") or not _LOSSY_CHANGES.isdisjoint(changes)


def outside_transaction(command: str, tag: str, node: Node) -> bool:
    match tag:
        case "IndexStmt" | "DropStmt":
            return bool(node.get("concurrent"))
        case "ReindexStmt":
            return "relation" not in node or enabled(node.get("params"), "concurrently")
        case "ClusterStmt":
            return "relation" not in node
        case "AlterDatabaseStmt":
            return "tablespace" in options(node.get("options"))
        case "AlterTableStmt":
            details = (item["AlterTableCmd"].get("def", {}) for item in node["cmds"])
            return any(detail.get("PartitionCmd", {}).get("concurrent") for detail in details)
    return command in _NEVER_IN_TRANSACTION
