/* DXCore: lists the cards and describes them. Its header is C++ only, so the numbers are repeated here. */
#include <string.h>

#include "machine.h"

enum {
    INSTANCE_LUID = 0,
    DRIVER_VERSION = 1,
    DRIVER_DESCRIPTION = 2,
    HARDWARE_ID = 3,
    DEDICATED_ADAPTER_MEMORY = 7,
    SHARED_SYSTEM_MEMORY = 9,
    IS_HARDWARE = 11,
    IS_INTEGRATED = 12,
};
enum { STATE_MEMORY_BUDGET = 1, SEGMENT_LOCAL = 0 };

typedef union {
    bool flag;
    uint64_t number;
    uint32_t hardware_id[4]; /* vendor, device, subsystem, revision */
    char text[64];
} Property;

typedef struct {
    uint32_t node, segment_group;
} BudgetQuery;

typedef struct {
    uint64_t budget, current_usage, available_for_reservation, current_reservation;
} Budget;

/* Its presence tells pytest-amdgpu that these adapters are not hardware. */
void pytest_amdgpu_stand_in(void) {}

static bool yes(void) { return true; }

/* An integrated GPU owns a small part of system memory, and borrows the rest. */
static uint64_t dedicated_bytes(const Model *model) {
    if (model->kind == SOFTWARE) return 0;
    return model->kind == INTEGRATED ? machine()->memory_bytes / 16 : machine()->memory_bytes;
}

/* Returns the property's size. Those not named here are zero. */
static size_t read_property(const Card *card, uint32_t id, Property *value) {
    const Model *model = card->model;
    memset(value, 0, sizeof *value);
    switch (id) {
    case DRIVER_DESCRIPTION:
        return strlen(strcpy(value->text, model->name)) + 1;
    case HARDWARE_ID:
        value->hardware_id[0] = model->vendor_id;
        value->hardware_id[1] = model->device_id;
        return sizeof value->hardware_id;
    case IS_HARDWARE:
        value->flag = model->kind != SOFTWARE;
        return sizeof value->flag;
    case IS_INTEGRATED:
        value->flag = model->kind == INTEGRATED;
        return sizeof value->flag;
    case INSTANCE_LUID:
        value->number = card->luid;
        break;
    case DRIVER_VERSION:
        value->number = 0x001f000000010002; /* 31.0.1.2 */
        break;
    case DEDICATED_ADAPTER_MEMORY:
        value->number = dedicated_bytes(model);
        break;
    case SHARED_SYSTEM_MEMORY:
        value->number = machine()->memory_bytes;
        break;
    }
    return sizeof value->number;
}

static HRESULT get_property(CardObject *self, uint32_t id, size_t capacity, void *out) {
    Property value;
    size_t size = read_property(self->card, id, &value);
    if (capacity < size) return E_INVALIDARG;
    memset(out, 0, capacity);
    memcpy(out, &value, size);
    return S_OK;
}

static HRESULT get_property_size(CardObject *self, uint32_t id, size_t *size) {
    Property value;
    *size = read_property(self->card, id, &value);
    return S_OK;
}

static HRESULT query_state(CardObject *self, uint32_t state, size_t query_size, const BudgetQuery *query,
                           size_t capacity, Budget *out) {
    memset(out, 0, capacity);
    if (state != STATE_MEMORY_BUDGET) return S_OK;
    if (!query || query_size < sizeof *query || capacity < sizeof *out) return E_INVALIDARG;
    out->budget = machine()->memory_bytes;
    out->available_for_reservation = out->budget / 2;
    if (query->segment_group == SEGMENT_LOCAL) out->current_usage = self->card->used_bytes;
    return S_OK;
}

static Methods adapter_methods = {
    [3] = yes, /* IsValid */
    [4] = yes, /* IsAttributeSupported */
    [5] = yes, /* IsPropertySupported */
    [6] = get_property,
    [7] = get_property_size,
    [8] = yes, /* IsQueryStateSupported */
    [9] = query_state,
};

static uint32_t get_adapter_count(Object *self) { return machine()->card_count; }

static HRESULT get_adapter(Object *self, uint32_t index, REFIID iid, CardObject **out) {
    if (index >= machine()->card_count) return E_INVALIDARG;
    *out = com_new(sizeof **out, adapter_methods, NULL);
    (*out)->card = &machine()->cards[index];
    return S_OK;
}

/* Sort does nothing, so that NULL_ADAPTERS decides the order. */
static Methods list_methods = {
    [3] = get_adapter,
    [4] = get_adapter_count,
    [8] = yes, /* IsAdapterPreferenceSupported */
};

static HRESULT create_adapter_list(Object *self, uint32_t count, const GUID *attributes, REFIID iid, Object **out) {
    *out = com_new(sizeof **out, list_methods, NULL);
    return S_OK;
}

static Methods factory_methods = {[3] = create_adapter_list};

HRESULT DXCoreCreateAdapterFactory(REFIID iid, Object **out) {
    *out = com_new(sizeof **out, factory_methods, NULL);
    return S_OK;
}
