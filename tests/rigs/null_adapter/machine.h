/* The pretend machine, as the NULL_ADAPTER* environment variables describe it. */
#pragma once

#include "com.h"

typedef struct {
    const char *keyword; /* in NULL_ADAPTERS */
    const char *name;
    uint32_t vendor_id, device_id;
    enum { DISCRETE, INTEGRATED, SOFTWARE } kind;
} Model;

typedef struct {
    const Model *model;
    uint64_t luid;
    _Atomic uint64_t used_bytes;
} Card;

enum { MAX_CARDS = 16 };

typedef struct {
    Card cards[MAX_CARDS];
    uint32_t card_count;
    uint64_t memory_bytes; /* what each card reports */
    uint64_t limit_bytes;  /* what each card really gives */
    bool has_float64, has_tiled_resources;
} Machine;

/* A DXCore adapter or a Direct3D device. */
typedef struct {
    Object object;
    Card *card;
} CardObject;

/* Reads the environment at the first call. A bad value ends the process, so that a typo cannot pass a test. */
Machine *machine(void);

/* Counts bytes as used, unless they would pass the limit. */
bool card_reserve(Card *card, uint64_t bytes);
