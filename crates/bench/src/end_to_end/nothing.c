/*
 * An archive module that stores nothing: the ceiling that PostgreSQL's archiver sets for any other.
 * It takes the server's version as -DMAJOR, because the server's headers are often not installed.
 */
#include <stdbool.h>

static const struct {
    int size, version, max_arguments, max_index_keys, name_length, float8_by_value;
    char flavour[32];
#if MAJOR >= 18
    const char *name, *release;
#endif
} magic = {sizeof magic, MAJOR * 100, 100, 32, 64, 1, "PostgreSQL"};

const void *Pg_magic_func(void) { return &magic; }

#if MAJOR >= 16
static bool discard(void *state, const char *file, const char *path) { return true; }

static const struct { void *startup, *check, *archive, *shutdown; } callbacks = {.archive = discard};

const void *_PG_archive_module_init(void) { return &callbacks; }
#else
static bool discard(const char *file, const char *path) { return true; }

struct callbacks { void *check, *archive, *shutdown; };

void _PG_archive_module_init(struct callbacks *callbacks) { callbacks->archive = discard; }
#endif
