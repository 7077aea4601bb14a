/* Direct3D queues, command lists and fences. A command runs as it is recorded, so a queue has only fences to signal. */
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "d3d12_objects.h"

typedef struct {
    Object object;
    _Atomic uint64_t value;
} Fence;

typedef struct {
    Object object;
    D3D12_COMMAND_QUEUE_DESC desc;
} Queue;

static uint64_t fence_value(Fence *self) { return self->value; }

static HRESULT fence_signal(Fence *self, uint64_t value) {
    self->value = value;
    return S_OK;
}

/* The caller is about to wait anyway, so waiting here saves a list of events. On WSL an event is an eventfd. */
static HRESULT fence_set_event(Fence *self, uint64_t value, HANDLE event) {
    while (self->value < value) usleep(200);
    return event && eventfd_write((intptr_t)event, 1) != 0 ? E_FAIL : S_OK;
}

static Methods fence_methods = {
    GET_DEVICE,
    [SLOT(ID3D12Fence, GetCompletedValue)] = fence_value,
    [SLOT(ID3D12Fence, Signal)] = fence_signal,
    [SLOT(ID3D12Fence, SetEventOnCompletion)] = fence_set_event,
};

HRESULT create_fence(Device *device, uint64_t value, D3D12_FENCE_FLAGS flags, REFIID iid, void **out) {
    *out = com_new(sizeof(Fence), fence_methods, device);
    return fence_signal(*out, value);
}

static HRESULT queue_signal(Queue *self, Fence *fence, uint64_t value) { return fence_signal(fence, value); }

static D3D12_COMMAND_QUEUE_DESC queue_desc(Queue *self) { return self->desc; }

static Methods queue_methods = {
    GET_DEVICE,
    [SLOT(ID3D12CommandQueue, UpdateTileMappings)] = queue_update_tile_mappings,
    [SLOT(ID3D12CommandQueue, Signal)] = queue_signal,
    [SLOT(ID3D12CommandQueue, GetDesc)] = queue_desc,
};

HRESULT create_queue(Device *device, const D3D12_COMMAND_QUEUE_DESC *desc, REFIID iid, void **out) {
    Queue *queue = *out = com_new(sizeof *queue, queue_methods, device);
    queue->desc = *desc;
    return S_OK;
}

static Methods allocator_methods = {GET_DEVICE};

HRESULT create_command_allocator(Device *device, D3D12_COMMAND_LIST_TYPE type, REFIID iid, void **out) {
    *out = com_new(sizeof(Object), allocator_methods, device);
    return S_OK;
}

static void copy_buffer_region(Object *self, Buffer *target, uint64_t target_offset, Buffer *source,
                               uint64_t source_offset, uint64_t size) {
    memmove(target->data + target_offset, source->data + source_offset, size);
}

static Methods list_methods = {GET_DEVICE, [SLOT(ID3D12GraphicsCommandList, CopyBufferRegion)] = copy_buffer_region};

HRESULT create_command_list(Device *device, UINT nodes, D3D12_COMMAND_LIST_TYPE type, Object *allocator,
                            Object *pipeline, REFIID iid, void **out) {
    *out = com_new(sizeof(Object), list_methods, device);
    return S_OK;
}
