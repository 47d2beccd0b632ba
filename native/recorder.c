/*
 * The trigger. Its first argument is the table's id.
 *
 * A plain table calls it for each row, and once more when the statement ends. A partition tree calls it only
 * then, with transition tables, because row triggers would show a row that moves between partitions as a
 * delete and an insert.
 */
#include "postgres.h"

#include "native.h"

#include "commands/trigger.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "replication/logicalworker.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);
PG_FUNCTION_INFO_V1(undodb_record);
PG_FUNCTION_INFO_V1(undodb_protocol);

void _PG_init(void)
{
    init_engine();
    init_session();
    init_tables();
    init_log_tables();
    init_buffer();
}

Datum undodb_protocol(PG_FUNCTION_ARGS)
{
    (void)fcinfo;
    PG_RETURN_INT32(PROTOCOL);
}

/* What the SQL recorder asks in its triggers' WHEN clause. */
static bool is_recorded(const Table *table, const Session *session)
{
    StoredAction action;

    /* A subscription fires no statement trigger, but the statements of a user's trigger do. */
    if (IsLogicalWorker() && trigger_depth() == 1)
        return false;
    if (table->is_agents_only)
        return session->is_agent || (find_stored_action(&action) && (action.counts_rows || action.via_gate));
    return !session->is_exempt || has_buffered_action() || action_setting() != NULL;
}

static bool may_share_large_values(const Batch *batch)
{
    return batch->before.count == 1 && batch->before.bytes.len > LARGE_VALUE_BYTES &&
           batch->after.bytes.len > LARGE_VALUE_BYTES;
}

static void close_batch(Batch *batch, Table *table)
{
    batch->is_full = true;
    if (batch_rows(batch) == 0) {
        free_batch(batch);
        return;
    }
    batch->layout = table_layout(table, batch->operation);
    if (!may_share_large_values(batch) && keep_batch(batch, current_session()))
        return;

    NullableDatum arguments[] = {given(ObjectIdGetDatum(batch->relid)), given(Int64GetDatum(batch->layout)),
                                 given(CStringGetTextDatum(operation_name(batch->operation))),
                                 given_or_null(images_as_array(&batch->before)),
                                 given_or_null(images_as_array(&batch->after))};
    call_engine(ENGINE_STORE, arguments);
    free_batch(batch);
}

/* Either row may be NULL. A long row gets a batch of its own, which bounds the size of the others. */
static void add_row(Batch *batch, Table *table, TupleTableSlot *old_row, TupleTableSlot *new_row)
{
    int old_length = old_row ? add_image(&batch->before, table->printer, old_row) : 0;
    int new_length = new_row && old_length >= 0 ? add_image(&batch->after, table->printer, new_row) : 0;

    if (old_length < 0 || new_length < 0) {
        if (old_length > 0)
            drop_last_image(&batch->before, old_length);
        mark_missed(batch->relid, "a row of %s is too large to record");
        return;
    }

    int rows = batch_rows(batch);
    bool is_long = Max(old_length, new_length) > SHORT_IMAGE_BYTES;

    if (is_long && rows > 1) {
        Batch *alone = open_batch(batch->relid, batch->operation);

        if (old_row)
            move_last_image(&batch->before, old_length, &alone->before);
        if (new_row)
            move_last_image(&batch->after, new_length, &alone->after);
        close_batch(alone, table);
    } else if (is_long || rows == BATCH_ROWS) {
        close_batch(batch, table);
    }
}

static Table *table_of(const TriggerData *trigger)
{
    return find_table(trigger->tg_relation, trigger->tg_trigger->tgargs[0]);
}

static Batch *batch_for(Oid relid, Operation operation)
{
    Batch *batch = find_open_batch(relid, operation);

    return batch ? batch : open_batch(relid, operation);
}

static void record_row(const TriggerData *trigger, Operation operation)
{
    Oid relid = RelationGetRelid(trigger->tg_relation);
    Batch *batch = find_open_batch(relid, operation);

    if (trigger->tg_relation->rd_rel->relispartition) /* See undodb._became_partition. */
        return;
    /* A transaction that holds its locks already would not hear of a new policy or a renamed enum label. */
    if (batch == NULL)
        AcceptInvalidationMessages();

    Table *table = table_of(trigger);

    if (batch == NULL) {
        if (!is_recorded(table, current_session()))
            return;
        batch = open_batch(relid, operation);
    }
    add_row(batch, table, operation == OP_INSERT ? NULL : trigger->tg_trigslot,
            operation == OP_INSERT   ? trigger->tg_trigslot
            : operation == OP_UPDATE ? trigger->tg_newslot
                                     : NULL);
}

