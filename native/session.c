/*
 * The policy, read once and kept. A change to it alters a function, to drop the SQL recorder's plans (see
 * sql/catalog/planned_policy.sql), and that drops this too.
 */
#include "postgres.h"

#include "native.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

static Session session;
static uint64 changes_heard = 1;
static uint64 changes_when_read;

static void forget_session(Datum argument pg_attribute_unused(), int cache pg_attribute_unused(),
                           uint32 hash pg_attribute_unused())
{
    changes_heard++;
}

void init_session(void)
{
    CacheRegisterSyscacheCallback(PROCOID, forget_session, 0);
    CacheRegisterSyscacheCallback(AUTHOID, forget_session, 0);
}

const Session *current_session(void)
{
    if (changes_when_read == changes_heard && session.login_id == GetSessionUserId())
        return &session;

    uint64 changes = changes_heard;
    Datum answer = ask_engine_afresh(ENGINE_SESSION, NULL);
    Session read = {.login_id = GetSessionUserId()};

    namestrcpy(&read.login, array_text(answer, 1));
    read.is_agent = strcmp(array_text(answer, 2), "true") == 0;
    read.is_exempt = strcmp(array_text(answer, 3), "true") == 0;
    read.fits_protocol = pg_strtoint32(array_text(answer, 7)) == PROTOCOL;
    read.database_hash = pg_strtoint32(array_text(answer, 4));
    read.undo_window =
        *DatumGetIntervalP(DirectFunctionCall3(interval_in, CStringGetDatum(array_text(answer, 5)),
                                               ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1)));
    read.end_user_setting = MemoryContextStrdup(TopMemoryContext, array_text(answer, 6));
    if (session.end_user_setting)
        pfree(session.end_user_setting);
    session = read;
    changes_when_read = changes;
    return &session;
}

/* The address of the transaction's action, which any client can set. NULL if there is none. */
const char *action_setting(void)
{
    const char *value = GetConfigOption("undodb.action", true, false);

    return value && *value ? value : NULL;
}
