#include "com.h"

#include <pthread.h>
#include <stdlib.h>

static ULONG add_reference(Object *self) { return ++self->references; }

static ULONG release(Object *self) {
    ULONG left = --self->references;
    if (left == 0) {
        if (self->destroy) self->destroy(self);
        if (self->parent) release(self->parent);
        free(self);
    }
    return left;
}

HRESULT com_query_interface(Object *self, REFIID iid, void **out) {
    add_reference(self);
    *out = self;
    return S_OK;
}

HRESULT com_get_parent(Object *self, REFIID iid, void **out) { return com_query_interface(self->parent, iid, out); }

/* Fits any signature, as the caller removes the arguments. Zero reads as S_OK, false, NULL or an empty handle. */
static uint64_t do_nothing(void) { return 0; }

static void fill_in(Methods methods) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!methods[0]) {
        methods[0] = com_query_interface;
        methods[1] = add_reference;
        methods[2] = release;
        for (int slot = 3; slot < METHOD_SLOTS; slot++)
            if (!methods[slot]) methods[slot] = do_nothing;
    }
    pthread_mutex_unlock(&lock);
}

void *com_new(size_t size, Methods methods, void *parent) {
    Object *object = calloc(1, size);
    if (!object) abort();
    fill_in(methods);
    object->methods = methods;
    object->references = 1;
    object->parent = parent;
    if (parent) add_reference(parent);
    return object;
}
