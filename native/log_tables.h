/* The columns of undodb.actions and undodb.changes that the recorder knows. */
#ifndef UNDODB_LOG_TABLES_H
#define UNDODB_LOG_TABLES_H

#include "utils/rel.h"

#pragma GCC visibility push(hidden)

typedef struct {
    const char *name;
    Oid type;
} ColumnName;

enum {
    A_ID,
    A_CREATED_AT,
    A_UNDO_UNTIL,
    A_XID,
    A_OVERWRITTEN,
    A_HANDLE,
    A_TRANSACTION,
    A_ORDINAL,
    A_IS_OPEN,
    A_COUNTS_ROWS,
    A_VIA_GATE,
    A_IS_AGENT_ROLE,
    A_IS_PROVISIONAL,
    A_IS_UNDO,
    A_IS_ERASED,
    A_ACTOR,
    A_DB_USER,
    A_TIER,
    A_STATEMENT,
    A_ROLE,
    A_END_USER,
    A_APPLICATION,
    ACTION_COLUMNS
};

enum { C_ACTION, C_ID, C_LAYOUT, C_ROWS, C_OP, C_BEFORE, C_AFTER, CHANGE_COLUMNS };

typedef struct {
    const char *name;
    const ColumnName *columns;
    int column_count;
    Oid relid;
    bool is_checked;
    bool is_as_expected;
    int places[ACTION_COLUMNS];
} LogTable;

extern LogTable actions;
extern LogTable changes;

extern Relation open_for_writing(LogTable *table);

#pragma GCC visibility pop

#endif
