/* Inserts an action and its changes into the log's tables and their indexes, with no query. */
#include "postgres.h"

#include "log_tables.h"
#include "native.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/xid8.h"

static TupleTableSlot *make_row(const LogTable *table, Relation relation, const NullableDatum *values)
{
    TupleTableSlot *row = MakeSingleTupleTableSlot(RelationGetDescr(relation), &TTSOpsHeapTuple);

    memset(row->tts_isnull, true, RelationGetDescr(relation)->natts * sizeof(bool));
    for (int i = 0; i < table->column_count; i++) {
        row->tts_values[table->places[i]] = values[i].value;
        row->tts_isnull[table->places[i]] = values[i].isnull;
    }
    return ExecStoreVirtualTuple(row);
}

static TupleTableSlot *action_row(Relation relation, const NewAction *action)
{
    NullableDatum no = given(BoolGetDatum(false));
    NullableDatum values[ACTION_COLUMNS] = {
        [A_ID] = given(Int64GetDatum(action->id)),
        [A_CREATED_AT] = given(TimestampTzGetDatum(action->created_at)),
        [A_UNDO_UNTIL] = given(TimestampTzGetDatum(action->undo_until)),
        [A_XID] = given(FullTransactionIdGetDatum(GetTopFullTransactionId())),
        [A_OVERWRITTEN] = given(Int64GetDatum(0)),
        [A_HANDLE] = given_or_null(action->handle),
        [A_TRANSACTION] = given_or_null(action->transaction),
        [A_ORDINAL] = given(Int32GetDatum(1)),
        [A_IS_OPEN] = given(BoolGetDatum(true)),
        [A_COUNTS_ROWS] = no,
        [A_VIA_GATE] = no,
        [A_IS_AGENT_ROLE] = no,
        [A_IS_PROVISIONAL] = no,
        [A_IS_UNDO] = no,
        [A_IS_ERASED] = no,
        [A_ACTOR] = given_or_null(action->login),
        [A_DB_USER] = given_or_null(action->login),
        [A_TIER] = given(CStringGetTextDatum("reversible")),
        [A_STATEMENT] = given_or_null(action->statement),
        [A_ROLE] = given_or_null(action->role),
        [A_END_USER] = given_or_null(action->end_user),
        [A_APPLICATION] = given_or_null(action->application),
    };

    return make_row(&actions, relation, values);
}

static TupleTableSlot *change_row(Relation relation, Batch *batch)
{
    NullableDatum values[CHANGE_COLUMNS] = {
        [C_ACTION] = given(Int64GetDatum(batch->action)),
        [C_ID] = given(Int64GetDatum(batch->id)),
        [C_LAYOUT] = given(Int64GetDatum(batch->layout)),
        [C_ROWS] = given(Int32GetDatum(batch_rows(batch))),
        [C_OP] = given(CStringGetTextDatum(operation_name(batch->operation))),
        [C_BEFORE] = given_or_null(images_as_array(&batch->before)),
        [C_AFTER] = given_or_null(images_as_array(&batch->after)),
    };

    return make_row(&changes, relation, values);
}

static void index_rows(Relation relation, Relation index, TupleTableSlot **rows, int count, bool may_collide)
{
    IndexUniqueCheck uniqueness =
        may_collide && index->rd_index->indisunique ? UNIQUE_CHECK_YES : UNIQUE_CHECK_NO;
    Datum keys[INDEX_MAX_KEYS];
    bool nulls[INDEX_MAX_KEYS];

    for (int i = 0; i < count; i++) {
        for (int key = 0; key < index->rd_index->indnatts; key++)
            keys[key] = slot_getattr(rows[i], index->rd_index->indkey.values[key], &nulls[key]);
        index_insert(index, keys, nulls, &rows[i]->tts_tid, relation, uniqueness, false, NULL);
    }
}

/*
 * The rows take the command id of the write that they record. A query whose snapshot was taken before they
 * were inserted therefore sees them, as it would if they had never been buffered.
 */
static ItemPointerData insert_rows(Relation relation, TupleTableSlot **rows, int count, CommandId command,
                                   bool may_collide)
{
    ListCell *each;

    if (count == 1)
        table_tuple_insert(relation, rows[0], command, 0, NULL);
    else
        table_multi_insert(relation, rows, count, command, 0, NULL);
    foreach (each, RelationGetIndexList(relation)) {
        Relation index = index_open(lfirst_oid(each), RowExclusiveLock);

        if (index->rd_index->indisready)
            index_rows(relation, index, rows, count, may_collide);
        index_close(index, NoLock);
    }

    ItemPointerData first = rows[0]->tts_tid;

    for (int i = 0; i < count; i++)
        ExecDropSingleTupleTableSlot(rows[i]);
    table_close(relation, NoLock);
    return first;
}

void write_to_log(NewAction *action, Batch **batches, int count, bool goes_on)
{
    Relation relation = action ? open_for_writing(&actions) : NULL;

    if (relation) {
        TupleTableSlot *row = action_row(relation, action);
        ItemPointerData address = insert_rows(relation, &row, 1, action->scope.command, true);

        if (goes_on)
            set_config_option("undodb.action",
                              DatumGetCString(DirectFunctionCall1(tidout, PointerGetDatum(&address))),
                              PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
    }
    relation = open_for_writing(&changes);
    if (relation) {
        TupleTableSlot **rows = palloc(count * sizeof(TupleTableSlot *));

        for (int i = 0; i < count; i++)
            rows[i] = change_row(relation, batches[i]);
        /* A new action has no changes but these, and their ids ascend. */
        insert_rows(relation, rows, count, batches[0]->scope.command, action == NULL);
    }
}
