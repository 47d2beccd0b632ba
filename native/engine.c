/*
 * Calls into undodb's SQL. Those functions run as their definer, and no role may execute them, so they are
 * called past the check of privileges.
 */
#include "postgres.h"

#include "native.h"

#include "catalog/namespace.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#define MOST_ARGUMENTS 5

static const struct {
    const char *name;
    Oid result;
    int argument_count;
    Oid arguments[MOST_ARGUMENTS];
} signatures[] = {
    [ENGINE_SESSION] = {"_native_session", TEXTARRAYOID, 0, {0}},
    [ENGINE_IS_AGENTS_ONLY] = {"_native_is_agents_only", BOOLOID, 1, {UUIDOID}},
    [ENGINE_LASTING_LAYOUT] = {"_native_lasting_layout", TEXTARRAYOID, 1, {OIDOID}},
    [ENGINE_CHECKED_LAYOUT] = {"_native_checked_layout", INT8OID, 3, {OIDOID, UUIDOID, TEXTOID}},
    [ENGINE_STORE] = {"_native_store", VOIDOID, 5, {OIDOID, INT8OID, TEXTOID, TEXTARRAYOID, TEXTARRAYOID}},
    [ENGINE_MISSED] = {"_native_missed", VOIDOID, 2, {OIDOID, TEXTOID}},
    [ENGINE_REQUIRE_UNPAUSED] = {"_native_require_unpaused", VOIDOID, 0, {0}},
    [ENGINE_STATEMENT] = {"_native_statement", TEXTOID, 1, {TEXTOID}},
    [ENGINE_END_USER] = {"_native_end_user", TEXTOID, 1, {TEXTOID}},
};

static Oid function_ids[lengthof(signatures)];

static void forget_functions(Datum argument pg_attribute_unused(), int cache pg_attribute_unused(),
                             uint32 hash pg_attribute_unused())
{
    memset(function_ids, 0, sizeof(function_ids));
}

void init_engine(void)
{
    CacheRegisterSyscacheCallback(PROCOID, forget_functions, 0);
}

/* InvalidOid if there is none. */
Oid engine_table(const char *name)
{
    return get_relname_relid(name, get_namespace_oid("undodb", true));
}

/* The schema's owner can replace any of them, so the types are checked before a value is trusted. */
static Oid function_id(EngineFunction function)
{
    Oid id = function_ids[function];

    if (OidIsValid(id))
        return id;
    id = GetSysCacheOid3(
        PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum(signatures[function].name),
        PointerGetDatum(buildoidvector(signatures[function].arguments, signatures[function].argument_count)),
        ObjectIdGetDatum(get_namespace_oid("undodb", true)));
    if (!OidIsValid(id) || get_func_rettype(id) != signatures[function].result || get_func_retset(id))
        ereport(
            ERROR, errcode(ERRCODE_UNDEFINED_FUNCTION),
            errmsg("The C recorder does not fit this database's undodb, which lacks %s. Run: undodb install",
                   signatures[function].name));
    return function_ids[function] = id;
}

NullableDatum call_engine(EngineFunction function, const NullableDatum *arguments)
{
    LOCAL_FCINFO(call, MOST_ARGUMENTS);
    FmgrInfo info;

    fmgr_info(function_id(function), &info);
    InitFunctionCallInfoData(*call, &info, signatures[function].argument_count, DEFAULT_COLLATION_OID, NULL,
                             NULL);
    for (int i = 0; i < call->nargs; i++)
        call->args[i] = arguments[i];

    Datum result = FunctionCallInvoke(call);

    if (call->isnull && signatures[function].result != VOIDOID && function != ENGINE_END_USER)
        elog(ERROR, "undodb.%s returned null", signatures[function].name);
    return (NullableDatum){.value = result, .isnull = call->isnull};
}

/* For a stable function whose answer outlives the transaction, and so must not come from an old snapshot. */
Datum ask_engine_afresh(EngineFunction function, const NullableDatum *arguments)
{
    PushActiveSnapshot(GetLatestSnapshot());

    Datum result = call_engine(function, arguments).value;

    PopActiveSnapshot();
    return result;
}

/* An element of a text[], counted from 1. */
char *array_text(Datum array, int place)
{
    bool is_null;
    Datum element = array_get_element(array, 1, &place, -1, -1, false, TYPALIGN_INT, &is_null);

    if (is_null)
        elog(ERROR, "undodb gave the C recorder too short an answer");
    return TextDatumGetCString(element);
}

/* The reason has %s for the table. */
void mark_missed(Oid relid, const char *reason)
{
    NullableDatum arguments[] = {given(ObjectIdGetDatum(relid)), given(CStringGetTextDatum(reason))};

    call_engine(ENGINE_MISSED, arguments);
}

const char *operation_name(Operation operation)
{
    return operation == OP_INSERT ? "insert" : operation == OP_UPDATE ? "update" : "delete";
}
