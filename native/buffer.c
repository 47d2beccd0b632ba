/*
 * What a transaction has captured and not yet written, or has written inside a savepoint that may still be
 * rolled back.
 *
 * It is written before a commit or PREPARE TRANSACTION, before any query that names the log, and when it
 * grows large.
 */
#include "postgres.h"

#include "native.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "utils/fmgrprotos.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#define BUFFER_BYTES (256 * 1024)

MemoryContext batch_memory;

static dlist_head open_batches = DLIST_STATIC_INIT(open_batches);
static dlist_head kept_batches = DLIST_STATIC_INIT(kept_batches);
static NewAction *new_action;
static Size kept_bytes;
static int unwritten_batches;
static int64 last_id;
static bool is_ending;

static ExecutorStart_hook_type next_executor_start;

int trigger_depth(void)
{
    return DatumGetInt32(pg_trigger_depth(NULL));
}

/* A statement that a trigger runs has batches of its own, also for the table that the trigger is on. */
Batch *find_open_batch(Oid relid, Operation operation)
{
    dlist_iter each;

    dlist_foreach (each, &open_batches) {
        Batch *batch = dlist_container(Batch, node, each.cur);

        if (batch->relid == relid && batch->operation == operation && !batch->is_full &&
            batch->trigger_depth == trigger_depth() && batch->scope.level == GetCurrentTransactionNestLevel())
            return batch;
    }
    return NULL;
}

Batch *open_batch(Oid relid, Operation operation)
{
    Batch *batch = MemoryContextAllocZero(batch_memory, sizeof(Batch));

    batch->scope.level = GetCurrentTransactionNestLevel();
    batch->relid = relid;
    batch->operation = operation;
    batch->trigger_depth = trigger_depth();
    dlist_push_head(&open_batches, &batch->node);
    return batch;
}

void free_batch(Batch *batch)
{
    dlist_delete(&batch->node);
    if (batch->before.bytes.data)
        pfree(batch->before.bytes.data);
    if (batch->after.bytes.data)
        pfree(batch->after.bytes.data);
    pfree(batch);
}

static Size batch_bytes(const Batch *batch)
{
    return sizeof(Batch) + batch->before.bytes.maxlen + batch->after.bytes.maxlen;
}

bool has_buffered_action(void)
{
    return new_action != NULL;
}

/* Once it is written by the savepoint that made it, a rollback takes both or neither. */
static bool is_settled(const Scope *scope)
{
    return scope->written_level == scope->level;
}

/* Applies a rule to all that is kept, and lets go of that for which it returns false. */
static void revise(bool (*stays)(Scope *scope, int level))
{
    int level = GetCurrentTransactionNestLevel();
    dlist_mutable_iter each;

    unwritten_batches = 0;
    dlist_foreach_modify (each, &kept_batches) {
        Batch *batch = dlist_container(Batch, node, each.cur);

        if (!stays(&batch->scope, level)) {
            kept_bytes -= batch_bytes(batch);
            free_batch(batch);
        } else if (batch->scope.written_level == 0) {
            unwritten_batches++;
        }
    }
    if (new_action && !stays(&new_action->scope, level)) {
        free_action(new_action);
        new_action = NULL;
    }
}

static bool stays_after_writing(Scope *scope, int level)
{
    if (scope->written_level == 0)
        scope->written_level = level;
    return !is_settled(scope);
}

static bool stays_after_release(Scope *scope, int level)
{
    scope->level = Min(scope->level, level - 1);
    scope->written_level = Min(scope->written_level, level - 1);
    return !is_settled(scope);
}

static bool stays_after_rollback(Scope *scope, int level)
{
    if (scope->written_level >= level)
        scope->written_level = 0;
    return scope->level < level;
}

static NewAction *unwritten_action(void)
{
    return new_action && new_action->scope.written_level == 0 ? new_action : NULL;
}

static void flush(void)
{
    if (unwritten_batches == 0)
        return;

    MemoryContext scratch =
        AllocSetContextCreate(CurrentMemoryContext, "undodb flush", ALLOCSET_DEFAULT_SIZES);
    MemoryContext outer = MemoryContextSwitchTo(scratch);
    Batch **batches = palloc(unwritten_batches * sizeof(Batch *));
    int count = 0;
    dlist_iter each;

    dlist_foreach (each, &kept_batches) {
        Batch *batch = dlist_container(Batch, node, each.cur);

        if (batch->scope.written_level == 0)
            batches[count++] = batch;
    }
    write_to_log(unwritten_action(), batches, count, !is_ending);
    MemoryContextSwitchTo(outer);
    MemoryContextDelete(scratch);
    revise(stays_after_writing);
}

/* Finds or starts the action that the batch belongs to. False if the SQL must store its writes. */
static bool assign_action(Batch *batch, const Session *session)
{
    if (unwritten_action()) { /* which has locked the log */
        batch->action = new_action->id;
        return true;
    }

    bool may_be_stored = may_have_stored_action();
    StoredAction stored;

    if (!lock_log())
        return false;
    if (may_be_stored) {
        if (!find_stored_action(&stored) || !stored.takes_writes || stored.counts_rows)
            return false;
        batch->action = stored.id;
        return true;
    }
    if (session->is_agent)
        return false;
    new_action = make_action(session);
    new_action->scope = batch->scope;
    batch->action = new_action->id;
    return true;
}

