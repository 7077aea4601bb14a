/* The Direct3D device: its entry points, its features and its descriptor heaps. */
#include "d3d12_objects.h"

typedef struct {
    Object object;
    D3D12_DESCRIPTOR_HEAP_DESC desc;
} DescriptorHeap;

static D3D12_DESCRIPTOR_HEAP_DESC descriptor_heap_desc(DescriptorHeap *self) { return self->desc; }

static Methods descriptor_heap_methods = {GET_DEVICE, [SLOT(ID3D12DescriptorHeap, GetDesc)] = descriptor_heap_desc};

static HRESULT create_descriptor_heap(Device *self, const D3D12_DESCRIPTOR_HEAP_DESC *desc, REFIID iid,
                                      DescriptorHeap **out) {
    *out = com_new(sizeof **out, descriptor_heap_methods, self);
    (*out)->desc = *desc;
    return S_OK;
}

static UINT descriptor_size(Device *self, D3D12_DESCRIPTOR_HEAP_TYPE type) { return 32; }

static HRESULT check_feature_support(Device *self, D3D12_FEATURE feature, void *data, UINT size) {
    if (feature == D3D12_FEATURE_D3D12_OPTIONS) {
        *(D3D12_FEATURE_DATA_D3D12_OPTIONS *)data = (D3D12_FEATURE_DATA_D3D12_OPTIONS){
            .DoublePrecisionFloatShaderOps = machine()->has_float64,
            .TiledResourcesTier = machine()->has_tiled_resources ? D3D12_TILED_RESOURCES_TIER_3
                                                                 : D3D12_TILED_RESOURCES_TIER_NOT_SUPPORTED,
            .ResourceHeapTier = D3D12_RESOURCE_HEAP_TIER_2,
        };
    } else if (feature == D3D12_FEATURE_FEATURE_LEVELS) {
        ((D3D12_FEATURE_DATA_FEATURE_LEVELS *)data)->MaxSupportedFeatureLevel = D3D_FEATURE_LEVEL_12_1;
    }
    return S_OK;
}

static Methods device_methods = {
    [SLOT(ID3D12Device, CheckFeatureSupport)] = check_feature_support,
    [SLOT(ID3D12Device, CreateCommandAllocator)] = create_command_allocator,
    [SLOT(ID3D12Device, CreateCommandList)] = create_command_list,
    [SLOT(ID3D12Device, CreateCommandQueue)] = create_queue,
    [SLOT(ID3D12Device, CreateCommittedResource)] = create_committed_buffer,
    [SLOT(ID3D12Device, CreateDescriptorHeap)] = create_descriptor_heap,
    [SLOT(ID3D12Device, CreateFence)] = create_fence,
    [SLOT(ID3D12Device, CreateHeap)] = create_heap,
    [SLOT(ID3D12Device, CreatePlacedResource)] = create_placed_buffer,
    [SLOT(ID3D12Device, CreateReservedResource)] = create_reserved_buffer,
    [SLOT(ID3D12Device, GetDescriptorHandleIncrementSize)] = descriptor_size,
};

HRESULT D3D12CreateDevice(IUnknown *adapter, D3D_FEATURE_LEVEL level, REFIID iid, void **out) {
    if (!adapter) return E_INVALIDARG;
    if (!out) return S_FALSE; /* the caller only asks whether it would work */
    Device *device = *out = com_new(sizeof *device, device_methods, NULL);
    device->card = ((CardObject *)adapter)->card;
    return S_OK;
}

/* The wheel's libdirectml.so does not load without this symbol. */
HRESULT D3D12SerializeVersionedRootSignature(const D3D12_VERSIONED_ROOT_SIGNATURE_DESC *desc, ID3DBlob **blob,
                                             ID3DBlob **error) {
    return E_NOTIMPL;
}
