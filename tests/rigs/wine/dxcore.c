/* The dxcore.dll that Wine 10 lacks and torch-directml needs. It lists one adapter: DXGI's first, which is lavapipe.
   MinGW has no dxcore.h, so the slots and numbers are repeated here. */
#define COBJMACROS
#include <initguid.h>
#include <windows.h>

#include <d3d12.h>
#include <dxgi.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

DEFINE_GUID(DXCORE_ADAPTER_IID, 0xf0db4c7f, 0xfe5a, 0x42a2, 0xbd, 0x62, 0xf2, 0xa6, 0xcf, 0x6f, 0xc8, 0x3e);
DEFINE_GUID(D3D12_DEVICE5_IID, 0x8b4f173b, 0x2fea, 0x4b80, 0x8f, 0x58, 0x43, 0x07, 0x19, 0x1a, 0xb9, 0x5d);

enum {
    INSTANCE_LUID = 0,
    DRIVER_DESCRIPTION = 2,
    HARDWARE_ID = 3,
    DEDICATED_ADAPTER_MEMORY = 7,
    SHARED_SYSTEM_MEMORY = 9,
    IS_HARDWARE = 11,
    IS_INTEGRATED = 12,
};
enum { STATE_MEMORY_BUDGET = 1, ENUMERATE_META_COMMANDS_SLOT = 59 };

static const uint64_t MEMORY_BYTES = 2ull << 30;

typedef struct {
    void **methods;
} Object;

typedef union {
    bool flag;
    uint64_t number;
    LUID luid;
    uint32_t hardware_id[4]; /* vendor, device, subsystem, revision */
    char text[512];
} Property;

static IDXGIAdapter *dxgi_adapter;
static DXGI_ADAPTER_DESC dxgi_desc;

/* Its presence tells pytest-amdgpu that this adapter is not hardware. */
__declspec(dllexport) void pytest_amdgpu_stand_in(void) {}

/* These two fit any signature, as the caller removes the arguments. Objects are static, so nothing is counted. */
static ULONG one(void) { return 1; }  /* also true */
static ULONG zero(void) { return 0; } /* also false and S_OK */

static HRESULT query_self(Object *self, REFIID iid, void **out) {
    *out = self;
    return S_OK;
}

/* Wine's D3D12CreateDevice asks the adapter for its DXGI interfaces. */
static HRESULT query_adapter(Object *self, REFIID iid, void **out) {
    if (IsEqualGUID(iid, &DXCORE_ADAPTER_IID) || IsEqualGUID(iid, &IID_IUnknown)) return query_self(self, iid, out);
    return IDXGIAdapter_QueryInterface(dxgi_adapter, iid, out);
}

/* Returns the property's size. Those not named here are zero. */
static size_t read_property(UINT id, Property *value) {
    memset(value, 0, sizeof *value);
    switch (id) {
    case INSTANCE_LUID:
        value->luid = dxgi_desc.AdapterLuid;
        return sizeof value->luid;
    case DRIVER_DESCRIPTION:
        return WideCharToMultiByte(CP_UTF8, 0, dxgi_desc.Description, -1, value->text, sizeof value->text, NULL, NULL);
    case HARDWARE_ID:
        value->hardware_id[0] = dxgi_desc.VendorId;
        value->hardware_id[1] = dxgi_desc.DeviceId;
        return sizeof value->hardware_id;
    case IS_HARDWARE: /* torch-directml skips an adapter that admits to being software */
        value->flag = true;
        return sizeof value->flag;
    case IS_INTEGRATED:
        return sizeof value->flag;
    case DEDICATED_ADAPTER_MEMORY:
    case SHARED_SYSTEM_MEMORY:
        value->number = MEMORY_BYTES;
        break;
    }
    return sizeof value->number;
}

static HRESULT get_property(Object *self, UINT id, size_t capacity, void *out) {
    Property value;
    size_t size = read_property(id, &value);
    if (capacity < size) return E_INVALIDARG;
    memset(out, 0, capacity);
    memcpy(out, &value, size);
    return S_OK;
}

static HRESULT get_property_size(Object *self, UINT id, size_t *size) {
    Property value;
    *size = read_property(id, &value);
    return S_OK;
}

/* The budget comes first. The usage after it stays zero, as nothing here measures it. */
static HRESULT query_state(Object *self, UINT state, size_t query_size, const void *query, size_t capacity,
                           uint64_t *out) {
    memset(out, 0, capacity);
    if (state == STATE_MEMORY_BUDGET && capacity >= sizeof *out) *out = MEMORY_BYTES;
    return S_OK;
}

static Object adapter = {(void *[]){
    query_adapter, one, one,
    one,  /* IsValid */
    one,  /* IsAttributeSupported */
    one,  /* IsPropertySupported */
    get_property,
    get_property_size,
    one,  /* IsQueryStateSupported */
    query_state,
    zero, /* IsSetStateSupported */
    zero, /* SetState */
    zero, /* GetFactory */
}};

/* Serves both GetAdapter(index) and GetAdapterByLuid(luid). */
static HRESULT get_adapter(Object *self, UINT_PTR which, REFIID iid, Object **out) {
    *out = &adapter;
    return S_OK;
}

static Object list = {(void *[]){
    query_self, one, one,
    get_adapter,
    one,  /* GetAdapterCount */
    zero, /* IsStale */
    zero, /* GetFactory */
    zero, /* Sort */
    one,  /* IsAdapterPreferenceSupported */
}};

static HRESULT create_adapter_list(Object *self, UINT count, const GUID *attributes, REFIID iid, Object **out) {
    *out = &list;
    return S_OK;
}

static Object factory = {(void *[]){
    query_self, one, one,
    create_adapter_list,
    get_adapter,
    zero, /* IsNotificationTypeSupported */
    zero, /* RegisterEventNotification */
    zero, /* UnregisterEventNotification */
}};

static HRESULT no_meta_commands(Object *device, UINT *count, void *descs) {
    *count = 0;
    return S_OK;
}

/* Wine 10 answers E_NOTIMPL to EnumerateMetaCommands, which DirectML treats as fatal. All devices share one table of
   methods, so patching it through this device fixes them all. */
static void patch_meta_commands(void) {
    Object *device;
    IUnknown *parent = (IUnknown *)dxgi_adapter;
    if (FAILED(D3D12CreateDevice(parent, D3D_FEATURE_LEVEL_11_0, &D3D12_DEVICE5_IID, (void **)&device))) return;
    void **slot = &device->methods[ENUMERATE_META_COMMANDS_SLOT];
    DWORD protection;
    VirtualProtect(slot, sizeof *slot, PAGE_READWRITE, &protection);
    *slot = no_meta_commands;
    VirtualProtect(slot, sizeof *slot, protection, &protection);
}

static HRESULT open_dxgi_adapter(void) {
    IDXGIFactory *dxgi;
    HRESULT result = CreateDXGIFactory1(&IID_IDXGIFactory, (void **)&dxgi);
    if (FAILED(result)) return result;
    result = IDXGIFactory_EnumAdapters(dxgi, 0, &dxgi_adapter);
    IDXGIFactory_Release(dxgi);
    if (FAILED(result)) return result;
    patch_meta_commands();
    return IDXGIAdapter_GetDesc(dxgi_adapter, &dxgi_desc);
}

__declspec(dllexport) HRESULT DXCoreCreateAdapterFactory(REFIID iid, Object **out) {
    HRESULT result = dxgi_adapter ? S_OK : open_dxgi_adapter();
    *out = SUCCEEDED(result) ? &factory : NULL;
    return result;
}
