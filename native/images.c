/* Prints a row exactly as record_out does under the recorder's pinned settings, straight into a batch. */
#include "postgres.h"

#include "native.h"

#include <ctype.h>

#include "access/detoast.h"
#include "access/transam.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "pgtime.h"
#include "utils/builtins.h"
#include "utils/bytea.h"
#include "utils/float.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#define ARRAY_HEADER_BYTES ((int)ARR_OVERHEAD_NONULLS(1))

/* A smaller value cannot print as more than Postgres can allocate. The worst is an array of numerics such as
 * 1e131071. */
#define HARMLESS_VALUE_BYTES (32 * 1024)

typedef enum { AS_INT2, AS_INT4, AS_INT8, AS_BOOL, AS_TEXT, BY_FUNCTION } Way;

typedef struct {
    int place;
    Way way;
    bool is_varlena;
    FmgrInfo output;
} Column;

struct Printer {
    bool calls_functions;
    bool prints_names_or_money; /* or may */
    int count;
    Column columns[FLEXIBLE_ARRAY_MEMBER];
};

typedef struct {
    int date_style;
    int interval_style;
    int float_digits;
    int bytea_output;
    pg_tz *zone;
} OutputSettings;

enum { NEEDS_QUOTES = 1, IS_DOUBLED = 2 };
static uint8 character_kinds[256];
static MemoryContext scratch;
static OutputSettings pinned;

static void prepare_printing(void)
{
    for (int c = 1; c < 256; c++)
        character_kinds[c] = (c == '"' || c == '\\')            ? NEEDS_QUOTES | IS_DOUBLED
                             : (strchr("(),", c) || isspace(c)) ? NEEDS_QUOTES
                                                                : 0;
    pinned = (OutputSettings){USE_ISO_DATES, INTSTYLE_POSTGRES, 3, BYTEA_OUTPUT_HEX, pg_tzset("GMT")};
    scratch = AllocSetContextCreate(TopMemoryContext, "undodb printing", ALLOCSET_DEFAULT_SIZES);
}

/* An extension's type may read any setting, and a composite may gain an attribute. */
static bool may_print_names_or_money(Oid type)
{
    type = getBaseType(type);
    if (OidIsValid(get_element_type(type)))
        return may_print_names_or_money(get_element_type(type));
    if (type_is_enum(type))
        return false;

    Oid output;
    bool is_varlena;

    getTypeOutputInfo(type, &output, &is_varlena);
    return type >= FirstGenbkiObjectId || type_is_rowtype(type) || type == MONEYOID ||
           strncmp(get_func_name(output), "reg", 3) == 0;
}

static Way way_for(Oid type)
{
    switch (getBaseType(type)) {
    case INT2OID:
        return AS_INT2;
    case INT4OID:
        return AS_INT4;
    case INT8OID:
        return AS_INT8;
    case BOOLOID:
        return AS_BOOL;
    case TEXTOID:
    case VARCHAROID:
    case BPCHAROID:
        return AS_TEXT;
    default:
        return BY_FUNCTION;
    }
}

Printer *make_printer(TupleDesc columns)
{
    Printer *printer = palloc0(offsetof(Printer, columns) + columns->natts * sizeof(Column));

    if (scratch == NULL)
        prepare_printing();
    for (int i = 0; i < columns->natts; i++) {
        Form_pg_attribute attribute = TupleDescAttr(columns, i);

        if (attribute->attisdropped)
            continue;

        Column *column = &printer->columns[printer->count++];
        Oid output;

        column->place = i;
        column->way = way_for(attribute->atttypid);
        if (column->way == BY_FUNCTION) {
            getTypeOutputInfo(attribute->atttypid, &output, &column->is_varlena);
            fmgr_info(output, &column->output);
            printer->calls_functions = true;
            printer->prints_names_or_money |= may_print_names_or_money(attribute->atttypid);
        }
    }
    return printer;
}

/* Each of these returns false if the image, which starts at "start", would be too long. */

