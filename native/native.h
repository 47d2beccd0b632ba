/*
 * The C recorder. It only captures: whatever needs a decision goes to the SQL in sql/capture/native/.
 *
 * recorder.c is the trigger, and the place to start.
 */
#ifndef UNDODB_NATIVE_H
#define UNDODB_NATIVE_H

#include "executor/tuptable.h"
#include "fmgr.h"
#include "lib/ilist.h"
#include "lib/stringinfo.h"
#include "utils/array.h"
#include "utils/rel.h"
#include "utils/timestamp.h"
#include "utils/uuid.h"

/* Postgres puts all modules' symbols in one namespace. */
#pragma GCC visibility push(hidden)

/* Goes up when this module and the SQL no longer fit each other. See undodb._wanted_protocol. */
#define PROTOCOL 1

/* The limits of sql/log/store.sql and sql/catalog/large_values.sql. */
#define BATCH_ROWS 1000
#define SHORT_IMAGE_BYTES 2000
#define LARGE_VALUE_BYTES 4000
#define MAX_IMAGE_BYTES (256 * 1024 * 1024)

#define UNIX_EPOCH ((UNIX_EPOCH_JDATE - POSTGRES_EPOCH_JDATE) * USECS_PER_DAY)

typedef enum { OP_INSERT, OP_UPDATE, OP_DELETE } Operation;

/* Images, laid out as the text[] that they become. */
typedef struct {
    StringInfoData bytes;
    int count;
} Images;

/* Something that a transaction keeps in memory, and the savepoints that it belongs to. */
typedef struct {
    int level;         /* the depth of subtransactions at which it was made */
    int written_level; /* the depth at which it was written to the log, or 0 */
    CommandId command;
} Scope;

/* Rows that one statement changed in one table. It becomes a row of undodb.changes. */
typedef struct {
    dlist_node node;
    Scope scope;
    Oid relid;
    Operation operation;
    int trigger_depth;
    bool is_full;
    Images before;
    Images after;
    int64 action;
    int64 id;
    int64 layout;
} Batch;

static inline int batch_rows(const Batch *batch)
{
    return Max(batch->before.count, batch->after.count);
}

/* The action of a write that nothing announced. It becomes a row of undodb.actions. */
typedef struct {
    Scope scope;
    int64 id;
    TimestampTz created_at;
    TimestampTz undo_until;
    text *handle;
    text *transaction;
    text *login;
    text *statement;
    text *role;
    text *end_user;
    text *application;
} NewAction;

/* What the recorder needs to know of an action that is in the log. */
typedef struct {
    int64 id;
    bool takes_writes;
    bool counts_rows;
    bool via_gate;
} StoredAction;

/* The policy, as it applies to the session's login. */
typedef struct {
    Oid login_id;
    NameData login;
    bool is_agent;
    bool is_exempt;
    bool fits_protocol; /* A backend keeps the module that it loaded, through any upgrade. */
    int32 database_hash;
    Interval undo_window;
    char *end_user_setting;
} Session;

typedef struct Printer Printer;

typedef struct {
    Oid relid;
    bool is_valid;
    bool is_agents_only;
    bool has_mutable_types;
    enum { LAYOUT_UNKNOWN, LAYOUT_LASTS, LAYOUT_LASTS_FOR_NOW, LAYOUT_IS_CHECKED } layout_life;
    int64 layout;
    pg_uuid_t id;
    MemoryContext memory;
    Printer *printer;
} Table;

/* The functions of sql/capture/native/calls.sql. */
typedef enum {
    ENGINE_SESSION,
    ENGINE_IS_AGENTS_ONLY,
    ENGINE_LASTING_LAYOUT,
    ENGINE_CHECKED_LAYOUT,
    ENGINE_STORE,
    ENGINE_MISSED,
    ENGINE_REQUIRE_UNPAUSED,
    ENGINE_STATEMENT,
    ENGINE_END_USER,
} EngineFunction;

/* actions.c */
extern NewAction *make_action(const Session *session);
extern void free_action(NewAction *action);

/* buffer.c */
extern MemoryContext batch_memory; /* lasts for the transaction */
extern void init_buffer(void);
extern int trigger_depth(void);
extern Batch *find_open_batch(Oid relid, Operation operation);
extern Batch *open_batch(Oid relid, Operation operation);
extern void free_batch(Batch *batch);
extern bool has_buffered_action(void);
extern bool keep_batch(Batch *batch, const Session *session);

/* engine.c */
extern void init_engine(void);
extern Oid engine_table(const char *name);
extern NullableDatum call_engine(EngineFunction function, const NullableDatum *arguments);
extern Datum ask_engine_afresh(EngineFunction function, const NullableDatum *arguments);
extern char *array_text(Datum array, int place);
extern void mark_missed(Oid relid, const char *reason);
extern const char *operation_name(Operation operation);

static inline NullableDatum given(Datum value)
{
    return (NullableDatum){.value = value, .isnull = false};
}

static inline NullableDatum given_or_null(const void *pointer)
{
    return (NullableDatum){.value = PointerGetDatum(pointer), .isnull = pointer == NULL};
}

/* images.c */
extern Printer *make_printer(TupleDesc columns);
extern int add_image(Images *images, Printer *printer, TupleTableSlot *row);
extern void move_last_image(Images *from, int length, Images *to);
extern void append_images(Images *to, const Images *from);
extern void drop_last_image(Images *images, int length);
extern ArrayType *images_as_array(Images *images);

/* literals.c */
extern text *without_literals(const char *statement);

/* log_tables.c */
extern void init_log_tables(void);
extern bool log_is_as_expected(void);
extern bool lock_log(void);
extern bool reads_log(List *relids);
extern bool may_have_stored_action(void);
extern bool find_stored_action(StoredAction *action);
extern bool has_pauses(void);

/* log_writing.c */
extern void write_to_log(NewAction *action, Batch **batches, int count, bool goes_on);

/* session.c */
extern void init_session(void);
extern const Session *current_session(void);
extern const char *action_setting(void);

/* tables.c */
extern void init_tables(void);
extern Table *find_table(Relation relation, const char *id);
extern int64 table_layout(Table *table, Operation operation);
extern void forget_uncommitted_layouts(void);

#pragma GCC visibility pop

#endif