static void close_open_batch(const TriggerData *trigger, Operation operation)
{
    Batch *batch = find_open_batch(RelationGetRelid(trigger->tg_relation), operation);

    if (batch != NULL)
        close_batch(batch, table_of(trigger));
}

static void end_statement(const TriggerData *trigger, Operation operation)
{
    Form_pg_class relation = trigger->tg_relation->rd_rel;

    /* Without event triggers a table can join a tree unnoticed. Its children's rows may then pass the row
     * trigger by. */
    if ((relation->relispartition || relation->relhassubclass) &&
        is_recorded(table_of(trigger), current_session())) {
        if (relation->relispartition)
            mark_missed(relation->oid, "%s has become a partition; run undodb install");
        else
            table_layout(table_of(trigger), operation);
    }
    close_open_batch(trigger, operation);
}

/* Other triggers read the same transition table, each from a place of its own. */
static TupleTableSlot *start_reading(Tuplestorestate *rows, Relation relation)
{
    if (rows == NULL)
        return NULL;
    tuplestore_select_read_pointer(rows, tuplestore_alloc_read_pointer(rows, EXEC_FLAG_REWIND));
    tuplestore_rescan(rows);
    return MakeSingleTupleTableSlot(RelationGetDescr(relation), &TTSOpsMinimalTuple);
}

static void record_rows(const TriggerData *trigger, Operation operation, Tuplestorestate *old_rows,
                        Tuplestorestate *new_rows)
{
    Relation relation = trigger->tg_relation;
    TupleTableSlot *old_row = start_reading(old_rows, relation);
    TupleTableSlot *new_row = start_reading(new_rows, relation);
    /* Postgres frees a trigger's memory only when it returns, and every call into the SQL leaves some. */
    MemoryContext per_row = AllocSetContextCreate(CurrentMemoryContext, "undodb row", ALLOCSET_SMALL_SIZES);

    while ((old_rows == NULL || tuplestore_gettupleslot(old_rows, true, false, old_row)) &&
           (new_rows == NULL || tuplestore_gettupleslot(new_rows, true, false, new_row))) {
        CHECK_FOR_INTERRUPTS();

        MemoryContext outer = MemoryContextSwitchTo(per_row);
        Table *table = table_of(trigger);

        add_row(batch_for(RelationGetRelid(relation), operation), table, old_row, new_row);
        MemoryContextSwitchTo(outer);
        MemoryContextReset(per_row);
    }
    MemoryContextDelete(per_row);
    close_open_batch(trigger, operation);
    if (old_row)
        ExecDropSingleTupleTableSlot(old_row);
    if (new_row)
        ExecDropSingleTupleTableSlot(new_row);
}

static void record_statement(const TriggerData *trigger, Operation operation)
{
    Tuplestorestate *old_rows = trigger->tg_oldtable;
    Tuplestorestate *new_rows = trigger->tg_newtable;

    if ((operation != OP_INSERT) != (old_rows != NULL) || (operation != OP_DELETE) != (new_rows != NULL))
        elog(ERROR, "the recorder's trigger %s lacks a transition table", trigger->tg_trigger->tgname);
    AcceptInvalidationMessages();

    Table *table = table_of(trigger);

    if (!is_recorded(table, current_session()))
        return;
    /* A trigger of the partition that a row moves to can drop it, and then the rows do not pair up. */
    if (operation == OP_UPDATE && tuplestore_tuple_count(old_rows) != tuplestore_tuple_count(new_rows)) {
        record_rows(trigger, OP_DELETE, old_rows, NULL);
        record_rows(trigger, OP_INSERT, NULL, new_rows);
    } else {
        record_rows(trigger, operation, old_rows, new_rows);
    }
}

Datum undodb_record(PG_FUNCTION_ARGS)
{
    const TriggerData *trigger = (const TriggerData *)fcinfo->context;

    if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_AFTER(trigger->tg_event) ||
        TRIGGER_FIRED_BY_TRUNCATE(trigger->tg_event) || trigger->tg_trigger->tgnargs < 1)
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("Only undodb install may attach the recorder."));

    Operation operation = TRIGGER_FIRED_BY_INSERT(trigger->tg_event)   ? OP_INSERT
                          : TRIGGER_FIRED_BY_UPDATE(trigger->tg_event) ? OP_UPDATE
                                                                       : OP_DELETE;

    if (TRIGGER_FIRED_FOR_ROW(trigger->tg_event))
        record_row(trigger, operation);
    else if (trigger->tg_oldtable == NULL && trigger->tg_newtable == NULL)
        end_statement(trigger, operation);
    else
        record_statement(trigger, operation);
    return PointerGetDatum(NULL);
}
