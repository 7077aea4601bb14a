/* What the parts of the Direct3D stand-in share. The functions are the device's methods, and one of the queue's. */
#pragma once

#include "machine.h"

#include <directx/d3d12.h>

#define GET_DEVICE [SLOT(ID3D12DeviceChild, GetDevice)] = com_get_parent

typedef CardObject Device;
typedef struct Heap Heap;

/* The only kind of resource that torch-directml makes. */
typedef struct {
    Object object;
    char *data;
    uint64_t size;
    bool counted; /* as the card's memory; a buffer in a heap is counted there */
} Buffer;

/* d3d12_memory.c */
HRESULT create_heap(Device *device, const D3D12_HEAP_DESC *desc, REFIID iid, Heap **out);
HRESULT create_committed_buffer(Device *device, const D3D12_HEAP_PROPERTIES *heap, D3D12_HEAP_FLAGS flags,
                                const D3D12_RESOURCE_DESC *desc, D3D12_RESOURCE_STATES state, const void *clear,
                                REFIID iid, Buffer **out);
HRESULT create_placed_buffer(Device *device, Heap *heap, uint64_t offset, const D3D12_RESOURCE_DESC *desc,
                             D3D12_RESOURCE_STATES state, const void *clear, REFIID iid, Buffer **out);
HRESULT create_reserved_buffer(Device *device, const D3D12_RESOURCE_DESC *desc, D3D12_RESOURCE_STATES state,
                               const void *clear, REFIID iid, Buffer **out);
void queue_update_tile_mappings(Object *queue, Buffer *buffer, UINT region_count,
                                const D3D12_TILED_RESOURCE_COORDINATE *starts, const D3D12_TILE_REGION_SIZE *sizes,
                                Heap *heap, UINT range_count, const D3D12_TILE_RANGE_FLAGS *range_flags,
                                const UINT *heap_starts, const UINT *tile_counts, D3D12_TILE_MAPPING_FLAGS flags);

/* d3d12_commands.c */
HRESULT create_queue(Device *device, const D3D12_COMMAND_QUEUE_DESC *desc, REFIID iid, void **out);
HRESULT create_command_allocator(Device *device, D3D12_COMMAND_LIST_TYPE type, REFIID iid, void **out);
HRESULT create_command_list(Device *device, UINT nodes, D3D12_COMMAND_LIST_TYPE type, Object *allocator,
                            Object *pipeline, REFIID iid, void **out);
HRESULT create_fence(Device *device, uint64_t value, D3D12_FENCE_FLAGS flags, REFIID iid, void **out);