static bool append_field(StringInfo out, int start, const char *value, Size length)
{
    uint8 kinds = length == 0 ? NEEDS_QUOTES : 0;
    Size printed_length = length;

    for (Size i = 0; i < length; i++)
        kinds |= character_kinds[(uint8)value[i]];
    for (Size i = 0; (kinds & IS_DOUBLED) && i < length; i++)
        printed_length += (character_kinds[(uint8)value[i]] & IS_DOUBLED) != 0;
    if (out->len - start + printed_length > MAX_IMAGE_BYTES)
        return false;
    enlargeStringInfo(out, printed_length + 2);

    char *next = out->data + out->len;

    if (kinds)
        *next++ = '"';
    if (kinds & IS_DOUBLED) {
        for (Size i = 0; i < length; i++) {
            if (character_kinds[(uint8)value[i]] & IS_DOUBLED)
                *next++ = value[i];
            *next++ = value[i];
        }
    } else {
        next = (char *)memcpy(next, value, length) + length;
    }
    if (kinds)
        *next++ = '"';
    out->len = next - out->data;
    return true;
}

static bool append_integer(StringInfo out, int64 value)
{
    enlargeStringInfo(out, MAXINT8LEN + 1);
    out->len += pg_lltoa(value, out->data + out->len);
    return true;
}

static bool append_text(StringInfo out, int start, Datum value)
{
    text *stored = (text *)DatumGetPointer(value);

    if (!VARATT_IS_EXTERNAL(stored) && !VARATT_IS_COMPRESSED(stored))
        return append_field(out, start, VARDATA_ANY(stored), VARSIZE_ANY_EXHDR(stored));
    if (toast_raw_datum_size(value) > MAX_IMAGE_BYTES)
        return false;

    text *whole = DatumGetTextPP(value);
    bool fits = append_field(out, start, VARDATA_ANY(whole), VARSIZE_ANY_EXHDR(whole));

    pfree(whole);
    return fits;
}

/* NULL if the text is more than Postgres can hold. The application's write must not fail over that. */
static char *print_large_value(Column *column, Datum value)
{
    MemoryContext memory = CurrentMemoryContext;
    ResourceOwner owner = CurrentResourceOwner;
    char *volatile printed = NULL;

    BeginInternalSubTransaction(NULL);
    MemoryContextSwitchTo(memory);
    PG_TRY();
    {
        printed = OutputFunctionCall(&column->output, value);
        ReleaseCurrentSubTransaction();
    }
    PG_CATCH();
    {
        MemoryContextSwitchTo(memory);

        ErrorData *error = CopyErrorData();

        FlushErrorState();
        RollbackAndReleaseCurrentSubTransaction();
        CurrentResourceOwner = owner;
        if (error->sqlerrcode != ERRCODE_PROGRAM_LIMIT_EXCEEDED &&
            error->sqlerrcode != ERRCODE_INTERNAL_ERROR)
            ReThrowError(error);
    }
    PG_END_TRY();
    MemoryContextSwitchTo(memory);
    CurrentResourceOwner = owner;
    return printed;
}

static bool append_value(StringInfo out, int start, Column *column, Datum value)
{
    switch (column->way) {
    case AS_INT2:
        return append_integer(out, DatumGetInt16(value));
    case AS_INT4:
        return append_integer(out, DatumGetInt32(value));
    case AS_INT8:
        return append_integer(out, DatumGetInt64(value));
    case AS_BOOL:
        return append_field(out, start, DatumGetBool(value) ? "t" : "f", 1);
    case AS_TEXT:
        return append_text(out, start, value);
    case BY_FUNCTION:
        break;
    }

    char *printed = column->is_varlena && toast_raw_datum_size(value) > HARMLESS_VALUE_BYTES
                        ? print_large_value(column, value)
                        : OutputFunctionCall(&column->output, value);

    return printed != NULL && append_field(out, start, printed, strlen(printed));
}

static bool append_row(StringInfo out, Printer *printer, TupleTableSlot *row)
{
    int start = out->len;

    appendStringInfoCharMacro(out, '(');
    for (int i = 0; i < printer->count; i++) {
        Column *column = &printer->columns[i];

        if (i > 0)
            appendStringInfoCharMacro(out, ',');
        if (!row->tts_isnull[column->place] &&
            !append_value(out, start, column, row->tts_values[column->place]))
            return false;
    }
    appendStringInfoCharMacro(out, ')');
    return out->len - start <= MAX_IMAGE_BYTES;
}