/* In nanoseconds, as the default of undodb.changes.id. */
static int64 next_change_id(void)
{
    int64 now = (GetCurrentTimestamp() - UNIX_EPOCH) * 1000;

    return last_id = Max(now, last_id + 1);
}

static bool has_short_images(const Batch *batch)
{
    return batch->before.bytes.len + batch->after.bytes.len <= SHORT_IMAGE_BYTES * batch_rows(batch);
}

/*
 * The batch that this one can be packed into, or NULL. An ORM often inserts or deletes many rows, one to a
 * statement. Updates stay apart, since two of them may be of one row.
 */
static Batch *batch_to_join(const Batch *batch)
{
    Batch *last = unwritten_batches > 0 ? dlist_tail_element(Batch, node, &kept_batches) : NULL;

    return last && batch->operation != OP_UPDATE && last->operation == batch->operation &&
                   last->layout == batch->layout && last->action == batch->action &&
                   last->scope.level == batch->scope.level && last->scope.written_level == 0 &&
                   batch_rows(last) + batch_rows(batch) <= BATCH_ROWS && has_short_images(last) &&
                   has_short_images(batch)
               ? last
               : NULL;
}

/* Takes an open batch into the buffer. False, with nothing done, if the SQL must store it. */
bool keep_batch(Batch *batch, const Session *session)
{
    batch->scope.command = GetCurrentCommandId(true);
    if (!session->fits_protocol || !log_is_as_expected() || !assign_action(batch, session))
        return false;

    Batch *kept = batch_to_join(batch);

    if (kept) {
        Size earlier_bytes = batch_bytes(kept);

        append_images(&kept->before, &batch->before);
        append_images(&kept->after, &batch->after);
        kept_bytes += batch_bytes(kept) - earlier_bytes;
        free_batch(batch);
    } else {
        kept = batch;
        dlist_delete(&kept->node);
        dlist_push_tail(&kept_batches, &kept->node);
        kept_bytes += batch_bytes(kept);
        unwritten_batches++;
    }
    kept->id = next_change_id();
    if (kept_bytes > BUFFER_BYTES || is_ending)
        flush();
    return true;
}

/* A parallel query may call a function that reads the log, and by then nothing can be written. */
static void flush_before_reading(QueryDesc *query, int flags)
{
    PlannedStmt *plan = query->plannedstmt;

    if (unwritten_batches > 0 && !IsInParallelMode() &&
        (plan->parallelModeNeeded || reads_log(plan->relationOids)))
        flush();
    (next_executor_start ? next_executor_start : standard_ExecutorStart)(query, flags);
}

/* Rows that came through a parent which is not recorded, or while a trigger was switched off. */
static void give_up_open_batches(void)
{
    while (!dlist_is_empty(&open_batches)) {
        Batch *batch = dlist_head_element(Batch, node, &open_batches);
        Oid relid = batch->relid;

        free_batch(batch);
        PushActiveSnapshot(GetTransactionSnapshot());
        mark_missed(relid, "the recorder's triggers no longer fit %s; run undodb install");
        PopActiveSnapshot();
    }
}

static void flush_at_end(void)
{
#ifdef USE_ASSERT_CHECKING
    /* Such a build demands a snapshot of whoever inserts into a table with TOAST, though none is used. */
    if (unwritten_batches > 0) {
        PushActiveSnapshot(GetTransactionSnapshot());
        flush();
        PopActiveSnapshot();
    }
#endif
    flush();
}

static void follow_transaction(XactEvent event, void *argument pg_attribute_unused())
{
    switch (event) {
    case XACT_EVENT_PRE_COMMIT:
    case XACT_EVENT_PRE_PREPARE:
        give_up_open_batches();
        is_ending = true;
        flush_at_end();
        break;
    case XACT_EVENT_COMMIT:
    case XACT_EVENT_PREPARE:
    case XACT_EVENT_ABORT:
        dlist_init(&open_batches);
        dlist_init(&kept_batches);
        new_action = NULL;
        kept_bytes = 0;
        unwritten_batches = 0;
        last_id = 0;
        is_ending = false;
        MemoryContextReset(batch_memory);
        forget_uncommitted_layouts();
        break;
    default:
        break;
    }
}

static void follow_savepoint(SubXactEvent event, SubTransactionId inner pg_attribute_unused(),
                             SubTransactionId outer pg_attribute_unused(),
                             void *argument pg_attribute_unused())
{
    if (event != SUBXACT_EVENT_COMMIT_SUB && event != SUBXACT_EVENT_ABORT_SUB)
        return;

    bool (*stays)(Scope *, int) =
        event == SUBXACT_EVENT_COMMIT_SUB ? stays_after_release : stays_after_rollback;
    dlist_mutable_iter each;

    dlist_foreach_modify (each, &open_batches) {
        Batch *batch = dlist_container(Batch, node, each.cur);

        if (!stays(&batch->scope, GetCurrentTransactionNestLevel()))
            free_batch(batch);
    }
    revise(stays);
    if (event == SUBXACT_EVENT_ABORT_SUB)
        forget_uncommitted_layouts();
}

void init_buffer(void)
{
    batch_memory = AllocSetContextCreate(TopMemoryContext, "undodb batches", ALLOCSET_DEFAULT_SIZES);
    RegisterXactCallback(follow_transaction, NULL);
    RegisterSubXactCallback(follow_savepoint, NULL);
    next_executor_start = ExecutorStart_hook;
    ExecutorStart_hook = flush_before_reading;
}
