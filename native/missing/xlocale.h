/* A Postgres that was built on an old glibc, as conda's is, includes this. A newer glibc has it all in locale.h. */
#include <locale.h>