static OutputSettings swap_settings(OutputSettings wanted)
{
    OutputSettings found = {DateStyle, IntervalStyle, extra_float_digits, bytea_output, session_timezone};

    DateStyle = wanted.date_style;
    IntervalStyle = wanted.interval_style;
    extra_float_digits = wanted.float_digits;
    bytea_output = wanted.bytea_output;
    session_timezone = wanted.zone;
    return found;
}

static void pin(const char *setting, const char *value)
{
    set_config_option(setting, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

/* Most settings are plain variables, and swapping those costs nothing beside SET. */
static bool append_pinned_row(StringInfo out, Printer *printer, TupleTableSlot *row)
{
    volatile int settings_level = 0;
    volatile bool fits = false;

    if (printer->prints_names_or_money) {
        settings_level = NewGUCNestLevel();
        pin("search_path", "pg_catalog, pg_temp");
        pin("quote_all_identifiers", "off");
        pin("lc_monetary", "C");
    }

    MemoryContext outer = MemoryContextSwitchTo(scratch);
    OutputSettings sessions = swap_settings(pinned);

    PG_TRY();
    {
        fits = append_row(out, printer, row);
    }
    PG_FINALLY();
    {
        swap_settings(sessions);
    }
    PG_END_TRY();
    MemoryContextSwitchTo(outer);
    MemoryContextReset(scratch);
    if (printer->prints_names_or_money)
        AtEOXact_GUC(true, settings_level);
    return fits;
}

/* Returns where the image's header goes. */
static int start_image(Images *images)
{
    StringInfo out = &images->bytes;

    if (out->data == NULL)
        *out = (StringInfoData){
            .data = MemoryContextAlloc(batch_memory, 256), .len = ARRAY_HEADER_BYTES, .maxlen = 256};
    enlargeStringInfo(out, VARHDRSZ);
    out->len += VARHDRSZ;
    return out->len - VARHDRSZ;
}

static int finish_image(Images *images, int header)
{
    StringInfo out = &images->bytes;
    int length = out->len - header - VARHDRSZ;

    SET_VARSIZE(out->data + header, length + VARHDRSZ);
    while (out->len != (int)INTALIGN(out->len))
        appendStringInfoCharMacro(out, '\0');
    images->count++;
    return length;
}

/* Returns the image's length. If it is too long to keep, -1, and nothing is added. */
int add_image(Images *images, Printer *printer, TupleTableSlot *row)
{
    int header = start_image(images);

    slot_getallattrs(row);
    if ((printer->calls_functions ? append_pinned_row : append_row)(&images->bytes, printer, row))
        return finish_image(images, header);
    images->bytes.len = header;
    return -1;
}

void append_images(Images *to, const Images *from)
{
    if (from->count > 0)
        appendBinaryStringInfo(&to->bytes, from->bytes.data + ARRAY_HEADER_BYTES,
                               from->bytes.len - ARRAY_HEADER_BYTES);
    to->count += from->count;
}

void drop_last_image(Images *images, int length)
{
    images->bytes.len -= INTALIGN(VARHDRSZ + length);
    images->count--;
}

void move_last_image(Images *from, int length, Images *to)
{
    int header = start_image(to);

    drop_last_image(from, length);
    appendBinaryStringInfo(&to->bytes, from->bytes.data + from->bytes.len + VARHDRSZ, length);
    finish_image(to, header);
}

/* NULL if there are none. */
ArrayType *images_as_array(Images *images)
{
    ArrayType *array = (ArrayType *)images->bytes.data;

    if (images->count == 0)
        return NULL;
    memset(array, 0, ARRAY_HEADER_BYTES);
    SET_VARSIZE(array, images->bytes.len);
    array->ndim = 1;
    array->elemtype = TEXTOID;
    ARR_DIMS(array)[0] = images->count;
    ARR_LBOUND(array)[0] = 1;
    return array;
}
