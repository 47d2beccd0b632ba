/*
 * Finds and reads the log's tables with no query. That, and writing them so, is sound only while they are
 * as the migrations made them, so they are checked, and otherwise the SQL does the storing.
 */
#include "postgres.h"

#include "log_tables.h"
#include "native.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_am.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/xid8.h"

static const ColumnName action_columns[ACTION_COLUMNS] = {
    [A_ID] = {"id", INT8OID},
    [A_CREATED_AT] = {"created_at", TIMESTAMPTZOID},
    [A_UNDO_UNTIL] = {"undo_until", TIMESTAMPTZOID},
    [A_XID] = {"xid", XID8OID},
    [A_OVERWRITTEN] = {"overwritten", INT8OID},
    [A_HANDLE] = {"handle", TEXTOID},
    [A_TRANSACTION] = {"transaction", TEXTOID},
    [A_ORDINAL] = {"ordinal", INT4OID},
    [A_IS_OPEN] = {"is_open", BOOLOID},
    [A_COUNTS_ROWS] = {"counts_rows", BOOLOID},
    [A_VIA_GATE] = {"via_gate", BOOLOID},
    [A_IS_AGENT_ROLE] = {"is_agent_role", BOOLOID},
    [A_IS_PROVISIONAL] = {"is_provisional", BOOLOID},
    [A_IS_UNDO] = {"is_undo", BOOLOID},
    [A_IS_ERASED] = {"is_erased", BOOLOID},
    [A_ACTOR] = {"actor", TEXTOID},
    [A_DB_USER] = {"db_user", TEXTOID},
    [A_TIER] = {"tier", TEXTOID},
    [A_STATEMENT] = {"statement", TEXTOID},
    [A_ROLE] = {"role", TEXTOID},
    [A_END_USER] = {"end_user", TEXTOID},
    [A_APPLICATION] = {"application", TEXTOID},
};

static const ColumnName change_columns[CHANGE_COLUMNS] = {
    [C_ACTION] = {"action", INT8OID},    [C_ID] = {"id", INT8OID}, [C_LAYOUT] = {"layout", INT8OID},
    [C_ROWS] = {"rows", INT4OID},        [C_OP] = {"op", TEXTOID}, [C_BEFORE] = {"before", TEXTARRAYOID},
    [C_AFTER] = {"after", TEXTARRAYOID},
};

LogTable actions = {.name = "actions", .columns = action_columns, .column_count = ACTION_COLUMNS};
LogTable changes = {.name = "changes", .columns = change_columns, .column_count = CHANGE_COLUMNS};
static Oid pauses;

static void forget_log_table(Datum argument pg_attribute_unused(), Oid relid)
{
    if (!OidIsValid(relid) || relid == actions.relid)
        actions.is_checked = false;
    if (!OidIsValid(relid) || relid == changes.relid)
        changes.is_checked = false;
    if (!OidIsValid(relid) || relid == pauses)
        pauses = InvalidOid;
}

void init_log_tables(void)
{
    CacheRegisterRelcacheCallback(forget_log_table, 0);
}

/* Any other column is left NULL, so it must allow that and have no default. */
static bool find_columns(LogTable *table, TupleDesc attributes)
{
    int found = 0;

    for (int place = 0; place < attributes->natts; place++) {
        Form_pg_attribute attribute = TupleDescAttr(attributes, place);
        int known = 0;

        while (known < table->column_count &&
               strcmp(NameStr(attribute->attname), table->columns[known].name) != 0)
            known++;
        if (known == table->column_count ? attribute->attnotnull || attribute->atthasdef
                                         : attribute->atttypid != table->columns[known].type)
            return false;
        if (known < table->column_count) {
            table->places[known] = place;
            found++;
        }
    }
    return found == table->column_count;
}

static bool has_only_plain_indexes(Relation relation, bool counts_unready)
{
    bool are_plain = true;
    ListCell *each;

    foreach (each, RelationGetIndexList(relation)) {
        Relation index = index_open(lfirst_oid(each), RowExclusiveLock);

        if (counts_unready || index->rd_index->indisready)
            are_plain &= index->rd_rel->relam == BTREE_AM_OID && index->rd_index->indimmediate &&
                         !index->rd_index->indisexclusion && RelationGetIndexExpressions(index) == NIL &&
                         RelationGetIndexPredicate(index) == NIL;
        index_close(index, RowExclusiveLock);
    }
    return are_plain;
}

/* Such as pg_repack's, whose copy of the table would lack each row that passed it by. */
static bool has_insert_triggers(Relation relation)
{
    for (int i = 0; relation->trigdesc && i < relation->trigdesc->numtriggers; i++)
        if (TRIGGER_FOR_INSERT(relation->trigdesc->triggers[i].tgtype))
            return true;
    return false;
}

