/* Direct3D heaps and buffers, in host memory. Pages cost nothing until written, so a test can fill a large card. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "d3d12_objects.h"

/* A heap is a file in memory, because several buffers may map the same part of it. */
struct Heap {
    Object object;
    D3D12_HEAP_DESC desc;
    int file;
};

static Card *card_of(const Object *child) { return ((Device *)child->parent)->card; }

static D3D12_HEAP_DESC heap_desc(Heap *self) { return self->desc; }

static Methods heap_methods = {GET_DEVICE, [SLOT(ID3D12Heap, GetDesc)] = heap_desc};

static void destroy_heap(void *self) {
    Heap *heap = self;
    close(heap->file);
    card_of(self)->used_bytes -= heap->desc.SizeInBytes;
}

HRESULT create_heap(Device *device, const D3D12_HEAP_DESC *desc, REFIID iid, Heap **out) {
    if (!card_reserve(device->card, desc->SizeInBytes)) return E_OUTOFMEMORY;
    Heap *heap = *out = com_new(sizeof *heap, heap_methods, device);
    heap->object.destroy = destroy_heap;
    heap->desc = *desc;
    heap->file = memfd_create("null adapter heap", MFD_CLOEXEC);
    return ftruncate(heap->file, desc->SizeInBytes) == 0 ? S_OK : E_FAIL;
}

static void map_heap(char *address, uint64_t size, const Heap *heap, uint64_t offset) {
    if (mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, heap->file, offset) == MAP_FAILED) abort();
}

static HRESULT buffer_map(Buffer *self, UINT subresource, const D3D12_RANGE *range, void **out) {
    if (out) *out = self->data;
    return S_OK;
}

static D3D12_RESOURCE_DESC buffer_desc(Buffer *self) {
    return (D3D12_RESOURCE_DESC){.Dimension = D3D12_RESOURCE_DIMENSION_BUFFER, .Width = self->size, .Height = 1};
}

static Methods buffer_methods = {
    GET_DEVICE,
    [SLOT(ID3D12Resource, Map)] = buffer_map,
    [SLOT(ID3D12Resource, GetDesc)] = buffer_desc,
};

static void destroy_buffer(void *self) {
    Buffer *buffer = self;
    munmap(buffer->data, buffer->size);
    if (buffer->counted) card_of(self)->used_bytes -= buffer->size;
}

static Buffer *new_buffer(Device *device, uint64_t size) {
    Buffer *buffer = com_new(sizeof *buffer, buffer_methods, device);
    buffer->object.destroy = destroy_buffer;
    buffer->size = size;
    buffer->data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return buffer;
}

HRESULT create_committed_buffer(Device *device, const D3D12_HEAP_PROPERTIES *heap, D3D12_HEAP_FLAGS flags,
                                const D3D12_RESOURCE_DESC *desc, D3D12_RESOURCE_STATES state, const void *clear,
                                REFIID iid, Buffer **out) {
    bool on_card = heap->Type == D3D12_HEAP_TYPE_DEFAULT; /* upload and readback buffers are system memory */
    if (on_card && !card_reserve(device->card, desc->Width)) return E_OUTOFMEMORY;
    *out = new_buffer(device, desc->Width);
    (*out)->counted = on_card;
    return S_OK;
}

HRESULT create_placed_buffer(Device *device, Heap *heap, uint64_t offset, const D3D12_RESOURCE_DESC *desc,
                             D3D12_RESOURCE_STATES state, const void *clear, REFIID iid, Buffer **out) {
    *out = new_buffer(device, desc->Width);
    map_heap((*out)->data, desc->Width, heap, offset);
    return S_OK;
}

HRESULT create_reserved_buffer(Device *device, const D3D12_RESOURCE_DESC *desc, D3D12_RESOURCE_STATES state,
                               const void *clear, REFIID iid, Buffer **out) {
    *out = new_buffer(device, desc->Width);
    return S_OK;
}

/* Only the first region and range are mapped: torch-directml passes one of each. */
void queue_update_tile_mappings(Object *queue, Buffer *buffer, UINT region_count,
                                const D3D12_TILED_RESOURCE_COORDINATE *starts, const D3D12_TILE_REGION_SIZE *sizes,
                                Heap *heap, UINT range_count, const D3D12_TILE_RANGE_FLAGS *range_flags,
                                const UINT *heap_starts, const UINT *tile_counts, D3D12_TILE_MAPPING_FLAGS flags) {
    if (!heap) return;
    const uint64_t tile = D3D12_TILED_RESOURCE_TILE_SIZE_IN_BYTES;
    UINT first = starts ? starts->X : 0;
    UINT count = tile_counts ? *tile_counts : sizes->NumTiles;
    map_heap(buffer->data + first * tile, count * tile, heap, (heap_starts ? *heap_starts : 0) * tile);
}
