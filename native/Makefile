# The C recorder. `undodb extension --native` runs this on a copy of the folder.
MODULE_big = undodb_native
OBJS = actions.o buffer.o engine.o images.o literals.o log_tables.o log_writing.o recorder.o session.o tables.o
EXTENSION = undodb_native
DATA = undodb_native--1.sql

# Postgres's own headers are not written for -Wextra, so they count as the system's.
PG_CFLAGS = -Wall -Wextra -Wno-declaration-after-statement \
	-isystem $(shell $(PG_CONFIG) --includedir-server) -idirafter missing

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS): native.h log_tables.h