static bool fits(LogTable *table, Relation relation, bool counts_unready_indexes)
{
    return relation->rd_rel->relkind == RELKIND_RELATION && relation->rd_rules == NULL &&
           !has_insert_triggers(relation) && find_columns(table, RelationGetDescr(relation)) &&
           has_only_plain_indexes(relation, counts_unready_indexes);
}

static void check(LogTable *table, Relation relation)
{
    while (!table->is_checked) {
        table->is_as_expected = false;
        table->is_checked = true;
        table->is_as_expected = fits(table, relation, true);
    }
}

static bool is_as_expected(LogTable *table)
{
    if (!table->is_checked || !table->is_as_expected) {
        table->relid = engine_table(table->name);
        table->is_checked = false;

        Relation relation = try_table_open(table->relid, AccessShareLock);

        if (relation == NULL)
            return false;
        check(table, relation);
        table_close(relation, NoLock);
    }
    return table->is_as_expected;
}

bool log_is_as_expected(void)
{
    return is_as_expected(&actions) && is_as_expected(&changes);
}

/* Taken at the write, so that the commit neither waits for the log nor finds it altered. False if it is. */
bool lock_log(void)
{
    LockRelationOid(actions.relid, RowExclusiveLock);
    LockRelationOid(changes.relid, RowExclusiveLock);
    return log_is_as_expected();
}

bool reads_log(List *relids)
{
    return list_member_oid(relids, actions.relid) || list_member_oid(relids, changes.relid);
}

/* A transaction keeps the lock under which it started one. Unlike the setting, no client can clear that. */
bool may_have_stored_action(void)
{
    LOCKTAG tag;

    SET_LOCKTAG_RELATION(tag, MyDatabaseId, actions.relid);
#if PG_VERSION_NUM >= 170000
    return LockHeldByMe(&tag, RowExclusiveLock, false);
#else
    return LockHeldByMe(&tag, RowExclusiveLock);
#endif
}

static Datum action_value(TupleTableSlot *row, int column)
{
    bool is_null;
    Datum value = slot_getattr(row, actions.places[column] + 1, &is_null);

    return is_null ? Int64GetDatum(0) : value;
}

/* The action that the setting points at, if it is this transaction's. See sql/log/actions.sql. */
bool find_stored_action(StoredAction *action)
{
    const char *setting = action_setting();
    unsigned int block;
    unsigned short offset;

    if (setting == NULL || sscanf(setting, "(%9u,%4hu)", &block, &offset) != 2 || offset == 0 ||
        !is_as_expected(&actions) || !may_have_stored_action())
        return false;

    Relation relation = table_open(actions.relid, NoLock);
    TupleTableSlot *row = table_slot_create(relation, NULL);
    ItemPointerData address;

    ItemPointerSet(&address, block, offset);

    bool is_own = block < RelationGetNumberOfBlocks(relation) &&
                  table_tuple_fetch_row_version(relation, &address, SnapshotSelf, row) &&
                  FullTransactionIdEquals(DatumGetFullTransactionId(action_value(row, A_XID)),
                                          GetTopFullTransactionId());

    if (is_own)
        *action = (StoredAction){.id = DatumGetInt64(action_value(row, A_ID)),
                                 .takes_writes = DatumGetBool(action_value(row, A_IS_OPEN)) &&
                                                 DatumGetTimestampTz(action_value(row, A_CREATED_AT)) >=
                                                     GetCurrentTransactionStartTimestamp(),
                                 .counts_rows = DatumGetBool(action_value(row, A_COUNTS_ROWS)),
                                 .via_gate = DatumGetBool(action_value(row, A_VIA_GATE))};
    ExecDropSingleTupleTableSlot(row);
    table_close(relation, NoLock);
    return is_own;
}

/* Looked up in every transaction, so that a pause acts at once. */
bool has_pauses(void)
{
    Oid relid = OidIsValid(pauses) ? pauses : (pauses = engine_table("pauses"));
    Relation relation = try_table_open(relid, AccessShareLock);

    if (relation == NULL)
        return true;

    bool has_rows = relation->rd_rel->relkind != RELKIND_RELATION;

    if (!has_rows && RelationGetNumberOfBlocks(relation) > 0) {
        TupleTableSlot *row = table_slot_create(relation, NULL);
        TableScanDesc scan = table_beginscan(relation, SnapshotSelf, 0, NULL);

        has_rows = table_scan_getnextslot(scan, ForwardScanDirection, row);
        table_endscan(scan);
        ExecDropSingleTupleTableSlot(row);
    }
    table_close(relation, NoLock);
    return has_rows;
}

/* NULL if undodb has been removed since the rows were captured. */
Relation open_for_writing(LogTable *table)
{
    Relation relation = try_table_open(table->relid, NoLock); /* See lock_log. */

    if (relation == NULL)
        return NULL;
    check(table, relation);
    /* CREATE INDEX CONCURRENTLY can start under the lock, but waits for it before the index takes rows. */
    if (!table->is_as_expected && !fits(table, relation, false))
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                errmsg("undodb.%s was altered during this transaction. Try again.", table->name));
    return relation;
}
