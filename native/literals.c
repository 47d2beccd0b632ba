/* A statement's text as undodb._without_literals gives it, whose regular expressions cost more than the whole
 * write. */
#include "postgres.h"

#include "native.h"

#include "mb/pg_wchar.h"
#include "utils/builtins.h"

#define KEPT_CHARACTERS 1000

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static bool is_in_word(char c)
{
    return is_digit(c) || c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

static bool starts_number(const char *start, const char *place)
{
    return is_digit(*place) && (place == start || (!is_in_word(place[-1]) && place[-1] != '$'));
}

static bool has_literals(const char *start)
{
    for (const char *place = start; *place; place++) {
        if (*place > '9')
            continue;
        if (*place == '\'' || starts_number(start, place) || (place[0] == '-' && place[1] == '-') ||
            (place[0] == '/' && place[1] == '*') || (place[0] == '$' && place[1] && !is_digit(place[1])))
            return true;
    }
    return false;
}

/* The end of the token that starts here, or NULL if it could be read in more than one way. */
static const char *plain_token_end(const char *place, const char *end)
{
    const char *next = place + 1;

    switch (*place) {
    case '\'':
    case '"':
        while (next < end && *next != *place && *next != (*place == '"' ? '\'' : '\\'))
            next++;
        return next < end && *next == *place ? next + 1 : NULL;
    case '$':
        return next < end && is_digit(*next) ? next + 1 : NULL;
    case '/':
    case '-':
        return next < end && !strchr(*place == '/' ? "*'\"$/-" : "'\"$/-", *next) ? next + 1 : NULL;
    default:
        return next;
    }
}

static void append_without_literals(StringInfo result, const char *start, const char *end)
{
    for (const char *place = start; place < end;) {
        if (*place == '\'') {
            while (place < end && *place == '\'')
                place = (const char *)memchr(place + 1, '\'', end - place - 1) + 1;
            appendStringInfoChar(result, '?');
        } else if (starts_number(start, place)) {
            while (place < end && (is_in_word(*place) || *place == '.'))
                place++;
            appendStringInfoChar(result, '?');
        } else {
            appendStringInfoCharMacro(result, *place++);
        }
    }
}

text *without_literals(const char *statement)
{
    int length = strnlen(statement, KEPT_CHARACTERS * MAX_MULTIBYTE_CHAR_LEN + 1);

    if (length <= KEPT_CHARACTERS && !has_literals(statement))
        return cstring_to_text_with_len(statement, length);

    const char *start = statement + strspn(statement, " \t\n\v\f\r");
    const char *end =
        statement +
        (length > KEPT_CHARACTERS ? pg_mbcharcliplen(statement, length, KEPT_CHARACTERS) : length);

    /* A comment may come first. */
    if (start >= end || *start == '-' || *start == '/') {
        NullableDatum argument = given(CStringGetTextDatum(statement));

        return DatumGetTextPP(call_engine(ENGINE_STATEMENT, &argument).value);
    }

    const char *plain_end = start;
    StringInfoData result;

    for (const char *next; plain_end < end && (next = plain_token_end(plain_end, end)) != NULL;)
        plain_end = next;
    initStringInfo(&result);
    append_without_literals(&result, start, plain_end);
    if (*plain_end != '\0')
        appendStringInfoString(&result, " ...");
    return cstring_to_text_with_len(result.data, result.len);
}
