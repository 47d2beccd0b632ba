/* The action of a write that nothing announced, with the values that undodb._start_plain_action would give
 * it. */
#include "postgres.h"

#include "native.h"

#include <math.h>

#include "access/xact.h"
#include "miscadmin.h"
#include "port/pg_bswap.h"
#include "tcop/tcopprot.h"
#include "utils/builtins.h"
#include "utils/guc.h"

static text *uuid_text(const uint8 *bytes)
{
    static const char digits[] = "0123456789abcdef";
    text *printed = MemoryContextAlloc(batch_memory, VARHDRSZ + 36);
    char *next = VARDATA(printed);

    SET_VARSIZE(printed, VARHDRSZ + 36);
    for (int i = 0; i < UUID_LEN; i++) {
        if (i == 4 || i == 6 || i == 8 || i == 10)
            *next++ = '-';
        *next++ = digits[bytes[i] >> 4];
        *next++ = digits[bytes[i] & 15];
    }
    return printed;
}

/* Drawing random bytes costs the same for many handles as for one. */
static text *random_handle(void)
{
    static uint8 drawn[64][UUID_LEN];
    static int left;

    if (left == 0) {
        if (!pg_strong_random(drawn, sizeof(drawn)))
            elog(ERROR, "could not generate a random handle");
        left = lengthof(drawn);
    }

    uint8 *bytes = drawn[--left];

    bytes[6] = (bytes[6] & 0x0f) | 0x40;
    bytes[8] = (bytes[8] & 0x3f) | 0x80;
    return uuid_text(bytes);
}

/* As undodb._transaction_handle, by which the SQL finds this action. */
static text *transaction_handle(float8 start, int64 xid, int32 database_hash)
{
    uint64 halves[] = {
        DatumGetUInt64(DirectFunctionCall2(hashfloat8extended, Float8GetDatum(start), Int64GetDatum(xid))),
        DatumGetUInt64(
            DirectFunctionCall2(hashint8extended, Int64GetDatum(xid), Int64GetDatum(database_hash)))};
    uint8 *bytes = (uint8 *)halves;

    halves[0] = pg_hton64(halves[0]);
    halves[1] = pg_hton64(halves[1]);
    bytes[6] = 72;
    bytes[8] = 128;
    return uuid_text(bytes);
}

static text *copied(const text *value)
{
    return value ? memcpy(MemoryContextAlloc(batch_memory, VARSIZE_ANY(value)), value, VARSIZE_ANY(value))
                 : NULL;
}

static text *end_user(const char *setting)
{
    const char *claims = GetConfigOption(setting, true, false);

    if (claims == NULL || *claims == '\0')
        return NULL;

    NullableDatum argument = given(CStringGetTextDatum(claims));
    NullableDatum named = call_engine(ENGINE_END_USER, &argument);

    return named.isnull ? NULL : DatumGetTextPP(named.value);
}

NewAction *make_action(const Session *session)
{
    Session own = *session; /* The calls below can make the session's be read again. */
    text *user = end_user(session->end_user_setting);
    text *statement = without_literals(debug_query_string ? debug_query_string : "");

    if (has_pauses())
        call_engine(ENGINE_REQUIRE_UNPAUSED, NULL);

    NewAction *action = MemoryContextAllocZero(batch_memory, sizeof(NewAction));
    float8 start = (GetCurrentTransactionStartTimestamp() - UNIX_EPOCH) / 1000000.0;
    int64 xid = U64FromFullTransactionId(GetTopFullTransactionId());

    /* As undodb._action_id(1). */
    action->id = (int64)((uint64)((int64)rint(start) + 1 - 1700000000) << 32) + xid + own.database_hash;
    action->created_at = GetCurrentTimestamp();
    action->undo_until = DatumGetTimestampTz(DirectFunctionCall2(timestamptz_pl_interval,
                                                                 TimestampTzGetDatum(action->created_at),
                                                                 IntervalPGetDatum(&own.undo_window)));
    action->handle = random_handle();
    action->transaction = transaction_handle(start, xid, own.database_hash);
    action->login = copied(cstring_to_text(NameStr(own.login)));
    action->statement = copied(statement);
    action->end_user = copied(user);
    action->application = copied(cstring_to_text(application_name ? application_name : ""));
    if (OidIsValid(GetCurrentRoleId()))
        action->role = copied(cstring_to_text(GetConfigOptionByName("role", NULL, false)));
    return action;
}

void free_action(NewAction *action)
{
    text *texts[] = {action->handle, action->transaction, action->login,      action->statement,
                     action->role,   action->end_user,    action->application};

    for (size_t i = 0; i < lengthof(texts); i++)
        if (texts[i])
            pfree(texts[i]);
    pfree(action);
}
