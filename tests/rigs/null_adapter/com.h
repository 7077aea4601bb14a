/* Just enough COM: counted objects whose methods, unless a table names them, succeed and do nothing. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <wsl/winadapter.h>

/* More than the newest version of any interface here has, since QueryInterface grants them all. */
enum { METHOD_SLOTS = 128 };
typedef void *Methods[METHOD_SLOTS];

/* The position of a method in an interface that has a C header. */
#define SLOT(interface, method) (offsetof(interface##Vtbl, method) / sizeof(void *))

/* The first member of every object. */
typedef struct Object {
    void **methods;
    atomic_uint references;
    struct Object *parent;
    void (*destroy)(void *self);
} Object;

/* A zeroed object with one reference, which keeps its parent (if any) alive. */
void *com_new(size_t size, Methods methods, void *parent);

HRESULT com_query_interface(Object *self, REFIID iid, void **out);

/* GetDevice, of both Direct3D's and DirectML's objects. */
HRESULT com_get_parent(Object *self, REFIID iid, void **out);
