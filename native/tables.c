/* What is known of each table: how to print its rows, and its layout. Postgres says when that is out of date.
 */
#include "postgres.h"

#include "native.h"

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

static HTAB *tables;
static Table *last_found;
static bool has_mutable_types;
static bool has_uncommitted_layouts;

static void forget_tables(bool (*is_affected)(const Table *table))
{
    HASH_SEQ_STATUS scan;
    Table *table;

    hash_seq_init(&scan, tables);
    while ((table = hash_seq_search(&scan)) != NULL)
        if (is_affected == NULL || is_affected(table))
            table->is_valid = false;
}

static bool prints_mutable_types(const Table *table)
{
    return table->has_mutable_types;
}

static bool has_uncommitted_layout(const Table *table)
{
    return table->layout_life == LAYOUT_LASTS_FOR_NOW;
}

static void forget_all(Datum argument pg_attribute_unused(), int cache pg_attribute_unused(),
                       uint32 hash pg_attribute_unused())
{
    forget_tables(NULL);
}

/* A layout names the types of a composite's attributes. */
static void forget_type(Datum argument pg_attribute_unused(), int cache pg_attribute_unused(),
                        uint32 hash pg_attribute_unused())
{
    if (has_mutable_types)
        forget_tables(prints_mutable_types);
}

/* A composite type is a relation too. */
static void forget_relation(Datum argument pg_attribute_unused(), Oid relid)
{
    Table *table = hash_search(tables, &relid, HASH_FIND, NULL);

    if (table)
        table->is_valid = false;
    if (!OidIsValid(relid))
        forget_tables(NULL);
    else if (has_mutable_types)
        forget_tables(prints_mutable_types);
}

void forget_uncommitted_layouts(void)
{
    if (has_uncommitted_layouts)
        forget_tables(has_uncommitted_layout);
    has_uncommitted_layouts = false;
}

void init_tables(void)
{
    HASHCTL sizes = {.keysize = sizeof(Oid), .entrysize = sizeof(Table)};

    tables = hash_create("undodb tables", 16, &sizes, HASH_ELEM | HASH_BLOBS);
    CacheRegisterRelcacheCallback(forget_relation, 0);
    CacheRegisterSyscacheCallback(TYPEOID, forget_type, 0);
    CacheRegisterSyscacheCallback(ENUMOID, forget_all, 0);
    CacheRegisterSyscacheCallback(NAMESPACEOID, forget_all, 0);
    CacheRegisterSyscacheCallback(PROCOID, forget_all, 0); /* as by undodb._forget_planned_layouts */
}

static bool is_or_holds_composite(Oid type)
{
    if (type < FirstNormalObjectId)
        return false;
    type = getBaseType(type);
    return type_is_rowtype(type) || is_or_holds_composite(get_element_type(type)) ||
           is_or_holds_composite(get_range_subtype(type)) ||
           is_or_holds_composite(get_multirange_range(type));
}

/* Such a table is read again after a change to any relation or type. Enums have a callback of their own. */
static bool holds_composite(TupleDesc columns)
{
    for (int i = 0; i < columns->natts; i++)
        if (is_or_holds_composite(TupleDescAttr(columns, i)->atttypid))
            return true;
    return false;
}

static void read_table(Table *table, Relation relation, const char *id)
{
    table->id = *DatumGetUUIDP(DirectFunctionCall1(uuid_in, CStringGetDatum(id)));
    table->layout_life = LAYOUT_UNKNOWN;
    table->has_mutable_types = holds_composite(RelationGetDescr(relation));
    has_mutable_types |= table->has_mutable_types;

    NullableDatum argument = given(UUIDPGetDatum(&table->id));

    table->is_agents_only = DatumGetBool(ask_engine_afresh(ENGINE_IS_AGENTS_ONLY, &argument));
    MemoryContextReset(table->memory);

    MemoryContext outer = MemoryContextSwitchTo(table->memory);

    table->printer = make_printer(RelationGetDescr(relation));
    MemoryContextSwitchTo(outer);
    /* The table is locked, so none of that can have changed meanwhile. */
    table->is_valid = true;
}

/* Entries of dropped tables go whenever the number of entries has doubled. */
static void prune(void)
{
    static long next_size = 256;
    HASH_SEQ_STATUS scan;
    Table *table;

    if (hash_get_num_entries(tables) < next_size)
        return;
    last_found = NULL;
    hash_seq_init(&scan, tables);
    while ((table = hash_seq_search(&scan)) != NULL) {
        if (!table->is_valid && !SearchSysCacheExists1(RELOID, ObjectIdGetDatum(table->relid))) {
            if (table->memory)
                MemoryContextDelete(table->memory);
            hash_search(tables, &table->relid, HASH_REMOVE, NULL);
        }
    }
    next_size = Max(256, 2 * hash_get_num_entries(tables));
}

Table *find_table(Relation relation, const char *id)
{
    Oid relid = RelationGetRelid(relation);
    Table *table = last_found;

    if (table == NULL || table->relid != relid) {
        bool is_known;

        prune();
        table = hash_search(tables, &relid, HASH_ENTER, &is_known);
        if (!is_known)
            *table = (Table){.relid = relid};
    }
    if (table->memory == NULL)
        table->memory = AllocSetContextCreate(TopMemoryContext, "undodb table", ALLOCSET_SMALL_SIZES);
    if (!table->is_valid)
        read_table(table, relation, id);
    return last_found = table;
}

/* To be called after the statement's cascades, since a layout that does not last is checked against them. */
int64 table_layout(Table *table, Operation operation)
{
    if (table->layout_life == LAYOUT_UNKNOWN) {
        NullableDatum relid = given(ObjectIdGetDatum(table->relid));
        Datum answer = call_engine(ENGINE_LASTING_LAYOUT, &relid).value;
        const char *life = array_text(answer, 1);

        table->layout = strtoll(array_text(answer, 2), NULL, 10);
        table->layout_life = strcmp(life, "session") == 0       ? LAYOUT_LASTS
                             : strcmp(life, "transaction") == 0 ? LAYOUT_LASTS_FOR_NOW
                                                                : LAYOUT_IS_CHECKED;
        has_uncommitted_layouts |= table->layout_life == LAYOUT_LASTS_FOR_NOW;
    }
    if (table->layout_life != LAYOUT_IS_CHECKED)
        return table->layout;

    NullableDatum arguments[] = {given(ObjectIdGetDatum(table->relid)), given(UUIDPGetDatum(&table->id)),
                                 given(CStringGetTextDatum(operation_name(operation)))};

    return DatumGetInt64(call_engine(ENGINE_CHECKED_LAYOUT, arguments).value);
}
